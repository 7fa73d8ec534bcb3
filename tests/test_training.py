"""Gradients against enumeration, and what `fit` promises."""

import math

import numpy as np
import pytest
import torch
from helpers import (
    all_states,
    array,
    assert_distribution,
    clusters,
    model,
    normalised,
    numeric_gradient,
    one_step_gradient,
    parameters,
    product,
    randomise,
)
from scipy.special import logsumexp

import energyql as eq
from energyql.errors import InfinitePartitionError
from energyql.training import fused, loop

RBM = "visible v: binary[5]; hidden h: spin[3]; couple v -- h"
V, H = all_states([0, 1], 5), all_states([-1, 1], 3)
ROWS = np.random.default_rng(1).integers(0, 2, (8, 5))


def log_joint(v, p):
    return (v @ p["v.bias"])[:, None] + (v @ p["v_h"] + p["h.bias"]) @ H.T


def log_p(v, p):
    return logsumexp(log_joint(v, p), 1) - logsumexp(log_joint(V, p))


def assert_close(found, expected, tolerance):
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=tolerance, err_msg=name)


def test_the_exact_gradient():
    rbm = model(RBM, dtype=torch.float64)
    expected = numeric_gradient(lambda p: log_p(ROWS, p).mean(), randomise(rbm))
    assert_close(one_step_gradient(rbm, ROWS, method="exact"), expected, 1e-6)


@pytest.mark.parametrize("method", ["pcd", "cd", "pt", "ptt"])
def test_sampled_gradients(backend, method):
    rbm = model(RBM)
    expected = numeric_gradient(lambda p: log_p(ROWS, p).mean(), randomise(rbm, 0.5))
    found = one_step_gradient(rbm, np.tile(ROWS, (1000, 1)), 1e-2, method=method, steps=30, chains=8000)
    assert_close(found, expected, 5 / math.sqrt(4000))


def test_one_step_of_contrastive_divergence(backend):
    rbm = model(RBM)
    p = randomise(rbm, 1.0)

    def conditional(log_weight):
        return np.exp(log_weight - logsumexp(log_weight, 1, keepdims=True))

    after = (conditional(log_joint(ROWS, p)) @ conditional(log_joint(V, p).T)).mean(0)
    expected = numeric_gradient(
        lambda q: logsumexp(log_joint(ROWS, q), 1).mean() - after @ logsumexp(log_joint(V, q), 1), p
    )
    assert_close(one_step_gradient(rbm, np.tile(ROWS, (4000, 1)), 1e-2, method="cd"), expected, 5 / math.sqrt(32_000))


def test_row_weights_count_like_copies(backend):
    rbm, weights = model(RBM), np.array([5, 0, 1, 2, 0, 1, 1, 3])
    expected = numeric_gradient(lambda p: log_p(ROWS, p) @ weights / weights.sum(), randomise(rbm, 0.5))
    assert_close(one_step_gradient(rbm, ROWS, 1e-2, method="exact", weights=weights), expected, 1e-4)
    assert_close(
        one_step_gradient(rbm, ROWS, 1e-2, method="pcd", steps=30, chains=20_000, weights=weights), expected, 0.04
    )


def test_row_weights_hold_in_small_batches(backend):
    coin = model("visible v: binary[1]; hidden h: binary; couple v -- h")
    coin.set_params({"v.bias": [0]})
    coin.fit([0, 1, 1, 1], weights=[12, 1, 1, 1], batch_size=1, chains=50, epochs=400, method="pcd", steps=1, lr=0.05)
    assert coin.log_likelihood([1]).rows.exp().item() == pytest.approx(0.2, abs=0.03)


