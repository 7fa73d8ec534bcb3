"""Gradient kernels, quadrature, Pyro and the continuous objectives, against closed forms and SciPy's quadrature."""

import numpy as np
import pyro
import pytest
import torch
from helpers import array, assert_mean, model
from pyro.infer import MCMC, NUTS
from scipy import integrate, stats

import energyql as eq

BANANA = "visible x: real[2];energy x[0]^2 / 8 + (x[1] - x[0]^2 / 2)^2 / 2"


def correlated(size=50):
    """Neighbours correlate at 0.9, and scales run from 0.01 to 100."""
    scales = np.random.default_rng(0).permutation(np.logspace(-2, 2, size))
    covariance = 0.9 ** np.abs(np.subtract.outer(*[np.arange(size)] * 2)) * np.outer(scales, scales)
    return covariance, "const P;visible x: real[50];energy x @ P @ x / 2", {"P": np.linalg.inv(covariance)}


def assert_whitened(draws, covariance):
    white = np.linalg.solve(np.linalg.cholesky(covariance), array(draws).T).T
    assert_mean(np.hstack([white, white**2, white * np.roll(white, 1, 1)]), np.repeat([0, 1, 0], white.shape[1]))


@pytest.mark.parametrize(("kernel", "steps"), [("hmc", 80), ("mala", 400)])
def test_an_ill_scaled_correlated_gaussian(kernel, steps, backend):
    covariance, text, consts = correlated()
    assert_whitened(
        model(f"{text};sample x with kernel={kernel}", consts=consts).sample(600, steps=steps)["x"], covariance
    )


@pytest.mark.parametrize("kernel", ["gibbs", "hmc", "mala"])
def test_the_same_gaussian_with_no_steps_given(kernel):
    covariance, text, consts = correlated()
    assert_whitened(model(f"{text};sample x with kernel={kernel}", consts=consts).sample(600)["x"], covariance)


def test_nuts_on_the_same_gaussian():
    covariance, text, consts = correlated()
    trace = model(f"{text};sample x with kernel=nuts", consts=consts).mcmc(chains=2, draws=200)
    assert_whitened(trace["x"][:, ::2].flatten(0, 1), covariance)
    assert trace.summary()["x"]["r_hat"].max() < 1.1 and trace.summary()["x"]["ess"].min() > 100


def banana_moments(x):
    x = array(x).reshape(-1, 2)
    return np.stack([x[:, 0], x[:, 0] ** 2, x[:, 1], (x[:, 1] - x[:, 0] ** 2 / 2) ** 2], 1), [0, 4, 2, 1]


@pytest.mark.parametrize(("kernel", "steps"), [("hmc", None), ("hmc", 600), ("mala", 3000)])
def test_a_banana(kernel, steps):
    assert_mean(*banana_moments(model(f"{BANANA};sample x with kernel={kernel}").sample(4000, steps=steps)["x"]))


@pytest.mark.parametrize("seed", [4, 10, 15])
def test_default_chains_do_not_stop_short_of_a_bananas_tails(seed):
    assert_mean(*banana_moments(model(BANANA, seed).sample(4000)["x"]))


def test_mcmc_runs_pyros_nuts_and_leaves_the_global_generator_alone(monkeypatch):
    calls, original, before = [], NUTS.sample, torch.get_rng_state()
    monkeypatch.setattr(NUTS, "sample", lambda *args: calls.append(1) or original(*args))
    trace = model(BANANA).mcmc(chains=3, draws=200)
    assert len(calls) == 600 and torch.equal(before, torch.get_rng_state())
    assert_mean(*banana_moments(trace["x"][:, ::5]))
    assert trace.to_arviz().posterior["x"].shape == (3, 200, 2)
    assert torch.equal(*(model(BANANA).mcmc(chains=1, draws=5)["x"] for _ in range(2)))


BOUNDED = [
    ("visible x: real(0, 1);energy -2 * x", 0, 1, lambda x: -2 * x),
    ("visible x: real(0, 1);energy 0.5 * log(x) - 2 * log(1 - x)", 0, 1, lambda x: 0.5 * np.log(x) - 2 * np.log(1 - x)),
    ("visible x: real(-300, 5);energy -x + sin(x)", -300, 5, lambda x: -x + np.sin(x)),
    ("visible x: rectified;energy x^3 / 3", 0, 20, lambda x: x**2 / 2 + x**3 / 3),
]


