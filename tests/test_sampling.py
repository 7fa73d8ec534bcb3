"""What `sample`, `mcmc` and `infer` promise, beyond the distributions that the random models check."""

import importlib.util
import math

import numpy as np
import pytest
import torch
from conftest import ROOT
from helpers import all_states, array, assert_distribution, assert_mean, model, normalised, randomise
from scipy import stats

import energyql as eq

RBM = "visible v: binary[4]; hidden h: binary[3]; couple v -- h"


def test_steps_counts_sweeps_exactly(backend):
    rbm = model(RBM)
    p, (v, h) = randomise(rbm, 1.5), (all_states([0, 1], n) for n in (4, 3))
    joint = np.exp((v @ p["v.bias"])[:, None] + (v @ p["v_h"] + p["h.bias"]) @ h.T)
    sweep = (joint / joint.sum(1, keepdims=True)) @ (joint / joint.sum(0)).T
    for steps in (0, 1, 2):
        drawn = rbm.sample(20_000, init={"v": v[5]}, steps=steps)
        assert_distribution([drawn["v"]], [v], np.linalg.matrix_power(sweep, steps)[5])
    assert_distribution([rbm.sample(20_000, init={"v": v[5]}, steps=0)["h"]], [h], joint[5] / joint[5].sum())


def test_given_cells_and_rows_are_held(backend):
    rbm = model(RBM)
    randomise(rbm)
    given = np.tile([[1, np.nan, 0, np.nan], [np.nan, 0, 1, 1]], (50, 1))
    drawn = array(rbm.sample(100, given={"v": given})["v"])
    np.testing.assert_array_equal(drawn[~np.isnan(given)], given[~np.isnan(given)])
    assert set(drawn[np.isnan(given)]) == {0, 1}
    with pytest.raises(eq.DataError, match="needs one, or one for each of the 3 chains"):
        rbm.sample(3, given={"v": given})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("visible x: poisson; energy -1.3 * x", 3),
        ("visible x: binomial(9); energy -x", 7),
        ("visible x: gaussian[2]; couple x -- x with init=0.5; energy -sum(x)", 2),
        ("visible x: rectified; energy 3 * x", 0),
        ("visible x: drelu; energy 3 * x", -3),
        ("visible x: real(0, 2); energy -x", 2),
        ("visible x: real; energy (x - 1)^4 + (x - 1)^2", 1),
        ("visible x: multinomial(6)[3]", 2),
        ("visible x: multinomial(6)[3]; energy sum(x^2)", 2),
        ("visible x: binomial(40)[3]; energy sum((x - 5)^4) * 9", 5),
        ("visible x: binary[3]; energy -exp(sum(x))", 1),
    ],
)
def test_temperature_zero_descends_to_a_minimum(text, expected):
    np.testing.assert_allclose(array(model(text).sample(4, temperature=0)["x"]), expected, atol=2e-3)


def test_a_temperature_schedule_finds_a_ground_state(backend):
    ring = model("visible s: spin[12] with bias=none; couple s -- s: grid(periodic=true) with weight=1")
    cooled = ring.sample(50, steps=40, schedule={"temperature": [*np.linspace(2, 0.2, 10), 0]})
    assert (ring.energy(cooled) == -12).float().mean() > 0.9


def test_an_input_can_be_scheduled():
    follower = model("input centre: real; visible x: gaussian; energy -x * centre")
    drawn = follower.sample(5000, steps=1, schedule={"centre": [9, 3]})
    assert_mean(drawn["x"], 3)
    assert (drawn["centre"] == 3).all()


def test_a_directed_model_at_another_temperature():
    net = model("hidden h: binary; visible v: binary; couple h -> v with init=3")
    h, v = all_states([0, 1], 2).T
    probability, log_z = normalised((np.logaddexp(0, 3 * h) - 3 * h * v) / 2)
    drawn = net.sample(20_000, temperature=2)
    assert_distribution([drawn["h"], drawn["v"]], [h, v], probability)
    assert net.log_partition(temperature=2).value == pytest.approx(log_z)