def test_penalties():
    text = RBM + " with l1=0.3, l2=0.2; penalty sum(v.bias^2) / 2; penalty 0.7 * sum(h) with on=both"
    rbm = model(text, dtype=torch.float64)
    start = randomise(rbm)
    chains = np.exp(log_p(V, start))

    def loss(p):
        activity = [np.tanh(v @ p["v_h"] + p["h.bias"]).sum(1) for v in (ROWS, V)]
        weights = 0.3 * np.abs(p["v_h"]).sum() + 0.2 * (p["v_h"] ** 2).sum() + (p["v.bias"] ** 2).sum() / 2
        return log_p(ROWS, p).mean() - weights - 0.7 * (activity[0].mean() + chains @ activity[1])

    assert_close(
        one_step_gradient(rbm, np.tile(ROWS, (10, 1)), method="pcd", steps=20, chains=40_000),
        numeric_gradient(loss, start),
        0.03,
    )


@pytest.mark.parametrize(
    "text",
    [
        "visible v: binary[70]; hidden h: spin[3]; couple h -- v with l1=0.01, l2=0.05",
        "visible v: categorical(23)[3]; hidden h: categorical(4)[2]; couple v -- h, v",
        "visible v: spin[20] with bias=none; hidden h: binary[3]; param b[20]; param W[3, 20]; energy -h @ W @ v - b @ v",
        "visible v: binary[20]; hidden h: binary[4]; hidden g: binary[4]; couple v -- h; couple g -- v with weight=transpose(v_h)",
        "visible v: binary[20]; hidden h: binary[5]; hidden g: spin[3]; couple v -- h; couple h -- g",
        "visible v: binary[20]; hidden h: spin[12]; couple v -- h, v; couple h -- h",
        "visible v: binary[20]; hidden h: categorical(3)[9]; hidden g: binary[5]; couple v -- h, g; couple h -- h, g",
    ],
)
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_fused_updates_follow_the_reference(text, optimizer, monkeypatch, with_threads):
    """Several centred steps with momentum. Many chains make the negative phase all but the same."""
    with_threads(2)
    source, ends, calls = model(text, seed=1), [], []
    randomise(source, 1.0, seed=1)
    data = source.sample(2000, steps=20)["v"]
    monkeypatch.setattr(fused.Fused, "advance", lambda *args, real=fused.Fused.advance: calls.append(real(*args)))
    for seed, path in enumerate(("tuned", "torch", "torch")):
        monkeypatch.setenv("ENERGYQL_BACKEND", path)
        learner = model(text, seed)
        start = randomise(learner, 0.3, seed=2)
        lateral = {name: array(learner.coupling(name)) for name in start if name in ("v_v", "h_h")}
        learner.fit(
            data,
            method="pcd",
            steps=3,
            epochs=4,
            batch_size=2000,
            chains=4000,
            lr=0.03,
            optimizer=optimizer,
            pretrain="none",
        )
        # Of a lateral weight, only the part that the energy reads.
        start, end = start | lateral, parameters(learner) | {name: array(learner.coupling(name)) for name in lateral}
        ends.append(np.concatenate([(value - start[name]).ravel() for name, value in end.items()]))
    assert calls
    # The tuned path is no further from the reference than the reference is from itself under another seed.
    # Quantiles, as Adam turns the sign of one gradient near zero into a whole step.
    apart, noise, moved = (np.quantile(np.abs(x), 0.8) for x in (ends[0] - ends[1], ends[2] - ends[1], ends[1]))
    assert apart < 2 * noise < moved


def test_centring_makes_training_indifferent_to_flipped_data():
    scores = []
    for flip in (0, 1):
        rbm = model("visible v: binary[5]; hidden h: binary[3]; couple v -- h", dtype=torch.float64)
        weights = np.random.default_rng(0).normal(size=(5, 3)) * 0.3
        rbm.set_params({"v_h": weights * (1 - 2 * flip), "h.bias": flip * weights.sum(0)})
        rbm.fit(ROWS ^ flip, method="exact", steps=1, epochs=200)
        scores.append(rbm.log_likelihood(ROWS ^ flip).value)
    assert scores[0] == pytest.approx(scores[1], abs=1e-8)


