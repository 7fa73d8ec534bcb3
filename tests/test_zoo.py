"""Every bundled model, trained or sampled, and checked for what it learned."""

import numpy as np
import pytest
from helpers import array, clusters, nearest
from scipy import sparse
from scipy.special import ellipk
from sklearn.datasets import load_digits

import energyql as eq
from energyql.language.sources import bundled_models

QUICK = {"method": "pcd", "steps": 5}
DIGITS = load_digits()


def zoo(name, **consts):
    return eq.compile(name, consts=consts, seed=0)


def independent(train, test):
    chance = (train.sum(0) + 0.5) / (len(train) + 1)
    return (test @ np.log(chance) + (1 - test) @ np.log(1 - chance)).mean()


def bars(rows, side, seed=0):
    """Images of one horizontal or vertical line."""
    rng, images = np.random.default_rng(seed), np.zeros((rows, side, side), np.uint8)
    images[np.arange(rows), rng.integers(side, size=rows)] = 1
    return np.where(rng.random((rows, 1, 1)) < 0.5, images, images.transpose(0, 2, 1)).reshape(rows, -1)


def large_digits():
    return np.pad(DIGITS.images.repeat(3, 1).repeat(3, 2), ((0, 0), (2, 2), (2, 2))).reshape(-1, 784) > 8


def test_every_bundled_model_has_a_test_and_a_comment():
    source = open(__file__, encoding="utf-8").read()  # noqa: SIM115
    for name, path in bundled_models().items():
        assert f'"{name}"' in source and path.read_text(encoding="utf-8").startswith("# ")


@pytest.mark.parametrize(
    ("name", "consts"),
    [
        ("digits", {"features": 16}),
        ("binary_rbm", {"units": 64, "features": 16}),
        ("semi_restricted", {"features": 8}),
        ("boltzmann", {"features": 8}),
    ],
)
def test_binary_models_beat_independent_pixels(name, consts):
    data, learner = DIGITS.data > 8, zoo(name, **consts)
    learner.fit(data[:1500], epochs=40, **QUICK)
    assert learner.log_likelihood(data[1500:], effort=0.3).low > independent(data[:1500], data[1500:]) + 3


@pytest.mark.parametrize(
    ("name", "consts"),
    [
        ("rbm", {"features": 30}),
        ("dbm", {"first": 30, "second": 20}),
        ("dbn", {"first": 30, "second": 20}),
        ("dbm3", {"first": 30, "second": 20, "third": 10}),
    ],
)
def test_image_models_beat_independent_pixels(name, consts):
    data, learner = large_digits(), zoo(name, **consts)
    learner.fit(data[:1500], epochs=20, **QUICK)
    assert learner.log_likelihood(data[1500:1600], effort=0.5).value > independent(data[:1500], data[1500:1600]) + 30


@pytest.mark.parametrize(("name", "consts"), [("conv_rbm", {}), ("conv_dbn", {"top_filters": 2})])
def test_convolutional_models_learn_lines(name, consts):
    data, learner = bars(400, 10), zoo(name, side=10, filters=6, **consts)
    learner.fit(data, epochs=60, batch_size=50, method="cd", steps=1)
    test = bars(50, 10, seed=1)
    shuffled = np.random.default_rng(0).permuted(test, axis=1)
    rows = learner.log_likelihood(np.concatenate([test, shuffled]), effort=0.5).rows
    assert rows[:50].mean() > rows[50:].mean() + 8


def test_gaussian_rbm_finds_clusters_in_raw_units():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(2, 6)) * 2
    data = (centres[rng.integers(2, size=1000)] + rng.normal(size=(1000, 6))) * 100 + 1e4
    learner = zoo("gaussian_rbm", units=6, features=4)
    learner.fit(data, epochs=60, **QUICK)
    truth = -6 * (np.log(100) + np.log(2 * np.pi * np.e) / 2) - np.log(2)
    assert learner.log_likelihood(data).value == pytest.approx(truth, abs=0.25)


def test_classification_rbm_classifies():
    data, learner = DIGITS.data > 8, zoo("classification_rbm", units=64, features=50)
    learner.fit({"v": data[:1500], "y": DIGITS.target[:1500]}, epochs=60, method="pcd", steps=1)
    assert (array(learner.infer(data[1500:], layers="y")["y"])[:, 0].argmax(1) == DIGITS.target[1500:]).mean() > 0.82


def test_conditional_rbm_forecasts():
    time = np.arange(1200)[:, None]
    series = np.sin(time * [0.3, 0.7]) + 0.05 * np.random.default_rng(0).normal(size=(1200, 2))
    past, now = np.stack([series[lag : lag - 3] for lag in range(3)], 1), series[3:]
    learner = zoo("conditional_rbm", channels=2, features=4)
    learner.fit({"past": past[:1000], "now": now[:1000]}, epochs=80, **QUICK)
    assert np.abs(array(learner.infer({"past": past[1000:]})["now"]) - now[1000:]).mean() < 0.15


