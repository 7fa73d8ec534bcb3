"""Deep models and tempering, on models small enough to enumerate."""

import numpy as np
import pytest
import torch
from helpers import (
    all_states,
    array,
    assert_mean,
    clusters,
    model,
    nearest,
    numeric_gradient,
    one_step_gradient,
    parameters,
    randomise,
)
from scipy.special import expit, gammaln, logsumexp
from sklearn.datasets import load_digits

import energyql as eq
from energyql.evaluation import exact

LAYERS = "visible v: binary[{}]; hidden h1: binary[{}]; hidden h2: binary[{}]; "
DBM, DBN = LAYERS + "couple v -- h1; couple h1 -- h2", LAYERS + "couple h1 -> v as v_h1; couple h1 -- h2"
ROWS = np.random.default_rng(1).integers(0, 2, (8, 5))
DIGITS = load_digits().data > 8


def log_p(kind, v, p):
    """Over the states of h1, with v and h2 summed by hand."""
    h = all_states([0, 1], len(p["h1.bias"]))
    prior = h @ p["h1.bias"] + np.logaddexp(0, h @ p["h1_h2"] + p["h2.bias"]).sum(1)
    field = h @ (p["v_h1"].T if kind is DBM else p["v_h1"]) + p["v.bias"]
    below = np.logaddexp(0, field).sum(1)
    joint = prior + v @ field.T - below * (kind is DBN)
    return logsumexp(joint, 1) - logsumexp(prior + below * (kind is DBM))


@pytest.fixture
def nothing_listed(monkeypatch):
    """Small models take the paths of large ones."""
    monkeypatch.setattr(
        exact,
        "affordable",
        lambda target, *_, real=exact.affordable: ((p := real(target, 1)) and not p.enumerated and p) or None,
    )


@pytest.mark.parametrize("kind", [DBM, DBN], ids=["dbm", "dbn"])
def test_exact_likelihood_and_bounds_below_it(kind):
    deep = model(kind.format(5, 6, 7))
    truth = log_p(kind, ROWS, randomise(deep, 1.0))
    np.testing.assert_allclose(array(deep.log_likelihood(ROWS).rows), truth, atol=1e-6)
    bound = deep.log_likelihood(np.repeat(ROWS, 100, 0), method="variational")
    assert bound.method == "bound"
    assert (array(bound.rows).reshape(8, 100).mean(1) < truth + 0.02).all()
    assert bound.high < truth.mean()


@pytest.mark.parametrize(
    ("kind", "method"), [(DBM, "annealed_posterior+ais"), (DBN, "importance+ais")], ids=["dbm", "dbn"]
)
def test_sampling_tightens_the_bound(kind, method, backend, nothing_listed):
    deep = model(kind.format(5, 6, 7))
    truth = log_p(kind, ROWS, randomise(deep, 0.7)).mean()
    estimate = deep.log_likelihood(ROWS, effort=0.5)
    assert estimate.method == method
    assert estimate.low - 0.02 < truth < estimate.high + 0.02 < estimate.low + 0.4


@pytest.mark.parametrize("posterior", [None, "sampled"])
def test_the_dbm_gradient(backend, posterior):
    dbm = model(DBM.format(5, 3, 4))
    expected = numeric_gradient(lambda p: log_p(DBM, ROWS, p).mean(), randomise(dbm, 0.8))
    found = one_step_gradient(
        dbm, np.tile(ROWS, (2000, 1)), 1e-2, method="pcd", steps=20, chains=16_000, posterior=posterior
    )
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=0.025)


def test_the_mean_field_gradient_is_that_of_the_bound(backend):
    dbm = model(DBM.format(5, 3, 4))
    p = randomise(dbm, 0.8)
    second = np.zeros((8, 4))
    for _ in range(100):
        first = expit(ROWS @ p["v_h1"] + second @ p["h1_h2"].T + p["h1.bias"])
        second = expit(first @ p["h1_h2"] + p["h2.bias"])
    np.testing.assert_allclose(array(dbm.infer(ROWS, method="mean_field")["h2"]), second, atol=1e-4)

    def bound(q):
        h = all_states([0, 1], 3)
        sums = [np.logaddexp(0, h @ w + b).sum(1) for w, b in ((q["h1_h2"], q["h2.bias"]), (q["v_h1"].T, q["v.bias"]))]
        paired = ((ROWS @ q["v_h1"] + q["h1.bias"] + second @ q["h1_h2"].T) * first).sum(1)
        return (paired + ROWS @ q["v.bias"] + second @ q["h2.bias"]).mean() - logsumexp(h @ q["h1.bias"] + sum(sums))

    found = one_step_gradient(dbm, ROWS, 1e-2, method="pcd", steps=20, chains=16_000, posterior="mean_field")
    for name, value in numeric_gradient(bound, p).items():
        np.testing.assert_allclose(found[name], value, atol=0.02)