def test_the_pseudolikelihood_gradient():
    visible = model("visible v: binary[5]; couple v -- v; energy sum(tanh(v + roll(v, 1)))", dtype=torch.float64)

    def energy(v, p):
        return (
            -v @ p["v.bias"]
            - ((v @ (p["v_v"] * (1 - np.eye(5)))) * v).sum(1) / 2
            + np.tanh(v + np.roll(v, 1, 1)).sum(1)
        )

    def pseudo(log_weight):
        return lambda p: (
            -sum(
                np.logaddexp(0, log_weight(ROWS ^ flip, p) - log_weight(ROWS, p)).mean()
                for flip in np.eye(5, dtype=int)
            )
        )

    expected = numeric_gradient(pseudo(lambda v, p: -energy(v, p)), randomise(visible))
    assert_close(one_step_gradient(visible, ROWS, method="pseudolikelihood"), expected, 1e-6)
    rbm = model(RBM, dtype=torch.float64)
    expected = numeric_gradient(pseudo(log_p), randomise(rbm))
    assert_close(one_step_gradient(rbm, np.tile(ROWS, (5000, 1)), method="pseudolikelihood"), expected, 0.05)


@pytest.mark.parametrize("generative", [0, 0.3])
def test_the_predictive_gradient(generative):
    rbm = model("visible x: binary[4]; visible y: binary; hidden h: spin[3]; couple x, y -- h", dtype=torch.float64)

    def objective(p):
        whole = {"v.bias": np.r_[p["x.bias"], p["y.bias"]], "v_h": np.r_[p["x_h"], p["y_h"]], "h.bias": p["h.bias"]}
        marginal = np.logaddexp(log_p(ROWS, whole), log_p(ROWS ^ np.eye(5, dtype=int)[4], whole))
        return (log_p(ROWS, whole) - marginal + generative * marginal).mean()

    expected = numeric_gradient(objective, randomise(rbm))
    found = one_step_gradient(
        rbm, {"x": ROWS[:, :4], "y": ROWS[:, 4]}, method="exact", predict="y", generative=generative
    )
    assert_close(found, expected, 1e-6)


@pytest.mark.parametrize("method", ["pcd", "cd"])
def test_chains_keep_their_inputs(backend, method):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (600, 12))
    data = {"x": x, "v": x ^ (rng.random(x.shape) < 0.1)}
    conditional = model("input x: binary[12]; visible v: binary[12]; hidden h: binary[9]; couple x -- v; couple v -- h")
    conditional.fit(data, method=method, steps=2, epochs=80, lr=0.3)
    assert conditional.log_likelihood(data).value == pytest.approx(
        12 * (0.1 * math.log(0.1) + 0.9 * math.log(0.9)), abs=0.35
    )


def test_defaults_reach_the_true_likelihood(backend):
    truth = model(RBM)
    p = randomise(truth, 1.0, seed=4)
    rows = V[np.random.default_rng(0).choice(32, 4000, p=np.exp(log_p(V, p)))]
    rbm = model(RBM)
    history = rbm.fit(rows)
    assert np.exp(log_p(V, p)) @ (log_p(V, p) - log_p(V, parameters(rbm))) < 0.02
    assert history[0]["valid"] is not None


def test_a_spin_glass_is_recovered():
    text = "visible s: spin[50] with bias=none; couple s -- s as J"
    glass, learner = model(text + " with init=normal(0.15)"), model(text, seed=1)
    learner.fit(glass.sample(20_000)["s"])
    upper = np.triu_indices(50, 1)
    assert np.corrcoef(array(glass.coupling("J"))[upper], array(learner.coupling("J"))[upper])[0, 1] > 0.98