@pytest.mark.parametrize("unit", ["binary[14]", "spin[14]", "categorical(3)[9]"])
def test_discrete_langevin(unit):
    general = model(f"visible x: {unit}; param w[{27 if 'cat' in unit else 14}]; energy cos(flatten(x) @ w) * 2")
    assert general.plan.to_dict()["blocks"][0]["kernel"] == "discrete_langevin"
    p = randomise(general, 0.5)
    x = all_states(range(3), 9) if "cat" in unit else all_states([-("spin" in unit), 1], 14)
    features = np.eye(3)[x.astype(int)].reshape(len(x), -1) if "cat" in unit else x
    probability = normalised(2 * np.cos(features @ p["w"]) - features @ p["x.bias"].ravel())[0]
    assert_distribution([general.sample(3000, steps=80)["x"]], [x], probability)


def test_a_large_gaussian_field_is_sampled_in_colours():
    field = model("visible x: gaussian[300]; energy sum((x - roll(x, 1))^2)")
    assert "2 colours" in field.plan.to_dict()["blocks"][0]["reason"]
    shift = np.roll(np.eye(300), 1, 0)
    precision = np.eye(300) + 2 * (np.eye(300) - shift) @ (np.eye(300) - shift).T
    x = array(field.sample(300, steps=40)["x"])
    assert_mean(np.stack([(x * np.roll(x, lag, 1)).mean(1) for lag in range(3)], 1), np.linalg.inv(precision)[0, :3])
    assert field.log_partition().value == pytest.approx(
        150 * math.log(2 * math.pi) - np.linalg.slogdet(precision)[1] / 2
    )


def test_factor_analysis_is_exact():
    analysis = model("hidden z: gaussian[2]; visible x: gaussian[4]; couple z -> x")
    p, data = randomise(analysis), np.random.default_rng(0).normal(size=(5, 4))
    scale = np.exp(p["x.log_scale"])
    truth = stats.multivariate_normal(p["x.mean"], (p["z_x"].T @ p["z_x"] + np.eye(4)) * np.outer(scale, scale))
    estimate = analysis.log_likelihood(data)
    assert estimate.method == "exact"
    np.testing.assert_allclose(array(estimate.rows), truth.logpdf(data), rtol=1e-5)


def test_mcmc_reports_mixing_and_its_absence():
    rbm = model(RBM)
    randomise(rbm)
    trace = rbm.mcmc(chains=4, draws=500)
    assert trace["v"].shape == (4, 500, 4)
    summary = trace.summary()
    assert summary["v"]["r_hat"].max() < 1.03 and summary["v"]["ess"].min() > 500
    frozen = (
        model("visible s: spin[20] with bias=none; couple s -- s with weight=1").mcmc(chains=12, draws=50).summary()
    )
    assert frozen["s"]["r_hat"].min() > 1.5 and frozen["s"]["ess"].max() == 0
    assert "worst R-hat" in str(summary)


def test_effective_sample_size_of_a_known_chain():
    pair = model("visible x: gaussian; hidden y: gaussian; couple x -- y with init=0.8")
    ess = pair.mcmc(chains=8, draws=2000).summary()["x"]["ess"][0]
    assert ess == pytest.approx(16_000 * (1 - 0.64) / (1 + 0.64), rel=0.2)


def test_to_arviz():
    pytest.importorskip("arviz")
    assert model(RBM).mcmc(chains=2, draws=10).to_arviz().posterior["v"].shape == (2, 10, 4)


