"""Sweeps and updates on the tape, against quadrature and against the torch reference."""

import numpy as np
import pytest
import torch
from helpers import array, assert_mean, model, randomise
from scipy import stats

from energyql.energy.target import conditioned
from energyql.sampling.sweep import Sweep, draw_factorised
from energyql.sampling.tiled import TiledGibbs
from energyql.training import chains
from energyql.training.tiled import Tiled


@pytest.mark.parametrize("mean", [-40, -3, 0, 0.29, 0.31, 4, 60])
def test_a_truncated_draw_in_any_tail(mean):
    compiled = model("visible x: rectified[3];hidden h: binary;couple x -- h with init=0")
    compiled.set_params({"x.mean": [mean] * 3})
    truth, x = stats.truncnorm(-mean, np.inf, loc=mean), compiled.sample(8000, steps=1)["x"].flatten()
    assert_mean(x, truth.mean(), truth.std())
    assert stats.kstest(array(x), truth.cdf).pvalue > 1e-5


MODELS = [
    "visible v: gaussian[19];hidden h: binary[18];couple v -- h with l1=0.1, l2=0.2;penalty sum(h^2) * sum(v) / 9 with on=both",
    "visible v: categorical(3)[2];visible s: spin[2] with bias=none;hidden h: drelu[3];couple v, s -- h;penalty sum(sum(abs(v_h), axis=0)^2)",
    "visible v: binary[5];hidden r: rectified[2];hidden g: gaussian[2];couple v -- r;param A[5];energy sum(v * A) * sum(g)",
    "input x: gaussian[3];visible y: rectified[9];hidden h: spin[8];param A[3, 4];param B[9, 4];param C[8, 4];energy -sum((x @ A) * (y @ B) * (h @ C))",
    "visible v: gaussian[2, 7, 6] with bias=channel;hidden h: binary[17, 3, 2] with bias=channel;couple v -- h: conv(3, stride=2)",
    "const G = [[0, 1], [2, 0], [2, 0]];visible v: gaussian[3];visible w: drelu[3];hidden h: binary[3];couple v -- h: edges(G);param W[3, 3];couple w -- h with weight=transpose(W);couple v -- h as U with weight=W;param v.log_scale with learn=false",
]


def input_like(layer, rows, generator):
    noise = torch.randn(rows, *layer.shape, generator=generator)
    return {"binary": (noise > 0).float(), "real": (3 * noise).abs().ceil()}.get(layer.unit, noise)


def data_for(compiled, rows):
    with torch.no_grad():
        state = compiled._base().with_rows(
            {
                name: input_like(compiled.spec.layers[name], rows, compiled._random)
                for name in compiled.spec.named("input")
            },
            rows,
        )
        state = draw_factorised(*conditioned(state, {}, keep=compiled.spec.modelled), compiled._random)
    data = {name: state[name] for name in compiled.spec.observed}
    for layer in (layer for layer in compiled.spec.layers.values() if layer.presence):
        data[layer.name] = data[layer.name].masked_fill(state[layer.presence] == 0, -1 if layer.categorical else np.nan)
    return data


DEEP = "visible v: gaussian[5];visible t: binary[19];hidden a: binary[4];hidden b: spin[18];hidden j: categorical(3)[2]"
DEEP += ";couple v -- a;couple t -- b;couple a, b -- j"
BELIEF = "visible v: binary[19];hidden a: spin[17];hidden b: binary[6];hidden c: binary[9];couple a -> v;couple b -> a;couple b -- c"
LABELLED = "visible v: binary[19];visible y: categorical(3);visible s: spin[2];hidden h: binary[18];couple v, y, s -- h"
NET = "net f = linear(17) | silu | linear(5) | tanh | linear(1)"
JOINT = "visible v: gaussian[2, 3];hidden g: binary[5];hidden h: spin[2];param C[6, 5];couple v -- h"
JOINT += ";energy sum(30 * g * (flatten(v.z) @ C + 0.1)^2)"
DROPPED = [
    "visible v: gaussian[19] with missing=drop;hidden h: binary[18];couple v -- h",
    "visible v: categorical(3)[4] with missing=drop;visible s: spin[2, 3] with missing=drop;hidden h: spin[20];couple v, s -- h",
]
UPDATES = [
    *((text, {"method": "cd"}) for text in DROPPED),
    (JOINT, {"method": "pcd"}),
    *((text, {"method": method}) for text in MODELS for method in ("cd", "pcd")),
    ("input n: real;visible v: multinomial(n)[21];hidden h: binary[14];couple n, v -- h", {"method": "pcd"}),
    ("input x: binary[3];visible v: binary[19];hidden h: spin[5];couple x, v -- h", {"method": "cd"}),
    (
        "visible s: spin[3, 4];visible c: categorical(3)[3];hidden h: binary[2];couple s -- s: edges([[0, 1], [1, 2], [0, 2], [5, 11]]);couple c -- c: edges([[0, 1]]);couple s, c -- h",
        {"method": "pcd"},
    ),
    *((DEEP, {"method": "pcd", "posterior": kind}) for kind in (None, "mean_field")),
    (
        BELIEF,
        {"method": "pcd"},
    ),
    *(
        (
            LABELLED,
            {"method": "pcd", "predict": ["y", "s"], "generative": share},
        )
        for share in (0, 0.3)
    ),
    (f"visible x: real(-1, 2)[3];visible g: gaussian[2];{NET};energy 9 * f(x, g)", {"method": "cd"}),
    (
        f"input c: binary[2];visible x: real[2];{NET};energy 9 * f(x, c) + sum(x^2);sample x with kernel=langevin",
        {"method": "cd"},
    ),
    (f"visible x: gaussian[3];hidden h: binary[4];{NET};couple x -- h;energy 9 * f(x)", {"method": "pcd"}),
    (
        f"visible x: gaussian[3];hidden h: binary[4];{NET};couple x -- h;energy 9 * f(x)",
        {"method": "denoising", "levels": [0.5]},
    ),
    (
        "input s: real;visible x: real[2];param a[2];energy sum(sigmoid(a * x) + softplus(a + x) * sin(a * x / s) + log(9 + (x - a)^2) * sqrt(9 + a * cos(x)) + exp(a * tanh(x)))",
        {"method": "denoising", "noise": "s", "levels": [2, 1]},
    ),
]