def test_gaussian_columns_of_any_scale_and_a_constant_one():
    rng = np.random.default_rng(0)
    scales, side = np.array([1e-3, 1, 1e3, 0]), rng.choice([-1, 1], (2000, 1))
    data = (side + 0.3 * rng.normal(size=(2000, 4))) * scales + [5e-3, -2, 1e5, 7]
    rbm = model("visible v: gaussian[4]; hidden h: binary[4]; couple v -- h")
    rbm.fit(data, epochs=60, method="exact", steps=1)
    drawn = array(rbm.sample(4000)["v"])
    np.testing.assert_allclose(drawn.std(0)[:3], data.std(0)[:3], rtol=0.1)
    assert np.corrcoef(drawn[:, :3].T).min() > 0.85
    np.testing.assert_allclose(drawn[:, 3], 7, atol=0.1)


def test_the_first_fit_starts_at_the_marginals_unless_told_otherwise(tmp_path):
    data = np.array([[1, 0, 1, 1, 0]] * 3 + [[0, 0, 1, 0, 1]])
    fresh, given, edited = model(RBM), model(RBM), model(RBM)
    fresh.save(tmp_path / "model")
    loaded = eq.load(tmp_path / "model")
    given.set_params({"v.bias": np.zeros(5)})
    edited.params["v.bias"].data[0] = 2
    for rbm in (fresh, given, edited, loaded):
        rbm.fit(data, epochs=0)
    np.testing.assert_allclose(array(fresh.params["v.bias"].sigmoid()), (data.sum(0) + 0.5) / 5, rtol=1e-6)
    assert not given.params["v.bias"].any() and not loaded.params["v.bias"].any()
    assert edited.params["v.bias"].tolist() == [2, 0, 0, 0, 0]


def test_every_row_is_used_when_batches_do_not_divide(backend):
    rbm = model("visible v: binary[13]; hidden h: binary[2]; couple v -- h")
    rbm.set_params({"v.bias": np.full(13, -20.0)})
    rbm.fit(np.eye(13), batch_size=10, epochs=1, method="pcd", steps=1)
    assert (rbm.params["v.bias"] > -20).all()


@pytest.mark.parametrize("frozen", ["v_h", "v", "h.bias"])
def test_freezing(backend, frozen):
    rbm = model(RBM)
    before = randomise(rbm)
    rbm.fit(ROWS, epochs=20, freeze=[frozen])
    unchanged = [name for name, value in parameters(rbm).items() if np.array_equal(value, before[name])]
    assert unchanged == [frozen.replace("v", "v.bias") if frozen == "v" else frozen]


def test_a_seed_repeats_and_global_generators_are_left_alone(backend):
    data, ends = clusters(300, units=12, noise=0.2)[0], []
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    for _ in range(2):
        rbm = model("visible v: binary[12]; hidden h: binary[30]; couple v -- h", seed=7)
        rbm.fit(data, epochs=60)
        ends.append((rbm.params["v_h"], rbm.sample(5)["v"]))
    assert ends[0][0].equal(ends[1][0]) and ends[0][1].equal(ends[1][1])
    assert torch.get_rng_state().equal(before[0]) and (np.random.get_state()[1] == before[1]).all()


def test_given_settings_are_not_adapted_and_win_over_the_file():
    rbm = model(RBM + "; train with method=cd, steps=7, lr=0.01")
    history = rbm.fit(np.tile(ROWS, (50, 1)), valid=ROWS, steps=2, epochs=500)
    assert len(history) > 1
    assert {(record["method"], record["steps"], record["lr"]) for record in history} == {("cd", 2, 0.01)}
    assert "train" not in rbm.fit(ROWS, epochs=2)[0]


def test_a_time_budget_ends_the_run(monkeypatch):
    clock = iter(np.arange(0, 1e4, 0.05))
    monkeypatch.setattr(loop.ops, "clock", lambda: float(next(clock)))
    history = model(RBM).fit(ROWS, seconds=3)
    assert 2.7 < history[-1]["seconds"] < 3.2


def test_callbacks_see_each_epoch_and_can_stop():
    seen = []
    model(RBM).fit(
        np.tile(ROWS, (10, 1)),
        epochs=9,
        batch_size=30,
        callbacks=[lambda _, r: seen.append(r["epoch"]) or len(seen) == 4],
    )
    assert seen == [1, 2, 3, 4]


