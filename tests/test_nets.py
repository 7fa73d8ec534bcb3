"""Nets: what they compute, against torch's own modules, and nets and models that Python supplies."""

import numpy as np
import pytest
import torch
from helpers import all_states, array, assert_mean, model, normalised, randomise
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import energyql as eq
from energyql.energy.target import conditioned
from energyql.ops.gait import AT_REST
from energyql.sampling.landscape import Landscape
from energyql.sampling.sweep import draw_factorised
from energyql.sampling.taped import Taped, program
from energyql.training import guards


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def images():
    return nn.Sequential(
        nn.Conv2d(2, 17, 3, stride=2, padding=1),
        nn.SiLU(),
        Residual(nn.Conv2d(17, 17, 3, padding=1), nn.Tanh()),
        nn.AvgPool2d(2),
        nn.LayerNorm([17, 2, 2]),
        nn.Flatten(),
        nn.Linear(68, 3),
    )


def test_a_pipeline_is_the_same_net_as_torchs():
    compiled = model(
        "visible x: real(0, 1)[2, 9, 8];"
        "net f = conv(17, 3, stride=2, padding=1) | silu; | residual(conv(17, 3, padding=1) | tanh) |;"
        "pool(2) | layernorm | flatten | linear(3);energy sum(f(x)^2)"
    )
    randomise(compiled, 0.3)
    module, params = images(), compiled.params
    module.load_state_dict({name: params[f"f.{name}"] for name in module.state_dict()})
    x = torch.rand(5, 2, 9, 8, generator=torch.Generator().manual_seed(0))
    seen = (x - params["f.shift"]) / params["f.log_scale"].exp()
    assert torch.allclose(compiled.energy(x), module(seen).square().sum(1), rtol=1e-4)
    read = compiled.infer(x, layers=["f.1", "f"])
    assert torch.allclose(read["f.1"], module[:2](seen), atol=1e-5) and torch.allclose(
        read["f"], module(seen), atol=1e-4
    )
    assert compiled(x, layers="f.1")["f.1"].requires_grad


def test_several_arguments_are_joined():
    flat = model("input y: categorical(3);visible x: real(0, 1)[2];net f = linear(4) | silu | linear(1);energy f(x, y)")
    assert flat.params["f.0.weight"].shape == (4, 5)
    deep = model("input y: categorical(3);visible x: real(0, 1)[1, 4, 4];net f = conv(2, 3) | silu;energy sum(f(x, y))")
    assert deep.params["f.0.weight"].shape == (2, 4, 3, 3)


def test_the_planner_reads_through_a_net():
    def kernels(text):
        return {tuple(block["layers"]): block["kernel"] for block in model(text).plan.to_dict()["blocks"]}

    assert kernels("visible v: binary[40];net f = linear(4) | linear(1);energy f(v)") == {("v",): "gibbs"}
    assert kernels("visible v: binary[40];net f = linear(4) | silu | linear(1);energy f(v)") == {
        ("v",): "discrete_langevin"
    }
    jem = eq.compile("jem").plan.to_dict()
    assert [block["kernel"] for block in jem["blocks"]] == ["gibbs", "hmc"] and jem["summed_out"] == ["y"]
    assert "replay buffer" in jem["stages"][0]["reason"]


def test_a_let_is_read_at_posterior_means():
    compiled = model("visible v: binary[3];hidden h: binary[2];couple v -- h with init=1;let both = concat(2 * h, v)")
    found = compiled.infer([[1, 0, 1]], layers=["both", "h"])
    assert np.allclose(array(found["both"])[0], [2 / (1 + np.exp(-2))] * 2 + [1, 0, 1]) and list(found) == ["both", "h"]


def test_a_discrete_layer_under_a_net_is_sampled_rightly():
    compiled = model("visible v: binary[11];net f = linear(8) | tanh | linear(1) with init=normal(0.8);energy f(v)")
    states = all_states([0, 1], 11)
    probability, log_z = normalised(array(compiled.energy(states)))
    assert_mean(compiled.sample(3000, steps=60)["v"], probability @ states)
    assert compiled.log_partition().value == pytest.approx(log_z, abs=1e-4)