def test_the_dbn_gradient():
    dbn = model(DBN.format(5, 3, 4), dtype=torch.float64)
    expected = numeric_gradient(lambda p: log_p(DBN, ROWS, p).mean(), randomise(dbn))
    found = one_step_gradient(dbn, ROWS, method="exact")
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-6)


def scalings(compiled):
    return [stage["scaling"] for stage in compiled.plan.to_dict()["stages"]]


def test_scaling_is_derived_from_the_graph():
    assert scalings(eq.compile("dbm3")) == [{"v": 1, "h1": 2}, {"h1": 2, "h2": 2}, {"h2": 2, "h3": 1}, {}]
    assert scalings(eq.compile("dbn")) == [{"v": 1, "h1": 1}, {"h1": 1, "h2": 1}, {}]
    assert scalings(eq.compile("multimodal_dbm")) == [
        {"x": 1, "hx": 2},
        {"tags": 1, "ht": 2},
        {"hx": 2, "ht": 2, "joint": 1},
        {},
    ]
    labelled = model(DBM.format(5, 3, 4) + "; visible y: categorical(3); couple y -- h2")
    assert scalings(labelled) == [{"v": 1, "h1": 2}, {"h1": 2, "h2": 1, "y": 1}, {}]
    shared = model(DBM.format(5, 3, 4) + "; visible w: binary[4]; couple w -- h1")
    assert scalings(shared)[0] == {"v": 1, "w": 1, "h1": 1.5}


def test_the_correction_starts_from_a_better_likelihood(backend):
    scores = {}
    for pretrain in ("dbm", "greedy"):
        dbm = model(DBM.format(64, 12, 12))
        dbm.fit(DIGITS, pretrain=[pretrain, "only"], epochs=30, method="pcd", steps=1)
        scores[pretrain] = log_p(DBM, DIGITS, parameters(dbm)).mean()
    assert scores["dbm"] > scores["greedy"] + 1


def test_up_down_improves_on_greedy_pretraining():
    dbn = model(DBN.format(64, 10, 10))
    dbn.fit(DIGITS, pretrain="only", epochs=10, method="pcd", steps=1)
    before = log_p(DBN, DIGITS, parameters(dbn)).mean()
    history = dbn.fit(DIGITS, epochs=30, method="pcd", steps=2)
    assert dbn.plan.stages[-1].positive == "up_down" and {record["stage"] for record in history} == {1}
    after = log_p(DBN, DIGITS, parameters(dbn)).mean()
    assert after > before + 0.5
    assert dbn.log_likelihood(DIGITS, method="variational").value > after - 1.5


def test_pretraining_never_replaces_weights_that_the_user_set():
    edited, chosen = model(DBM.format(5, 3, 4)), model(DBM.format(5, 3, 4) + " with init=0.5")
    edited.params["h1_h2"].data.fill_(0.5)
    for dbm in (edited, chosen):
        assert len(dbm.fit(ROWS, epochs=0)) == 1
        assert (dbm.params["h1_h2"] == 0.5).all()
    assert len(model(DBM.format(5, 3, 4) + " with init=normal(0.1)").fit(ROWS, epochs=0)) == 3


def test_a_belief_networks_forward_pass_takes_missing_cells(nothing_listed):
    dbn, data = model(DBN.format(64, 20, 10)), DIGITS[:200].astype(float)
    dbn.fit(DIGITS, pretrain="only", epochs=30, method="pcd", steps=1)
    data[:, 3::5] = np.nan
    filled = array(dbn(data)["v"])
    np.testing.assert_array_equal(filled[:, ::5], data[:, ::5])
    truth = DIGITS[:200, 3::5]
    assert np.square(filled[:, 3::5] - truth).mean() < 0.9 * truth.var(0).mean()


def test_ancestral_sampling_below_the_top_pair(backend):
    dbn, v = model(DBN.format(4, 3, 3)), all_states([0, 1], 4)
    probability = np.exp(log_p(DBN, v, randomise(dbn, 1.0)))
    assert_mean(np.eye(16)[(array(dbn.sample(20_000)["v"]) @ [8, 4, 2, 1]).astype(int)], probability)