def test_sampled_inference_agrees_with_exact(backend):
    net = model("visible v: binary[6]; visible y: categorical(3); hidden h: spin[5]; couple v, y -- h; couple h -- h")
    randomise(net)
    data = {"v": [[1, 0, np.nan, 1, np.nan, 0], [0, 0, 1, 1, 0, 1]], "y": [-1, 2]}
    exact, sampled = net.infer(data, method="exact"), net.infer(data, method="sampled")
    assert exact["y"].shape == (2, 1, 3) and exact["y"][1, 0].tolist() == pytest.approx([0, 0, 1])
    for name, mean in exact.items():
        np.testing.assert_allclose(array(sampled[name]), array(mean), atol=0.05)
    picked = net.infer(data, cells={"v": ([0, 0], [2, 4])})
    np.testing.assert_allclose(array(picked["v"]), array(exact["v"])[0, [2, 4]], atol=1e-6)


def test_a_rows_score_does_not_depend_on_its_batch():
    rbm = model(RBM)
    randomise(rbm)
    data = np.random.default_rng(0).choice([0, 1, np.nan], (30, 4))
    alone = [rbm.log_likelihood(row[None]).value for row in data]
    np.testing.assert_allclose(array(rbm.log_likelihood(data).rows), alone, atol=1e-12)


def test_a_change_in_place_holds_from_the_next_call(backend):
    rbm = model(RBM)
    rbm.sample(10, steps=1)
    rbm.params["h.bias"].data.fill_(50)
    rbm.params["v_h"].detach().numpy()[:] = -50
    assert not rbm.sample(100, steps=3, given={"h": np.ones(3)})["v"].any()
    rbm.params["v_h"].detach().numpy()[:] = 50
    assert rbm.sample(100, steps=3)["v"].all()


def _example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_a_plugin_unit(tmp_path):
    plugins = {"spike_slab": _example("spike_and_slab").SpikeAndSlab}
    net = model("visible v: binary; hidden h: spike_slab; couple v -- h with init=1.2", plugins=plugins)
    net.set_params({"h.spike": [-1], "h.bias": [0.3], "h.log_precision": [math.log(2)]})
    slab = [math.exp(-1) * math.sqrt(math.pi) * math.exp(field**2 / 4) for field in (0.3, 1.5)]
    z = 2 + sum(slab)
    assert net.log_partition().value == pytest.approx(math.log(z))
    drawn = net.sample(20_000)
    expected = [(1 + slab[1]) / z, 2 / z, (0.15 * slab[0] + 0.75 * slab[1]) / z]
    assert_mean(torch.cat([drawn["v"], drawn["h"] == 0, drawn["h"]], 1), expected)
    assert net.infer([[1]])["h"].item() == pytest.approx(0.75 * slab[1] / (1 + slab[1]), abs=1e-6)
    net.save(tmp_path / "net")
    assert eq.load(tmp_path / "net", plugins=plugins).log_partition().value == pytest.approx(math.log(z))
    with pytest.raises(eq.CheckpointError, match="plugins"):
        eq.load(tmp_path / "net")


def test_a_plugin_kernel():
    class FlipAll(eq.Kernel):
        def step(self, target, state, aux, generator):
            return state.replace({name: -state[name] for name in self.layers})

    flipping = model("visible s: spin[3]; sample s with kernel=flip", plugins={"flip": FlipAll})
    assert flipping.plan.to_dict()["blocks"][0]["kernel"] == "flip"
    assert flipping.sample(2, init=[1, -1, 1], steps=3)["s"].tolist() == [[-1, 1, -1]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n must be at least 1"),
        ({"steps": -1}, "steps must be at least 0"),
        ({"temperature": -1}, "temperature must be"),
        ({"given": {"w": 1}}, "no layer 'w'"),
        ({"init": {"v": [np.nan, 0, 0, 0]}}, "use given"),
        ({"schedule": {"temp": [1]}}, "choose from temperature"),
        ({"schedule": {"temperature": []}}, "not be empty"),
        ({"method": "ptt"}, "trained with"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(eq.EnergyQLError, match=message):
        model(RBM).sample(**{"n": 2} | options)