def test_gated_machine_learns_that_either_of_two_maps_applies():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 4))
    y = x * rng.choice([-1, 1], (2000, 1)) + 0.3 * rng.normal(size=(2000, 4))
    learner = zoo("gated", units=4, factors=8, features=3)
    learner.fit({"x": x, "y": y}, epochs=40, **QUICK)
    unrelated = -4 * (np.log(2 * np.pi * np.e * 1.09) / 2)
    assert learner.log_likelihood({"x": x, "y": y}).value > unrelated + 2.5
    assert [block["kernel"] for block in learner.plan.to_dict()["blocks"]] == ["gibbs", "gibbs"]


def test_mcrbm_learns_a_switching_covariance():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(2000, 2)) * np.where(rng.random((2000, 1)) < 0.5, [1, 0.1], [0.1, 1])
    learner = zoo("mcrbm", units=2, gates=4, features=1)
    learner.fit(data, epochs=50, lr=0.05, method="pcd", steps=2)
    assert learner.log_likelihood(data).value > -np.log(2 * np.pi * np.e * 0.505) + 0.2


def test_replicated_softmax_learns_topics_at_any_length():
    rng = np.random.default_rng(0)
    topics = np.kron(np.eye(2), np.ones(10)) * 0.09 + 0.005
    counts = np.array([rng.multinomial(rng.integers(5, 40), topics[i % 2]) for i in range(600)])
    learner = zoo("replicated_softmax", words=20, topics=4)
    learner.fit({"v": counts}, epochs=60, **QUICK)
    drawn = array(learner.sample(500, given={"length": 30}, steps=50)["v"])
    assert (drawn.sum(1) == 30).all()
    assert np.abs(drawn[:, :10].sum(1) - 15).mean() > 10


@pytest.mark.parametrize(("name", "consts"), [("potts", {}), ("protein_rbm", {"features": 8})])
def test_sequence_models_find_the_coupled_sites(name, consts):
    rng = np.random.default_rng(0)
    data = rng.integers(4, size=(2000, 6))
    data[:, 4] = np.where(rng.random(2000) < 0.8, data[:, 1] + 7, data[:, 4] + 7)
    learner = zoo(name, sites=6, **consts)
    learner.fit(data, epochs=25, **QUICK)
    drawn = array(learner.sample(2000, steps=60)["v"])
    assert (drawn[:, 4] == drawn[:, 1] + 7).mean() > 0.7
    assert (drawn[:, 2] == drawn[:, 1]).mean() < 0.35


def test_multimodal_dbm_fills_in_one_mode_from_the_other():
    tags, prototypes = clusters(1000, (0.5, 0.5), units=8, noise=0.1)
    side = nearest(tags, prototypes) * 2 - 1
    x = side[:, None] * 20 + 20 * np.random.default_rng(0).normal(size=(1000, 4))
    learner = zoo("multimodal_dbm", measurements=4, words=8, features=6)
    learner.fit({"x": x, "tags": tags}, epochs=60, **QUICK)
    guessed = learner.infer({"x": x[:100]}, layers="tags", method="mean_field")["tags"]
    assert (nearest(guessed, prototypes) * 2 - 1 == side[:100]).mean() > 0.85


@pytest.mark.parametrize("coupling", [0.3, 0.38, 0.5, 0.6])
def test_ising_matches_onsager(coupling):
    lattice = zoo("ising", side=48, coupling=coupling)
    spins = lattice.sample(64, steps=1500, init={"s": np.ones((48, 48))})["s"]
    modulus = 2 * np.sinh(2 * coupling) / np.cosh(2 * coupling) ** 2
    energy = -(1 + 2 / np.pi * (2 * np.tanh(2 * coupling) ** 2 - 1) * ellipk(modulus**2)) / np.tanh(2 * coupling)
    per_site = array(lattice.energy({"s": spins})) / coupling / 48**2
    assert abs(per_site.mean() - energy) < 5 * per_site.std() / 8
    magnetisation, expected = array(spins).mean((1, 2)), max(0, 1 - np.sinh(2 * coupling) ** -4) ** (1 / 8)
    assert abs(magnetisation.mean() - expected) < 5 * magnetisation.std() / 8


def test_spin_glass_couplings_are_learned_on_its_graph():
    glass, learner = zoo("spin_glass"), eq.compile("spin_glass", seed=1)
    learner.fit(glass.sample(10_000)["s"], epochs=5, **QUICK)
    np.testing.assert_allclose(array(learner.params["J"]), array(glass.params["J"]), atol=0.08)