UNARY = ["exp(-{}^2)", "log(1 + {}^2)", "sqrt(1 + {}^2)", "abs({})", "sin({})", "cos({})", "tanh({})", "sigmoid({})"]
UNARY += ["softplus({})", "relu({})", "silu({})", "-{}", "{}^3", "(2 + {}^2)^-2", "(1 + {}^2)^0.3", "1.5^tanh({})"]
UNARY += ["roll({}, 1)", "{} @ W", "transpose(W @ transpose({}))", "({} - logsumexp({}, axis=0))", "{}[[1, 1]]"]
UNARY += ["{} * mean({})", "concat({}[:1], c[None, :])", 'einsum("ab,bc,dc->db", {}, W, {})', "f({})"]
BINARY = ["({} + {})", "({} - {})", "({} * {})", "({} / (2 + {}^2))", "({} @ transpose({}) @ x)"]
FORMULAS = st.recursive(
    st.sampled_from(["x", "x * c", "(x + z[:, None])", "x * h"]),
    lambda inner: (
        st.builds(lambda form, a: form.replace("{}", f"({a})"), st.sampled_from(UNARY), inner)
        | st.builds(lambda form, a, b: form.format(f"({a})", f"({b})"), st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=4,
)


@given(
    FORMULAS,
    st.sampled_from(["real", "real(-1, 2)", "gaussian", "rectified"]),
    st.sampled_from(["binary[3]", "spin[3]", "categorical(3)"]),
    st.sampled_from([1, 20]),
    st.booleans(),
)
def test_the_tape_agrees_with_autograd(formula, unit, switch, rows, dense):
    compiled = model(
        f"input c: gaussian[3];visible x: {unit}[2, 3];hidden z: real(0, 1)[2];hidden h: {switch};param W[3, 3];"
        f"net f = linear(19) | silu | linear(3);couple x -- h;couple x -- x;couple x -- z;"
        f"energy sum({formula}) + sum(x^4) + sum(cos(z))"
    )
    randomise(compiled, 0.4)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        base = compiled._base(False).with_rows({"c": torch.randn(rows, 3, generator=generator)}, rows)
        target, state = conditioned(base, {}, 1.3)
        state, layout = draw_factorised(target, state, generator), target.layout
        assert program(layout, layout.sliding, layout.collapsed, dense)
        lands = [kind(target, state, layout.sliding, layout.collapsed) for kind in (Taped, Landscape)]
        factor = torch.rand((1, 8, 8) if dense else (1, 8), generator=generator)
        tuned, plain = (land.fly(land.chart.point(state), factor, AT_REST, generator) for land in lands)
    size = 1 + float(plain.gradient.abs().max() + plain.potential.abs().max())
    assert (tuned.gradient - plain.gradient).abs().max() < 2e-4 * size
    # The tape leaves out a constant.
    assert np.ptp(array(tuned.potential - plain.potential)) < 1e-4 * size


@pytest.mark.parametrize(
    "text",
    [
        "visible x: real(0, 1)[2, 9, 8];net f = conv(17, 3, stride=2, padding=1) | silu | residual(conv(17, 3, padding=1) | tanh) | pool | layernorm | flatten | linear(1);energy f(x)",
        "visible x: real(0, 1)[3, 11];hidden h: binary[4, 5];couple x -- h: conv(3, stride=2) with init=normal(1);couple x -- x: grid with init=normal(1);energy sum(x^3)",
    ],
)
def test_the_tape_agrees_with_autograd_on_convolutions(text):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        target, state = conditioned(model(text)._base().with_rows({}, 37), {})
        state, layout = draw_factorised(target, state, generator), target.layout
        assert program(layout, layout.sliding, layout.collapsed, False)
        lands = [kind(target, state, layout.sliding, layout.collapsed) for kind in (Taped, Landscape)]
        origin = lands[0].chart.point(state)
        tuned, plain = (land.fly(origin, torch.ones_like(origin), AT_REST, generator) for land in lands)
    assert torch.allclose(tuned.gradient, plain.gradient, atol=1e-4)
    assert np.ptp(array(tuned.potential - plain.potential)) < 1e-3


class Well(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre, self.norm, self.drop = nn.Parameter(torch.zeros(2)), nn.BatchNorm1d(2, affine=False), nn.Dropout()

    def forward(self, x):
        return self.drop(self.norm(x - self.centre)).square().sum(1) / 2


def test_a_module_trains_in_place_as_in_evaluation_and_is_saved(tmp_path):
    text, well = "visible x: real[2];net f;energy f(x)", Well()
    compiled = model(text, plugins={"f": well})
    data = np.random.default_rng(0).normal([0.3, -0.2], size=(2000, 2))
    assert torch.equal(compiled.energy(data[:9])[:2], compiled.energy(data[:2])) and well.training
    compiled.fit(data, method="score_matching", epochs=15, lr=0.03)
    assert np.allclose(array(well.centre), data.mean(0), atol=0.03) and not well.norm.running_mean.any()
    compiled.save(tmp_path / "well.safetensors")
    loaded = eq.load(tmp_path / "well.safetensors", plugins={"f": Well()})
    assert_mean(loaded.sample(1000, steps=30)["x"], array(well.centre))
    assert loaded.log_partition().value == pytest.approx(np.log(2 * np.pi), abs=1e-3)
    with pytest.raises(eq.CheckpointError, match="plugins"):
        eq.load(tmp_path / "well.safetensors")


@pytest.mark.parametrize("plain", [True, False])
def test_a_sequential_is_unfolded_unless_it_is_hooked(plain):
    module = nn.Sequential(nn.Conv1d(1, 2, 2), nn.LeakyReLU(), nn.Flatten(), nn.Dropout(), nn.Linear(6, 1, bias=False))
    if not plain:
        module.register_forward_hook(lambda *args: 2 * args[2])
    compiled = model("visible x: real(0, 1)[1, 4];net f;energy f(x)", plugins={"f": module})
    x = torch.rand(7, 1, 4)
    assert torch.allclose(compiled.energy(x), module.eval()(x)[:, 0], atol=1e-6)
    assert ("f.1" in compiled.spec.readouts) == plain


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(3, 1), "cannot take a batch of shape"),
        (nn.BatchNorm1d(2, track_running_stats=False), "depends on its batch"),
        (nn.Flatten(0), "a row for each example"),
    ],
)
def test_a_module_that_is_no_energy_is_refused(module, message):
    with pytest.raises(eq.CompileError, match=message):
        model("visible x: real(0, 1)[2];net f;energy sum(f(x))", plugins={"f": module})