@pytest.mark.parametrize("kind", [DBM, DBN], ids=["dbm", "dbn"])
def test_a_pretrained_model_is_fine_tuned_with_plain_torch(kind):
    deep, labels = model(kind.format(64, 40, 30)), torch.tensor(load_digits().target)
    deep.fit(DIGITS, pretrain="only", epochs=10, method="pcd", steps=1)
    head = torch.zeros(30, 10, requires_grad=True)
    optimiser, before = torch.optim.Adam([head, *deep.parameters()], 0.03), parameters(deep)
    for _ in range(60):
        logits = deep(DIGITS[:600])["h2"] @ head
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits, labels[:600]).backward()
        optimiser.step()
    assert (logits.argmax(1) == labels[:600]).float().mean() > 0.9
    assert np.abs(parameters(deep)["v_h1"] - before["v_h1"]).max() > 0.1


def separated(shares):
    """An RBM with one deep mode for each share, which plain Gibbs cannot leave."""
    prototypes = clusters(10, shares, units=48)[1]
    rbm = model(f"visible v: binary[48]; hidden y: categorical({len(shares)}); couple v -- y")
    weight = 6.0 * (2 * prototypes.T - 1)
    rbm.set_params({"v_y": weight, "y.bias": np.log(shares) - np.logaddexp(0, weight).sum(0)})
    return rbm, prototypes


@pytest.mark.parametrize("method", [None, "pt"])
def test_sampling_weighs_separated_modes(method):
    rbm, prototypes = separated((0.7, 0.2, 0.1))
    shares = np.bincount(nearest(rbm.sample(3000, method=method)["v"], prototypes)) / 3000
    np.testing.assert_allclose(shares, [0.7, 0.2, 0.1], atol=0.04)


def test_annealing_sums_separated_modes(backend, nothing_listed):
    estimate = separated((0.7, 0.2, 0.1))[0].log_partition(effort=1)
    assert estimate.method == "ais" and estimate.low - 0.02 < 0 < estimate.high + 0.02 < 0.3


def test_annealing_counts_both_signs_of_a_ferromagnet():
    magnet = model("visible s: spin[60] with bias=none; couple s -- s with weight=0.05")
    up = np.arange(61)
    truth = logsumexp(gammaln(61) - gammaln(up + 1) - gammaln(61 - up) + 0.025 * ((2 * up - 60) ** 2 - 60))
    estimate = magnet.log_partition(effort=1)
    assert estimate.low - 0.02 < truth < estimate.high + 0.02 < estimate.low + 0.4


def test_sampling_warns_where_it_cannot_mix():
    glass = model("visible s: spin[300] with bias=none; couple s -- s with init=normal(2)")
    with pytest.warns(eq.MixingWarning, match="have not mixed"):
        glass.sample(4)


def test_default_training_gets_the_shares_of_clusters():
    data, prototypes = clusters(2000, units=48)
    rbm = model("visible v: binary[48]; hidden h: binary[8]; couple v -- h")
    assert rbm.fit(data)[-1]["method"] == "pt"
    stuck = rbm.sample(300, init={"v": prototypes[2]}, steps=200)["v"]
    assert (nearest(stuck, prototypes) == 2).mean() > 0.9
    shares = np.bincount(nearest(rbm.sample(5000)["v"], prototypes)) / 5000
    np.testing.assert_allclose(shares, [0.7, 0.2, 0.1], atol=0.03)


def test_trajectory_tempering_follows_the_model_across_its_modes():
    data, prototypes = clusters(2000, units=48)
    rbm = model("visible v: binary[48]; hidden h: binary[8]; couple v -- h")
    rbm.fit(data, method="ptt", steps=3, epochs=150)
    p, h, rng = parameters(rbm), all_states([0, 1], 8), np.random.default_rng(0)
    field = h @ p["v_h"].T + p["v.bias"]
    log_weight = h @ p["h.bias"] + np.logaddexp(0, field).sum(1)
    truth = rng.random((20_000, 48)) < expit(
        field[rng.choice(256, 20_000, p=np.exp(log_weight - logsumexp(log_weight)))]
    )
    drawn, expected = (np.eye(3)[nearest(v, prototypes)].mean(0) for v in (rbm.sample(5000, method="ptt")["v"], truth))
    # Each frozen copy hands its reservoir's noise on to the next.
    np.testing.assert_allclose(drawn, expected, atol=0.06)
    assert drawn[0] == pytest.approx(0.7, abs=0.06)
    # Independent units score -18.5, and the truth is -7.3.
    assert rbm.log_likelihood(data).value > -11


def test_defaults_hold_back_overfitting():
    wide = model("visible v: binary[64]; hidden h: binary[100]; couple v -- h")
    plain = model("visible v: binary[64]; hidden h: binary[100]; couple v -- h")
    history = wide.fit(DIGITS[:200], epochs=3000)
    plain.fit(DIGITS[:200], epochs=3000, method="pcd", steps=3)
    assert history[-1]["decay"] > 0
    assert wide.log_likelihood(DIGITS[200:], effort=0.3).low > plain.log_likelihood(DIGITS[200:], effort=0.3).high + 3