def test_a_diverging_run_rolls_back_and_goes_on():
    rbm, poisoned = model(RBM), []

    def poison(learner, record):
        if record["epoch"] == 600 and not poisoned:
            poisoned.append(learner.params["v_h"].data.fill_(math.nan))

    history = rbm.fit(ROWS, epochs=1200, method="pcd", steps=1, callbacks=[poison])
    assert "rolled back" in history[0]["event"] and history[-1]["lr"] < history[0]["lr"] * 1.01
    assert rbm.log_likelihood(ROWS).value > -3.4


def test_a_given_rate_that_diverges_is_an_error_and_loses_nothing():
    counts = model("visible n: poisson[3]; hidden h: binary[2]; couple n -- h")
    with pytest.raises(eq.TrainingError, match="lower lr"):
        counts.fit(np.arange(30).reshape(10, 3), lr=1e3, optimizer="sgd", epochs=50, method="cd", steps=1)
    assert all(value.isfinite().all() for value in counts.params.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "pdc"}, "did you mean 'pcd'"),
        ({"epochs": 1.5}, "whole number"),
        ({"lr": -1}, "at least 0"),
        ({"seconds": 0}, "above 0"),
        ({"freeze": ["w"]}, "unknown parameter"),
        ({"freeze": ["v", "h", "v_h"]}, "no parameter to learn"),
        ({"predict": "h"}, "unknown visible layer"),
        ({"pretrain": "dbm"}, "stack or tree"),
    ],
)
def test_wrong_settings(options, message):
    with pytest.raises(eq.TrainingError, match=message):
        model(RBM).fit(ROWS, **options)


def test_an_exact_gradient_that_is_out_of_reach_changes_nothing():
    big = model("visible v: binary[50]; hidden h: binary[50]; couple v -- h")
    with pytest.raises(eq.TrainingError, match="2\\^50 states"):
        big.fit(np.ones((4, 50)), method="exact")
    assert not big.params["v.bias"].any()


def test_draws_and_log_z_of_an_rbm(backend):
    rbm = model(RBM)
    p, (v, h) = randomise(rbm), product(V, H)
    probability, log_z = normalised(-log_joint(V, p).ravel())
    drawn = rbm.sample(20_000)
    assert_distribution([drawn["v"], drawn["h"]], [v, h], probability)
    assert rbm.log_partition().value == pytest.approx(log_z, abs=1e-9)
    np.testing.assert_allclose(array(rbm.log_likelihood(ROWS).rows), log_p(ROWS, p), atol=1e-9)


def test_a_slow_divergence_goes_back_further_than_the_last_snapshot(monkeypatch):
    """The run is doomed from update 80 at its first rate, but shows it only from 110."""
    compiled, real, marks = model(RBM), loop.Loop._batches, []
    monkeypatch.setattr(loop, "_SNAPSHOT_EVERY", 8)

    def batches(self, first, count):
        store = self.task.store
        if first >= 80 and not self.at.retreats:
            store["doomed"] = torch.ones(())
        if first >= 110 and "doomed" in store:
            marks.append(first)
            raise InfinitePartitionError("ran away")
        return real(self, first, count)

    monkeypatch.setattr(loop.Loop, "_batches", batches)
    history = compiled.fit(ROWS, method="pcd", steps=1, epochs=200, batch_size=len(ROWS))
    assert len(marks) == 2 and history[-1]["update"] == 200


def test_wide_sparse_bits_get_past_their_slow_start():
    rng = np.random.default_rng(0)
    # Each row has a few of the words of one topic.
    rows = (rng.random((3000, 1000)) < 0.05) & (np.arange(1000) % 10 == rng.integers(10, size=(3000, 1)))
    compiled = model("visible v: binary[1000];hidden h: binary[10];couple v -- h")
    compiled.fit(rows[:2500], batch_size=30, epochs=100)
    # Independent words score -31.5, and the truth -22.2.
    assert float(compiled.log_likelihood(rows[2500:])) > -27