def test_a_product_of_trained_models_multiplies_their_densities():
    experts = {name: model("visible v: binary[4];hidden h: binary[3];couple v -- h") for name in "ab"}
    for seed, expert in enumerate(experts.values()):
        randomise(expert, 1.0, seed)
    product = model("visible v: binary[4] with bias=none;net a;net b;energy a(v) + b(v)", plugins=experts)
    states = all_states([0, 1], 4)
    probability = normalised(sum(array(expert.free_energy(states)) for expert in experts.values()))[0]
    randomise(experts["a"], seed=9)
    assert np.allclose(array(product.log_likelihood(states).rows), np.log(probability), atol=1e-5)
    assert_mean(product.sample(4000)["v"], probability @ states)


def test_a_product_of_gaussians_is_their_weighted_mean():
    a, b = model("visible x: gaussian"), model("visible x: gaussian")
    a.set_params({"x.mean": [3.0]})
    b.set_params({"x.log_scale": [np.log(2)]})
    drawn = model("visible x: real;net a;net b;energy a(x) + b(x)", plugins={"a": a, "b": b}).sample(2000, steps=30)[
        "x"
    ]
    assert_mean(torch.cat([drawn, (drawn - 2.4) ** 2], 1), [2.4, 0.8])


@pytest.mark.parametrize("paired", [False, True])
def test_rows_that_have_sunk_below_their_chains_are_pulled_no_further(paired):
    noise = torch.randn(2, 100, generator=torch.Generator().manual_seed(0))
    data, chains = (side.clone() for side in noise)
    data[:10], chains[:10] = -1000, 1000
    loss = guards.without_laggards(data.requires_grad_(), chains.requires_grad_(), 5, paired).sum()
    down, up = torch.autograd.grad(loss, [data, chains])
    assert down[:10].abs().max() < 1e-6 < down[10:].min() and up[:10].abs().max() < 1e-6
    assert float(down.sum()) == pytest.approx(-float(up.sum()), rel=1e-4)