def by_quadrature(energy, low, high):
    sums = [integrate.quad(lambda x, n=n: x**n * np.exp(-energy(x)), low, high, limit=500)[0] for n in range(3)]
    return np.log(sums[0]), np.array(sums[1:]) / sums[0]


@pytest.mark.parametrize(("text", "low", "high", "energy"), BOUNDED)
@pytest.mark.parametrize("kernel", ["hmc", "mala", "langevin", "nuts"])
def test_bounds_do_not_bias_the_draws(text, low, high, energy, kernel):
    compiled = model(f"{text};sample x with kernel={kernel}")
    x = compiled.mcmc(chains=2, draws=200)["x"][:, ::2] if kernel == "nuts" else compiled.sample(4000, steps=600)["x"]
    assert low <= x.min() and x.max() <= high
    assert_mean(array(x).reshape(-1, 1) ** [1, 2], by_quadrature(energy, low, high)[1])


def test_langevin_noise_is_the_root_of_the_step(backend):
    x = model("visible x: real[3];energy sum((x / [0.01, 1, 30])^2) / 2;sample x with kernel=langevin").sample(
        3000, steps=400
    )["x"]
    assert np.allclose(array(x).std(0) / [0.01, 1, 30], 1, atol=0.07)


def test_draws_do_not_depend_on_the_threads(with_threads):
    found = []
    for threads in (1, 2):
        with_threads(threads)
        found.append(model(BANANA).sample(300, steps=50)["x"])
    assert torch.equal(*found)


@pytest.mark.parametrize("hidden", ["binary", "binomial(1)"])
def test_a_discrete_layer_is_summed_out_or_alternated(hidden, backend):
    compiled = model(f"visible x: real;hidden h: {hidden};energy x^4 / 4 - 2 * x * h")
    weights = [by_quadrature(lambda x, h=h: x**4 / 4 - 2 * x * h, -9, 9) for h in (0, 1)]
    share = 1 / (1 + np.exp(weights[0][0] - weights[1][0]))
    drawn, mean = compiled.sample(3000, steps=40), share * weights[1][1][0]
    assert_mean(torch.cat([drawn["h"], drawn["x"], drawn["h"] * drawn["x"]], 1), [share, mean, mean])
    assert compiled.log_partition().value == pytest.approx(np.logaddexp(weights[0][0], weights[1][0]), abs=1e-4)


def test_held_cells_and_inputs_stay(backend):
    compiled = model(BANANA)
    for x in (
        compiled.sample(1000, given={"x": [2, np.nan]}, steps=40)["x"],
        compiled.mcmc(chains=1, draws=150, given={"x": [2, np.nan]})["x"][0, ::2],
    ):
        assert (x[:, 0] == 2).all()
        assert_mean(torch.stack([x[:, 1], (x[:, 1] - 2) ** 2], 1), [2, 1])
    centres = np.linspace(-50, 50, 1000)[:, None]
    x = model("input c: real;visible x: real;energy abs(x - c)").sample(1000, given={"c": centres}, steps=60)["x"]
    assert_mean(np.abs(array(x) - centres), 1)


@pytest.mark.parametrize(
    ("text", "log_z"),
    [
        *[(f"{text};energy 0 * x^3", by_quadrature(energy, low, high)[0]) for text, low, high, energy in BOUNDED],
        (BANANA, np.log(4 * np.pi)),
        ("visible x: real;energy log(1 + x^2)", np.log(np.pi)),
        ("visible x: real;energy abs(x - 1000) * 100", np.log(0.02)),
        ("visible x: real;energy -logsumexp(concat(-x^2 / 2, -(x - 500)^2 * 50))", np.log(1.1 * np.sqrt(2 * np.pi))),
        ("visible a: real;visible b: real(0, 2);energy abs(a) * (1 + b) + b^3 * 0", np.log(2 * np.log(3))),
    ],
)
def test_quadrature(text, log_z):
    found = model(text).log_partition()
    assert found.method == "quadrature" and found.value == pytest.approx(log_z, abs=2e-3)


