"""Each case is one kind of mistake that a sampler or an estimate can make quietly."""

import math

import numpy as np
import pytest
import torch
from helpers import array, assert_mean, model
from scipy import integrate, stats

import energyql as eq
from energyql.sampling.annealing import interval

DRAWS = 20_000


def test_a_directed_child_leaves_its_parent_alone(backend):
    assert_mean(model("hidden h: binary; visible v: binary; couple h -> v with init=3").sample(DRAWS)["h"], 0.5)


def test_explaining_away(backend):
    net = model("hidden h: binary[2]; visible v: binary; couple h -> v with init=4")
    net.set_params({"v.bias": [-2]})
    assert array(net.infer({"v": [1]})["h"])[0, 0] == pytest.approx(0.653, abs=1e-3)
    assert_mean(net.sample(DRAWS, given={"v": 1})["h"], 0.653, slack=1e-3)


HIDDEN_MODE = "visible v: binary[100]; hidden h: binary; couple v -- h with init=4; energy 320 * h"


def test_a_hidden_mode_is_summed_exactly():
    estimate = model(HIDDEN_MODE).log_partition()
    assert (estimate.method, estimate.value) == ("exact", pytest.approx(81.815, abs=1e-3))


def test_annealing_finds_a_hidden_mode(backend):
    # Forty more units that nothing touches, but that the planner cannot tell from ones that matter.
    wide = model("visible v: binary[100]; hidden h: binary[41]; couple v -- h with init=0; energy 320 * h[0]")
    wide.set_params({"v_h": np.eye(41)[0] * np.full((100, 1), 4)})
    estimate = wide.log_partition(effort=1)
    assert estimate.method == "ais"
    assert estimate.low - 0.05 < 81.815 + 40 * math.log(2) < estimate.high + 0.05 < estimate.low + 1


def test_coupled_gaussians_are_not_updated_at_once():
    x = array(model("visible x: gaussian[2]; couple x -- x with init=0.8").sample(DRAWS)["x"])
    assert_mean(x[:, 0] * x[:, 1], 2.2222)


def test_a_square_of_a_bit_is_not_linearised(backend):
    assert_mean(model("visible v: binary; energy 2 * v^2").sample(DRAWS)["v"], 0.1192)


def test_a_square_of_a_category_is_not_linearised(backend):
    y = model("const c = [0, 1, 2]; visible y: categorical(3); energy sum(y * c)^2").sample(DRAWS)["y"]
    assert_mean(np.eye(3)[y[:, 0]], [0.7214, 0.2654, 0.0132])


def test_each_input_has_its_own_partition_function():
    conditional = model("input x: binary; visible v: binary; couple x -- v with init=3")
    np.testing.assert_allclose(
        array(conditional.log_partition(given={"x": [0, 1, 0]}).rows), [0.693, 3.049, 0.693], atol=1e-3
    )
    with pytest.raises(eq.DataError, match="input layer 'x'"):
        conditional.log_partition()


def test_a_missing_cell_is_summed_out():
    rbm = model("visible v: binary[2]; hidden h: binary; couple v -- h with init=4; energy 2 * sum(v) + 4 * h")
    assert rbm.log_likelihood([[1, math.nan]]).value == pytest.approx(-0.693, abs=1e-3)


@pytest.mark.parametrize("chains", [3, DRAWS])
def test_an_odd_ring_needs_three_colours(backend, chains):
    ring = model("visible s: spin[3]; couple s -- s: grid(periodic=true) with weight=0.5")
    s = array(ring.sample(chains)["s"] if chains > 3 else ring.mcmc(chains=3, draws=5000)["s"][:, ::5].flatten(0, 1))
    assert_mean(s[:, 0] * s[:, 2], 0.615, slack=1e-3)


def test_inference_is_not_mean_field():
    pair = model("visible s: spin[2]; couple s -- s with init=2")
    pair.set_params({"s.bias": [0.1, 0]})
    unknown = np.full((1, 2), np.nan)
    np.testing.assert_allclose(
        array(pair.infer(unknown)["s"])[0], [math.tanh(0.1), math.tanh(0.1) * math.tanh(2)], atol=1e-5
    )
    assert pair.infer(unknown, method="mean_field")["s"].min() > 0.8


def test_a_rectified_unit_is_truncated_not_clipped():
    x = model("visible x: rectified").sample(DRAWS)["x"]
    assert_mean(x, 0.7979)
    assert (x > 0).all()


@pytest.mark.parametrize("kernel", ["gibbs", "hmc", "mala"])
def test_bounds_do_not_bias_draws(kernel):
    bounded = model(f"visible x: real(0, 1); energy -2 * x; sample x with kernel={kernel}")
    assert_mean(bounded.sample(DRAWS, steps=60)["x"], 0.6565)


def test_a_gaussian_under_a_field():
    unit = model("visible x: gaussian; energy -1.5 * x.z")
    unit.set_params({"x.mean": [3], "x.log_scale": [math.log(2)]})
    x = array(unit.sample(DRAWS)["x"])
    assert_mean(np.hstack([x, (x - 6) ** 2]), [6, 4])
    assert unit.log_partition().value == pytest.approx(1.5**2 / 2 + math.log(2) + math.log(2 * math.pi) / 2)
    assert unit.log_likelihood([[5.0]]).value == pytest.approx(stats.norm(6, 2).logpdf(5))


