"""Default training on few rows, counts and emptiness; and runs that must repeat."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import all_states, array, clusters, model, normalised, parameters, randomise
from scipy import sparse, stats

import energyql as eq
from energyql.errors import InfinitePartitionError
from energyql.training import loop, optimiser, pretrain
from energyql.training.objective import Objective

RBM = "visible v: binary[60];hidden h: binary[8];couple v -- h"
FELL_BACK = "not show the trained model to be better than independent marginals"


def independent(train, test):
    chance = (train.sum(0) + 0.5) / (len(train) + 1)
    return (test @ np.log(chance) + (1 - test) @ np.log(1 - chance)).mean()


def noise(rows, seed):
    return (np.random.default_rng(seed).random((rows, 60)) < np.linspace(0.1, 0.6, 60)).astype(float)


@pytest.mark.filterwarnings(f"ignore:.*{FELL_BACK}")
@pytest.mark.parametrize(
    ("text", "rows"), [(RBM, 2), (RBM, 9), (RBM, 40), (RBM, 99), (f"{RBM};hidden g: binary[3];couple h -- g", 30)]
)
def test_a_few_rows_of_noise_are_not_learned_by_heart(text, rows):
    compiled, train, test = model(text), noise(rows, rows), noise(2000, 0)
    compiled.fit(train)
    assert compiled.log_likelihood(test).value > independent(train, test) - 0.1


def test_a_few_rows_of_structure_are_learned():
    rows = clusters(1040, (0.5, 0.5), units=60, noise=0.15)[0].astype(float)
    compiled = model(RBM)
    compiled.fit(rows[:40], method="pcd")
    assert compiled.log_likelihood(rows[40:]).value > independent(rows[:40], rows[40:]) + 5


@pytest.mark.parametrize("options", [{"epochs": 1}, {"epochs": 300}])
def test_a_model_that_held_out_rows_show_to_be_worse_is_not_returned(options):
    compiled, train, test = model(RBM), noise(400, 1), noise(400, 2)
    randomise(compiled, 2.0)
    with pytest.warns(UserWarning, match=FELL_BACK):
        history = compiled.fit(train, valid=test, lr=1e-5, **options)
    assert compiled.log_likelihood(test).value == pytest.approx(independent(train, test), abs=0.01)
    assert "independent marginals" in history[-1]["event"]


def test_a_trained_model_is_not_given_up_for_want_of_evidence():
    rows = clusters(600, (0.5, 0.5), units=60, noise=0.15)[0].astype(float)
    compiled = model(RBM)
    compiled.fit(rows[:300], method="pcd", steps=1, epochs=100)
    compiled.fit(rows[300:304], method="pcd")
    assert compiled.log_likelihood(rows[304:]).value > independent(rows[:300], rows[304:]) + 5


def test_a_mixture_on_more_columns_than_rows_is_no_worse_than_its_marginals():
    train, test = np.split(np.random.default_rng(0).normal(size=(1020, 30)), [20])
    compiled = eq.compile_string(eq.starter_model(train), seed=0)
    compiled.fit(train)
    assert (
        compiled.log_likelihood(test).value > stats.norm(train.mean(0), train.std(0)).logpdf(test).sum(1).mean() - 0.1
    )


@pytest.mark.parametrize(("hidden", "shares"), [("binary[3]", False), ("binary[3]", True), ("categorical(3)", False)])
def test_counts_are_repeated_rows(hidden, shares):
    rows, counts = np.unique(clusters(300, units=6, noise=0.1)[0], axis=0, return_counts=True)
    counts[3] = 0
    weighted, repeated = (model(f"visible v: binary[6];hidden h: {hidden};couple v -- h") for _ in range(2))
    weights = counts / counts.sum() if shares else counts
    assert len(weighted.fit(rows, weights=weights, epochs=300)) == len(repeated.fit(rows.repeat(counts, 0), epochs=300))
    np.testing.assert_equal(parameters(weighted), parameters(repeated))


@pytest.mark.parametrize("weights", [[3e15, 1e15, 1], [0.75, 0.25, 1e-9], [7.5, 2.5, 0]])
def test_huge_counts_and_other_weights_keep_their_shares(weights):
    compiled = model("visible y: categorical(3)")
    compiled.fit([0, 1, 2], weights=weights, epochs=1, batch_size=10**7, method="exact", steps=1)
    chances = array(compiled.params["y.bias"][0].softmax(0))
    assert chances[0] / chances[1] == pytest.approx(3, rel=0.01 if weights[0] > 100 else 0.35)


def test_probabilities_as_weights_are_learned_on_every_row():
    states = all_states([0, 1], 4)
    chances = normalised(-1.5 * (states[:, 0] == states[:, 1]) - 0.3 * states[:, 2] + states[:, 3])[0]
    compiled = model("visible v: binary[4];couple v -- v")
    compiled.fit(states, weights=chances)
    np.testing.assert_allclose(array(compiled.log_likelihood(states).rows.exp()), chances, atol=0.005)


@pytest.mark.parametrize("total", [None, 1])
@pytest.mark.parametrize("sizes", [np.arange(60) % 8 + 1, np.arange(60) % 2 + 1, np.linspace(0.7, 2, 60)])
def test_sequence_and_survey_weights_still_have_rows_held_out(sizes, total):
    weights = 1 / sizes
    compiled = model(RBM)
    with pytest.warns(UserWarning, match=FELL_BACK):
        compiled.fit(noise(60, 0), weights=weights / weights.sum() if total else weights)


@pytest.mark.parametrize("empty", [0.9, 0.99, 0.998])
def test_em_converges_on_a_column_that_is_nearly_empty(empty):
    """With x complete, the maximum likelihood is the regression on the complete rows."""
    rng = np.random.default_rng(1)
    x, gone = rng.normal(size=20_000), rng.random(20_000) < empty
    table = pd.DataFrame({"x": x, "y": np.where(gone, np.nan, 2 * x + 0.5 * rng.normal(size=20_000))})
    compiled = model('visible v: gaussian[2] with columns=["x", "y"];hidden k: categorical(2);couple v -- v, k')
    history = compiled.fit(table)
    slope = np.polyfit(x[gone], compiled.infer(table).to_frame().y[gone], 1)[0]
    assert slope == pytest.approx(np.polyfit(x[~gone], table.y[~gone], 1)[0], abs=0.06) and history[-1]["update"] < 300


def test_more_em_gains_nothing_once_it_has_converged():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1500, 3)) + 1.5 * rng.integers(2, size=(1500, 1))
    rows[rng.random(rows.shape) < 0.4] = np.nan
    compiled = model("visible v: gaussian[3];hidden k: categorical(2);couple v -- v, k")
    compiled.fit(rows)
    before = compiled.log_likelihood(rows).value
    for _ in range(5):
        compiled.fit(rows)
    assert compiled.log_likelihood(rows).value == pytest.approx(before, abs=1e-3)


def stop(*_):
    raise KeyboardInterrupt


def changed(rows):
    rows = rows.copy()
    rows[1, 5] = 1 - rows[1, 5]
    return rows


ROWS = noise(200, 0)


@pytest.mark.parametrize(
    ("first", "second", "resumes"),
    [
        ({"data": ROWS}, {"data": ROWS.astype(np.uint8)}, True),
        ({"data": ROWS}, {"data": changed(ROWS)}, False),
        ({"data": ROWS / 2}, {"data": ROWS / 2 + 1e-12 * np.eye(200, 60)}, False),
        ({"data": sparse.csr_array(ROWS)}, {"data": sparse.csr_array(changed(ROWS))}, False),
        ({"data": ROWS, "valid": ROWS}, {"data": ROWS, "valid": changed(ROWS)}, False),
        ({"data": ROWS, "weights": 0.5 + ROWS[:, 5]}, {"data": ROWS, "weights": 0.5 + changed(ROWS)[:, 5]}, False),
    ],
)
@pytest.mark.filterwarnings(f"ignore:.*{FELL_BACK}")
def test_a_run_resumes_only_on_the_very_same_data(first, second, resumes):
    compiled, epochs = model(RBM), []
    with pytest.raises(KeyboardInterrupt):
        compiled.fit(**first, epochs=3, callbacks=[stop])
    compiled.fit(**second, epochs=3, callbacks=[lambda _, record: epochs.append(record["epoch"])])
    assert epochs[0] == (2 if resumes else 1)


@pytest.mark.parametrize("trouble", ["nan", "error"])
def test_a_rollback_does_not_depend_on_the_clock(trouble, backend, monkeypatch):
    real, ends = loop.Loop.stepper.fget, []

    class Diverging:
        def __init__(self, owner):
            self.owner, self.cost = owner, real(owner).cost

        def advance(self, knobs, batches, rates, first):
            real(self.owner).advance(knobs, batches, rates, first)
            if not self.owner.at.retreats and first + len(rates) > 20:
                if trouble == "error":
                    raise InfinitePartitionError("ran away")
                self.owner.task.params["v_h"].data.fill_(math.nan)

    monkeypatch.setattr(loop.Loop, "stepper", property(Diverging))
    for seconds in (0, 100):
        monkeypatch.setattr(loop, "_CHUNK_SECONDS", seconds)
        compiled = model(RBM)
        history = compiled.fit(ROWS, method="pcd", steps=1, epochs=30)
        ends.append((parameters(compiled), [(record["update"], record["lr"]) for record in history]))
    assert "rolled back" in history[0]["event"]
    np.testing.assert_equal(*ends)


@pytest.mark.filterwarnings(f"ignore:.*{FELL_BACK}")
def test_a_resumed_run_has_the_floors_of_a_fresh_one(monkeypatch):
    floors, real = [], Objective.__init__

    def note(self, task):
        real(self, task)
        floors.append(optimiser.Optimiser(task).limits["v.log_scale"][1])

    monkeypatch.setattr(Objective, "__init__", note)
    rows = np.random.default_rng(0).normal(size=(200, 3)) ** 3
    compiled = model("visible v: gaussian[3];hidden h: binary[2];couple v -- h")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            compiled.fit(rows, callbacks=[stop])
    assert len(floors) == 2 and torch.equal(*floors)


def test_a_frozen_bias_holds_in_every_replica_of_its_layer(monkeypatch):
    stages, real = [], pretrain.assembled
    monkeypatch.setattr(pretrain, "assembled", lambda trained, *rest: stages.extend(trained) or real(trained, *rest))
    compiled = model(f"{RBM};hidden g: binary[3];couple h -- g")
    compiled.set_params({"v.bias": np.linspace(-1, 1, 60), "g.bias": [1, 2, 3]})
    compiled.fit(ROWS, freeze=["v", "g"], pretrain="dbm", method="pcd", steps=1, epochs=2)
    replicas = {
        name: value for _, params in stages for name, value in params.items() if name[0] in "vg" and "." in name
    }
    assert replicas.keys() == {"v.bias", "v'.bias", "g.bias", "g'.bias"}
    assert all(torch.equal(value, compiled.params[name.replace("'", "")]) for name, value in replicas.items())