def test_quadrature_fills_cells_and_serves_each_input():
    compiled = model(BANANA)
    rows = np.array([[1, np.nan], [-3, np.nan], [0.5, 2]])
    assert np.allclose(array(compiled.infer(rows)["x"]), [[1, 0.5], [-3, 4.5], [0.5, 2]], atol=1e-3)
    assert np.allclose(array(compiled.log_likelihood(rows).rows)[:2], stats.norm(0, 2).logpdf([1, -3]), atol=1e-3)
    rates = np.array([[0.1], [1], [30]])
    found = model("input r: real;visible x: real;energy r * abs(x)").log_partition(given={"r": rates})
    assert np.allclose(array(found.rows), np.log(2 / rates[:, 0]), atol=1e-3)


def test_quadrature_sees_an_infinite_z():
    with pytest.raises(eq.EnergyQLError, match="Z is infinite"):
        model("visible x: real;energy softplus(x)").log_partition()


def test_annealing_serves_more_dimensions():
    found = model("visible x: real[6];energy sum(x^4) / 4").log_partition(effort=1)
    truth = 6 * by_quadrature(lambda x: x**4 / 4, -9, 9)[0]
    assert found.method == "ais" and found.low - 0.02 < truth < found.high + 0.02 and found.high - found.low < 0.5


def test_a_model_is_a_prior_in_a_larger_pyro_program():
    prior = model("visible x: real(0, 1);hidden h: binary;couple x -- h with init=3").to_pyro(summed="h")

    def program():
        pyro.sample("heads", pyro.distributions.Binomial(4, prior()["x"][0]), obs=torch.tensor(1.0))

    with torch.random.fork_rng():
        torch.manual_seed(0)
        run = MCMC(NUTS(program), 200, 60, disable_progbar=True)
        run.run()
    truth = by_quadrature(lambda x: -np.log((1 + np.exp(3 * x)) * x * (1 - x) ** 3), 0, 1)[1][0]
    assert_mean(run.get_samples()["x"][::3], truth, sd=0.19)


def test_pyro_has_one_site_a_layer_and_the_models_density():
    compiled = model(
        "input c: real;visible x: gaussian[2];visible s: spin[2];hidden k: categorical(3);hidden r: rectified;"
        "couple c, x, s, r -- k with init=normal(1)"
    )

    def program():
        with pyro.plate("rows", 5):
            compiled.to_pyro()(c=torch.arange(5.0)[:, None])

    trace = pyro.poutine.trace(program).get_trace()
    state = {name: trace.nodes[name]["value"] for name in "xskr"} | {"c": torch.arange(5.0)}
    assert torch.allclose(trace.log_prob_sum(), -compiled.energy(state).sum())


MEAN, SCALE = np.array([1000, -0.002]), np.array([50, 0.001])
METHODS = ["pcd", "cd", "score_matching", "denoising"]


@pytest.mark.parametrize("method", METHODS)
def test_each_objective_recovers_an_unscaled_gaussian(method):
    data = MEAN + SCALE * np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 4000)
    compiled = model("visible x: gaussian[2];couple x -- x")
    compiled.fit(data, method=method, steps=3, epochs=12)
    drawn = (array(compiled.sample(40_000)["x"]) - MEAN) / SCALE
    assert np.allclose(drawn.mean(0), 0, atol=0.1) and np.allclose(np.cov(drawn.T), [[1, 0.6], [0.6, 1]], atol=0.12)


@pytest.mark.parametrize("method", METHODS)
def test_each_objective_recovers_a_hand_written_gaussian(method):
    data = np.random.default_rng(0).normal([1, -0.5], [0.5, 1.5], (4000, 2))
    compiled = model(
        "visible x: real[2];param m[2];param s[2];energy sum(((x - m) / exp(s))^2) / 2;sample x with kernel=mala"
    )
    compiled.fit(data, method=method, steps=5, epochs=15)
    assert np.allclose(array(compiled.params["m"]), [1, -0.5], atol=0.12)
    assert np.allclose(array(compiled.params["s"]), np.log([0.5, 1.5]), atol=0.1)


def test_score_matching_is_not_biased_by_bounds_or_by_its_random_trace():
    data = stats.truncexpon(3).rvs((6000, 6), random_state=0) / 3
    compiled = model("visible x: real(0, 1)[6];param rate;energy rate * sum(x)")
    compiled.fit(data, method="score_matching", epochs=10, lr=0.1)
    assert float(compiled.params["rate"].detach()) == pytest.approx(3, abs=0.15)