@pytest.mark.parametrize(("name", "count", "units"), [("hopfield", 5, 100), ("dense_associative", 100, 64)])
def test_memories_are_recalled_from_a_damaged_cue(name, count, units):
    rng = np.random.default_rng(0)
    memories, network = rng.choice([-1, 1], (count, units)), zoo(name)
    network.set_params({"memories": memories})
    cues = memories[:5] * rng.permuted(np.tile(np.where(np.arange(units) < units // 7, -1, 1), (5, 1)), axis=1)
    np.testing.assert_array_equal(network.sample(5, init=cues, temperature=0)["s"], memories[:5])


def two_blobs(rows, seed=0):
    rng = np.random.default_rng(seed)
    return 3 * (rng.random((rows, 1)) < 0.25) + 0.5 * rng.normal(size=(rows, 1))


@pytest.mark.parametrize(("name", "options"), [("density", {"method": "pcd", "steps": 5}), ("denoising", {})])
def test_a_net_fits_two_blobs(name, options):
    model = zoo(name, dimensions=1, width=32)
    model.fit(two_blobs(2000), epochs=40, **options)
    assert (array(model.sample(2000)["x"]) > 1.5).mean() == pytest.approx(0.25, abs=0.1)


def test_conditional_ebm():
    model, c = zoo("conditional_ebm", width=32), np.linspace(-3, 3, 1000)[:, None]
    model.fit({"c": c, "x": c + two_blobs(1000)}, method="pcd", steps=5, epochs=60)
    assert np.allclose(array(model.infer({"c": [[-2], [2]]})["x"])[:, 0], [-1.25, 2.75], atol=0.4)


def test_scoring_a_conditional_ebm_between_cycles_helps_it():
    """Enough epochs to be scored. The truth has two heights, 2 apart, each with a deviation of 0.1."""
    rng = np.random.default_rng(0)
    c = rng.uniform(-1, 1, 6000)
    x = c + rng.choice([-1, 1], 6000) + 0.1 * rng.normal(size=6000)
    trained = eq.compile("conditional_ebm", seed=0)
    history = trained.fit({"c": c[:5000], "x": x[:5000]}, epochs=50)
    found = trained.log_likelihood({"c": c[5000:], "x": x[5000:]}, effort=0.01)
    assert len(history) > 1 and all(record["decay"] < 0.1 for record in history)
    assert found.method == "quadrature" and found.value > -np.log(2 * 0.1 * np.sqrt(2 * np.pi * np.e)) - 0.15


def test_logistic_regression():
    w, b = np.meshgrid(*[np.linspace(-12, 12, 400)] * 2)
    logits = w[..., None] * [-2, -1, 0.5, 1, 2] + b[..., None]
    weight = np.exp(-(w**2 + b**2) / 50 - (np.logaddexp(0, logits) - logits * [0, 1, 0, 1, 1]).sum(-1))
    trace = zoo("logistic_regression").mcmc(chains=2, draws=200)
    assert float(trace["w"].mean()) == pytest.approx((weight * w).sum() / weight.sum(), abs=0.3)


def test_image_ebm_tells_digits_from_their_shuffles():
    model, images = zoo("image_ebm", width=4), 255 * large_digits()
    model.fit(images[:1500], epochs=6, steps=8)
    real, fake = (
        array(model.free_energy(x)) for x in (images[1500:], np.random.default_rng(0).permuted(images[1500:], axis=1))
    )
    assert real.max() < fake.min() and model.sample(16, steps=20)["x"].mean() < 0.4


def test_jem_classifies():
    model, images = zoo("jem", width=4), 255 * large_digits()
    model.fit({"x": images[:1500], "y": DIGITS.target[:1500]}, epochs=10, steps=4)
    assert (array(model.infer({"x": images[1500:]})["y"])[:, 0].argmax(1) == DIGITS.target[1500:]).mean() > 0.7


def test_ratings():
    rng = np.random.default_rng(0)
    full = 3 + rng.normal(size=(1500, 2)) @ rng.normal(size=(2, 60)) / 2
    seen, model = rng.random(full.shape) < 0.3, zoo("ratings", items=60, features=16)
    model.fit(sparse.csr_array(full * seen), epochs=20)
    guess = array(model.infer(sparse.csr_array(full * seen), cells=~seen)["v"])
    assert np.std(guess - full[~seen]) < 0.5 * np.std(full[~seen])


def test_a_gauge_theory_has_its_known_plaquette_and_log_z():
    gauge = eq.compile_string(
        """
        visible u: spin[2, 8, 8] with bias=none
        let plaquette = u[0] * roll(u[1], -1, axis=0) * roll(u[0], -1, axis=1) * u[1]
        energy -0.6 * sum(plaquette)
        """,
        seed=0,
    )
    plaquettes = gauge.infer(gauge.sample(1000, steps=30), layers="plaquette")["plaquette"]
    assert float(plaquettes.mean()) == pytest.approx(np.tanh(0.6), abs=0.015)
    assert gauge.log_partition(effort=0.3).value == pytest.approx(64 * np.log(4 * np.cosh(0.6)), abs=0.4)