@pytest.mark.parametrize("mean", [-3, -30, -300, 40])
def test_far_tails_of_a_rectified_unit(mean):
    unit = model("visible x: rectified")
    unit.set_params({"x.mean": [mean]})
    truth = stats.truncnorm(-mean, np.inf, loc=mean)
    assert_mean(unit.sample(DRAWS)["x"], truth.mean(), slack=2e-5)
    assert unit.log_partition().value == pytest.approx(stats.norm.logcdf(mean) + math.log(2 * math.pi) / 2, abs=1e-6)


@pytest.mark.parametrize(("term", "energy"), [("(x - 9)^2", lambda x: (x - 9) ** 2), ("-3 * x^2", lambda x: -3 * x**2)])
def test_a_quadratic_on_an_interval(term, energy):
    weight = [integrate.quad(lambda x, k=k: x**k * math.exp(-energy(x)), -1, 1.2, epsabs=0)[0] for k in (0, 1)]
    assert_mean(model(f"visible x: real(-1, 1.2); energy {term}").sample(5000)["x"], weight[1] / weight[0])


@pytest.mark.parametrize(
    "text",
    [
        "visible n: poisson; hidden x: gaussian; couple n -- x",
        "visible n: poisson; hidden x: drelu; energy -0.01 * n * x",
        "visible n: poisson; hidden m: poisson; couple n -- m with init=0.1",
        "visible n: poisson[3]; couple n -- n with weight=0.1",
        "visible x: gaussian; hidden y: gaussian; couple x -- y with init=1",
        "visible x: gaussian[600]; hidden y: gaussian[20]; couple x -- y with init=normal(0.1)",
        "visible x: rectified; hidden y: rectified; couple x -- y with init=1.5",
        "visible x: gaussian; energy -x^2",
        "visible x: gaussian; hidden h: binary; energy -h * x^2",
        "visible x: real",
        "visible x: real; energy 2 * x + sin(x)",
        "visible x: real[2]; energy x[0]^2",
        "visible x: real[2]; energy (x[0] - x[1])^2",
    ],
)
def test_an_infinite_partition_function_is_refused(text):
    with pytest.raises(eq.CompileError, match="Z is infinite"):
        model(text)


@pytest.mark.parametrize(
    "text",
    [
        "visible n: poisson; hidden m: poisson; couple n -- m with init=-2",
        "visible x: rectified; hidden y: rectified; couple x -- y with init=-3",
        "visible n: poisson; hidden x: gaussian; couple n -> x with init=1",
        "visible n: poisson; hidden x: gaussian; couple n -- x with init=0.1; energy n^2",
        "visible x: real[2]; energy 1e-8 * x[0]^2 + 1e4 * x[1]^2",
    ],
)
def test_a_finite_one_is_not(text):
    assert all(value.isfinite().all() for value in model(text).sample(10, steps=20).values())


def test_an_input_may_confine_a_layer():
    conditional = model("input a: real; visible x: real; energy a * x^2 / 2")
    assert_mean(conditional.sample(DRAWS, given={"a": 4})["x"] ** 2, 0.25)
    with pytest.raises(eq.EnergyQLError, match="Z is infinite"):
        conditional.sample(10, given={"a": -1})


def test_weights_set_later_are_checked_too():
    pair = model("visible x: gaussian; hidden y: gaussian; couple x -- y")
    pair.set_params({"x_y": [[1.2]]})
    for call in (lambda: pair.sample(1), pair.log_partition, lambda: pair.sample(1, given={"x": math.nan})):
        with pytest.raises(eq.EnergyQLError, match="Z is infinite"):
            call()


def test_training_keeps_the_partition_function_finite():
    rng = np.random.default_rng(0)
    shared = rng.normal(size=(500, 1))
    pair = model("visible x: gaussian[3]; couple x -- x")
    pair.fit(shared + 0.02 * rng.normal(size=(500, 3)), epochs=60, lr=0.3, method="pcd", steps=1)
    assert torch.linalg.eigvalsh(pair.coupling("x_x")).max() < 1
    counts = model("visible n: poisson[3]; hidden m: poisson[2]; couple n -- m")
    counts.fit(rng.poisson(np.exp(shared), (500, 3)), epochs=20, method="pcd", steps=1)
    assert counts.params["n_m"].max() <= 0


def test_free_energy_at_huge_fields():
    rbm = model("visible v: binary[2]; hidden h: spin[2]; hidden g: binary; couple v -- h, g with init=1e4")
    np.testing.assert_allclose(array(rbm.free_energy([[1, 1], [0, 0]])), [-6e4, -3 * math.log(2)], rtol=1e-6)


def test_the_published_rbm(public_data):
    saved, rbm = np.load(public_data("rbm_mnist_cd25_500.npz")), eq.compile("rbm", seed=0)
    rbm.set_params({"v_h": saved["W"], "v.bias": saved["visible_bias"], "h.bias": saved["hidden_bias"]})
    estimate = rbm.log_partition(effort=10)
    assert abs(estimate.value - 451.28) < 0.3
    assert estimate.high - estimate.low < 1
    test = np.load(public_data("mnist_binarized.npz"))["x_test"]
    assert -array(rbm.free_energy(test)).mean() - 451.28 == pytest.approx(-86.35, abs=0.01)


def test_anneals_that_disagree_give_the_lower_likelihood():
    values, variances = torch.tensor([[-3.0, -5.0], [-1.0, -2.0]]), torch.tensor([[0.1, 0.1], [1e-4, 1e-4]])
    assert torch.equal(interval(values, variances)[0], values[1])
    assert torch.equal(interval(values, variances, posterior=True)[0], values[0])