@pytest.mark.parametrize(("text", "options"), UPDATES)
def test_updates_follow_the_reference(text, options, monkeypatch):
    """On many rows, so that the noise of the draws is small beside the steps."""
    steps, calls, advance = [], [], Tiled._advance
    monkeypatch.setattr(Tiled, "_advance", lambda *args: calls.append(1) or advance(*args))
    monkeypatch.setattr(chains, "_ALWAYS_ADAPT", 2)
    for backend in ("tuned", "torch"):
        monkeypatch.setenv("ENERGYQL_BACKEND", "torch")
        randomise(compiled := model(text), 0.1)
        data = {name: rows for name, rows in data_for(compiled, 5003).items() if name != options.get("noise")}
        randomise(compiled, 0.3 if "net" in text else 0.15, seed=1)
        before = {name: array(value).copy() for name, value in compiled.params.items()}
        monkeypatch.setenv("ENERGYQL_BACKEND", backend)
        compiled.fit(data, steps=4, epochs=8, batch_size=5003, lr=0.002, optimizer="sgd", **options)
        corrections = [
            array(x).flatten() for key, x in sorted(compiled._training.learned.items()) if "recognition" in key
        ]
        moved = [(array(value) - before[name]).flatten() for name, value in compiled.params.items()]
        steps.append([np.concatenate(part) for part in (moved, corrections) if part])
    for ours, theirs in zip(*steps, strict=True):
        assert calls and np.linalg.norm(ours - theirs) < 0.12 * np.linalg.norm(theirs)


def test_jumps_on_the_tape_weigh_modes_that_no_gradient_joins(monkeypatch):
    monkeypatch.setattr(chains, "tended", lambda update: False)
    compiled = model(
        "visible x: real(-9, 9);param a;energy a * sum(x) - log(sum(exp(-8 * (x - 4)^2) + exp(-2 * (x + 4)^2) + 1e-30))"
    )
    compiled.set_params({"a": 0.0})
    data = np.random.default_rng(0).normal(np.repeat([4, -4], [1800, 200]), 0.4)[:, None]
    compiled.fit(data, method="pcd", steps=1, epochs=150, batch_size=2000, lr=1e-12)
    assert_mean(array(compiled._training.learned["chains/x"]) > 0, 1 / 3, 0.47)


@pytest.mark.parametrize("total", [0, 1, 6, 203])
def test_counts_are_multinomial(total):
    compiled = model("input n: real;visible v: multinomial(n)[5];hidden h: binary;couple v -- h with init=0")
    compiled.set_params({"v.bias": np.log(chances := np.array([0.3, 0.01, 0.09, 0.2, 0.4]))})
    totals = np.tile([[total], [3]], (3000, 1))
    drawn = array(compiled.sample(6000, given={"n": totals}, steps=1)["v"])
    assert compiled._energy.structure.layout(["v", "h"]).derived["tiled"].sweeps({}, True)
    assert np.array_equal(drawn.sum(1), totals[:, 0])
    truth = total * (np.diag(chances) - np.outer(chances, chances))
    assert np.allclose(drawn[::2].mean(0), total * chances, atol=0.04 * total**0.5)
    assert np.allclose(np.cov(drawn[::2].T), truth, atol=0.03 * total)