def mixture(rows, seed):
    rng, shares = np.random.default_rng(seed), np.array([0.7, 0.2, 0.1])
    centres = np.array([[-2, 0], [2, 1.5], [1.5, -2.5]])
    x = centres[rng.choice(3, rows, p=shares)] + 0.4 * rng.normal(size=(rows, 2))
    return x, np.log(sum(s * stats.multivariate_normal(c, 0.16).pdf(x) for s, c in zip(shares, centres, strict=True)))


def test_a_net_learns_an_unscaled_mixture_and_its_weights():
    stretch, (train, _), (test, truth) = np.array([1000, 0.001]), mixture(4000, 0), mixture(2000, 1)
    compiled = model("visible x: real[2];net f = linear(32) | silu | linear(32) | silu | linear(1);energy f(x)")
    compiled.fit(5 + train * stretch, method="pcd", steps=5, epochs=40)
    assert compiled.log_likelihood(5 + test * stretch).value > truth.mean() - 0.15
    assert (array(compiled.sample(2000)["x"])[:, 0] < 5).mean() == pytest.approx(0.7, abs=0.07)


def test_denoising_goes_down_its_own_levels(tmp_path):
    (train, _), (test, truth) = mixture(4000, 0), mixture(500, 1)
    compiled = model(
        "input sigma: real;visible x: real[2];net f = linear(48) | silu | linear(48) | silu | linear(1);"
        "energy f(concat(x, log(sigma))) + sum(x^2) / 50;train with method=denoising, noise=sigma"
    )
    compiled.fit(train, epochs=50)
    compiled.save(tmp_path / "denoising.safetensors")
    x = array(eq.load(tmp_path / "denoising.safetensors").sample(1000)["x"])
    assert (x[:, 0] < 0).mean() == pytest.approx(0.7, abs=0.12) and x[x[:, 0] < 0, 1].std() == pytest.approx(
        0.4, abs=0.1
    )
    assert compiled.log_likelihood(test).value > truth.mean() - 0.6


def test_a_conditional_net_keeps_each_chain_with_its_input():
    rng = np.random.default_rng(0)
    c = rng.uniform(-2, 2, (1500, 1))
    y = rng.choice([-1, 1], (1500, 1), p=[0.25, 0.75]) * (2 + c / 2) + 0.3 * rng.normal(size=(1500, 1))
    compiled = model(
        "input c: real;visible y: real;net f = linear(32) | silu | linear(32) | silu | linear(1);energy f(y, c)"
    )
    compiled.fit({"c": c, "y": y}, method="pcd", steps=5, epochs=80)
    assert np.allclose(array(compiled.infer({"c": [[-1.0], [1.0]]})["y"])[:, 0], [0.75, 1.25], atol=0.35)
    assert compiled.log_likelihood({"c": c[:200], "y": y[:200]}).value > -0.78 - 0.25


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("visible x: binary[2]", {"method": "score_matching"}, "has none"),
        ("visible x: gaussian[2]", {"method": "denoising", "levels": [1, 0.5]}, "need an input"),
        ("visible x: gaussian[2]", {"levels": [1]}, "a setting of method=denoising"),
        ("visible x: gaussian[2];hidden h: binary[20];couple x, h -- h", {"method": "denoising"}, "summed out"),
    ],
)
def test_an_objective_that_does_not_apply_is_refused(text, options, message):
    with pytest.raises(eq.TrainingError, match=message):
        model(text).fit(np.eye(2), **options)


def test_a_diverging_net_rolls_back_and_goes_on():
    compiled = model("visible x: real(0, 1)[40];net f = linear(8) | silu | linear(1);energy f(x)")

    def sabotage(trained, record):
        if record["epoch"] == 2:
            trained.params["f.0.weight"].data.mul_(1e6)

    history = compiled.fit(np.random.default_rng(0).beta(2, 5, (640, 40)), epochs=12, steps=3, callbacks=[sabotage])
    assert any("rolled back" in record.get("event", "") for record in history) and history[-1]["epoch"] == 12
    assert compiled.params["f.0.weight"].abs().max() < 5