def test_a_joint_draw_has_the_moments_of_the_reference(monkeypatch):
    randomise(compiled := model(JOINT), 0.2)
    moments = []
    for backend in ("tuned", "torch"):
        monkeypatch.setenv("ENERGYQL_BACKEND", backend)
        v = array(compiled.sample(20_000, steps=20, temperature=1.5)["v"]).reshape(-1, 6)
        moments.append(np.vstack([v.mean(0), np.cov(v.T)]))
    assert compiled._energy.structure.layout("vgh").derived["tiled"].sweeps({}, True)
    assert np.allclose(*moments, atol=0.08)


@pytest.mark.parametrize("text", [*MODELS, JOINT])
def test_the_tracked_gap_is_the_true_one(text):
    randomise(compiled := model(text), 0.2)
    data, generator = data_for(compiled, 21), torch.Generator().manual_seed(0)
    with torch.no_grad():
        name = compiled.spec.named("visible")[0]
        masks = {name: torch.rand(data[name].shape, generator=generator) < 0.5} if text != JOINT else {}
        data = data if masks else {}
        target, state = conditioned(compiled._base().with_rows(data, 21), masks, 1.5)
        target = type(target)(target.layout, masks, 1.5, 1.0, {n: state.unit(n).start() for n in target.layout.free})
        sweep, falls = Sweep(target, state, generator), np.zeros((3, 21))
        assert isinstance(sweep.compiled, TiledGibbs)
        after = sweep.compiled.advance(target, state, generator, torch.rand(3, 21, generator=generator), falls, 3)
    assert np.allclose(array(target.gap(state) - target.gap(after)), falls.sum(0), atol=2e-3)
    assert all(torch.equal(after[name][~mask], state[name][~mask]) for mask in masks.values())


def test_the_result_does_not_depend_on_how_updates_fall_into_calls():
    found = []
    for callbacks in ([], [lambda *_: None]):
        compiled = model(MODELS[3])
        compiled.fit(data_for(compiled, 50), method="pcd", steps=2, epochs=9, batch_size=20, callbacks=callbacks)
        found.append(compiled.params["B"])
    assert torch.equal(*found)


@pytest.mark.parametrize(
    ("text", "method", "unknown"),
    [
        *((text, None, ()) for text in MODELS + DROPPED),
        (DEEP, "mean_field", ()),
        (DEEP, "mean_field", ("v",)),
        (BELIEF, "mean_field", ()),
        (LABELLED, None, ("y", "s")),
        (LABELLED.replace("v: binary[19]", "v: spin[19] with range=[-1, 3]"), "exact", ("y",)),
    ],
)
def test_means_are_those_of_the_reference(text, method, unknown, monkeypatch):
    randomise(compiled := model(text), 0.2)
    compiled._training.learned = {f"recognition/{name}": x.detach().flip(0) for name, x in compiled.params.items()}
    data = {name: rows for name, rows in data_for(compiled, 301).items() if name not in unknown}
    data |= {"v": 1.5 * data["v"] + 0.5} if "range" in text else {}
    tuned = compiled.infer(data, method=method, layers=[n for n in compiled.spec.modelled if n not in data])
    layout = compiled._energy.structure.layout(tuned, ())
    assert any(key[0] == "means" and found for key, found in layout.derived.items())
    monkeypatch.setenv("ENERGYQL_BACKEND", "torch")
    reference = compiled.infer(data, method=method)
    assert all(torch.allclose(mean, reference[name], atol=2e-4) for name, mean in tuned.items())


LAYOUTS = [
    *(
        lambda x, dtype=dtype: x.to(dtype)
        for dtype in (torch.uint8, torch.int64, torch.float64, torch.int16, torch.half)
    ),
    lambda x: torch.cat([x + 7, x, x - 7], 1)[:, x.shape[1] : 2 * x.shape[1]],
    lambda x: x.repeat_interleave(2, 0)[::2],
    lambda x: x.T.contiguous().T,
]


@pytest.mark.parametrize("unit", ["binary", "gaussian"])
def test_kernels_read_any_dtype_and_strides_alike(unit):
    random = torch.Generator().manual_seed(0)
    v, y = (torch.randint(top, (70, size), generator=random).float() for top, size in ((2, 90), (3, 2)))

    def results(data):
        compiled = model(f"visible v: {unit}[90];visible y: categorical(3)[2];hidden h: binary[70];couple v, y -- h")
        compiled.fit(data, method="pcd", steps=1, epochs=3, batch_size=20)
        return torch.cat([compiled.params["y_h"].flatten(), compiled.infer(data)["h"].flatten()])

    expected = results({"v": v, "y": y})
    for first, second in zip(LAYOUTS, LAYOUTS[1:] + LAYOUTS[:1], strict=True):
        assert torch.allclose(results({"v": first(v), "y": second(y)}), expected, atol=1e-5)
