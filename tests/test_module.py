"""The conventions of torch, Pyro and scikit-learn."""

import concurrent.futures
import copy
import io
import multiprocessing
import pickle

import numpy as np
import pyro
import pytest
import safetensors.torch
import torch
from helpers import array, clusters, model, randomise
from torch import nn

import energyql as eq

RBM = "visible v: binary[8];hidden h: binary[4];couple v -- h"
DBM = f"{RBM};hidden g: binary[3];couple h -- g"
DBN = DBM.replace("v -- h", "h -> v")
NET = "visible x: real[2];net f = linear(4) | silu | linear(1);energy f(x) + sum(x^2) / 1e6"
ROWS = clusters(200, (0.5, 0.5), units=8, noise=0.1)[0]
POINTS = np.random.default_rng(0).normal(1000, 50, (200, 2))
QUICK = {"method": "pcd", "steps": 1, "epochs": 2}


def same(first, second):
    assert first.keys() == second.keys()
    assert all(torch.equal(first[name], second[name]) for name in first)


def everything(text, rows):
    """What each call gives, on a model that is made in the present mode, as is its data."""
    compiled, data = model(text), torch.tensor(rows)
    compiled.fit(data, **QUICK)
    found = dict(compiled.params) | compiled.infer(data[:3]) | {"free": compiled.free_energy(data[:3])}
    found |= {f"drawn {name}": value for name, value in compiled.sample(3, steps=3).items()}
    return found | {"z": compiled.log_partition(effort=0.01).rows, "p": compiled.log_likelihood(data, effort=0.01).rows}


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)])
@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("visible x: gaussian[2];param M[2, 2] with init=0.2;energy -x.z @ M @ x.z", POINTS),
        (f"{RBM};energy sum(h) * sum(v * roll(v, 1)) / 9", ROWS),
        ("visible x: rectified[2];hidden h: drelu;couple x -- h", POINTS),
    ],
)
def test_the_callers_mode_changes_no_answer(mode, text, rows):
    expected = everything(text, rows)
    with mode():
        found = everything(text, rows)
        assert found["free"].requires_grad == torch.is_grad_enabled()
    same(found, expected)


def test_a_plugin_that_was_made_in_inference_mode_keeps_its_term():
    with torch.inference_mode():
        net = nn.Linear(1, 1, bias=False)
        net.weight.fill_(-2)
        drawn = model("visible x: gaussian;net f;energy f(x)", plugins={"f": net}).sample(500, steps=100)
    assert drawn["x"].mean().item() == pytest.approx(2, abs=0.25)


def test_a_model_that_was_moved_or_copied_in_inference_mode_still_trains():
    compiled = model(RBM)
    with torch.inference_mode():
        twin = copy.deepcopy(compiled.double())
    for each in (compiled, twin):
        each.fit(ROWS, **QUICK)
    same(compiled.params, twin.params)


@pytest.mark.parametrize("text", [RBM, DBN, "visible v: spin[8] with range=[0, 1];couple v -- v: grid"])
def test_the_default_dtype_changes_no_answer(text):
    expected = everything(text, ROWS)
    torch.set_default_dtype(torch.float64)
    try:
        found = everything(text, ROWS)
    finally:
        torch.set_default_dtype(torch.float32)
    same(found, expected)


@pytest.mark.parametrize("text", [DBM, DBN])
def test_changing_dtype_before_and_after_a_fit(text):
    compiled = model(text).double()
    assert len({record["stage"] for record in compiled.fit(ROWS, **QUICK)}) == 3
    for dtype in (torch.float32, torch.float64):
        assert len(nn.Sequential(compiled).to(dtype)[0].fit(ROWS, **QUICK)) == 1
        assert compiled.sample(2, steps=1)["v"].dtype == compiled.infer(ROWS[:2])["g"].dtype == dtype


def test_a_new_model_in_another_dtype_starts_at_the_marginals():
    compiled = model(RBM).double().float().to(torch.float64)
    compiled.fit(ROWS, epochs=0)
    np.testing.assert_allclose(array(compiled.params["v.bias"].sigmoid()), (ROWS.sum(0) + 0.5) / 201)


def test_half_precision_and_mps_are_refused_and_change_nothing():
    compiled = model(RBM)
    for move in (compiled.half, compiled.bfloat16, lambda: compiled.to("mps"), lambda: model(RBM, device="mps")):
        with pytest.raises(eq.EnergyQLError, match="float64"):
            move()
    assert {value.dtype for value in compiled.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("text", "name"),
    [(RBM, "v_h"), (RBM, "v.bias"), (DBM, "h.bias"), (DBN, "h_g"), (RBM.replace("binary[4]", "categorical(2)"), "v_h")],
)
def test_requires_grad_freezes_and_thaws(text, name, backend):
    compiled = model(text)
    before = compiled.params[name].requires_grad_(False).clone()
    compiled.fit(ROWS, epochs=2)
    assert torch.equal(compiled.params[name], before)
    compiled.requires_grad_(True).fit(ROWS, **QUICK)
    assert not torch.equal(compiled.params[name], before)
    with pytest.raises(eq.TrainingError, match="no parameter to learn"):
        compiled.requires_grad_(False).fit(ROWS)


@pytest.mark.parametrize(("text", "rows"), [(NET, POINTS), (DBN, ROWS), (RBM, ROWS)])
def test_a_state_dict_is_the_whole_model(text, rows):
    trained = model(text)
    trained.fit(rows, **QUICK)
    stream = io.BytesIO()
    torch.save(nn.Sequential(trained).state_dict(), stream)
    stream.seek(0)
    fresh = model(text, seed=1)
    state = torch.load(stream, weights_only=True)
    nn.Sequential(fresh).load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
    assert fresh.history == trained.history
    results = []
    for each in (trained, fresh):
        each.seed(0)
        results.append({**each.sample(5, steps=1), **{f"mean {k}": v for k, v in each(rows[:3]).items()}})
        each.fit(rows, **QUICK)
    same(*results)
    same(trained.params, fresh.params)
    fresh.load_state_dict(dict(trained.named_parameters()))


@pytest.mark.parametrize("normed", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_spectral_norm_holds_through_training(normed):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(2, 12), nn.SiLU(), normed(nn.Linear(12, 12)), nn.SiLU(), nn.Linear(12, 1))
        net(torch.zeros(1, 2))
        rows = 0.3 * torch.randn(2000, 2) + 2 * torch.randint(2, (2000, 1)) - 1
    compiled = model("visible x: real[2];net f;energy f(x) + sum(x^2) / 8", plugins={"f": net}).double()
    compiled.fit(rows, method="pcd", steps=2, epochs=6, lr=0.02)
    points = rows[:5].to(compiled.device, torch.float64)
    assert torch.allclose(compiled.energy(points), net.eval()(points)[:, 0] + points.square().sum(1) / 8)
    assert torch.linalg.matrix_norm(net[2].weight, 2).item() == pytest.approx(1, abs=0.05)


def test_a_plugins_parameter_learns_once_it_is_thawed():
    net = nn.Linear(8, 1, bias=False).requires_grad_(False)
    compiled = model("visible v: binary[8];net f;energy f(v)", plugins={"f": net})
    before = net.weight.clone()
    compiled.fit(ROWS, **QUICK)
    assert torch.equal(net.weight, before)
    net.requires_grad_(True)
    compiled.fit(ROWS, **QUICK)
    assert not torch.equal(net.weight, before)


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda compiled: pickle.loads(pickle.dumps(compiled))])
@pytest.mark.parametrize(("text", "rows"), [(NET, POINTS), (DBN, ROWS)])
def test_a_copy_goes_on_as_the_model_does(twin, text, rows):
    compiled, halfway = model(text), []
    compiled.fit(rows, callbacks=[lambda learner, _: halfway.append(twin(learner))], **QUICK)
    halfway[0].fit(rows, **QUICK)
    same(halfway[0].params, compiled.params)
    compiled.sample(4, steps=2)
    other = twin(compiled)
    same(other.sample(4, steps=2), compiled.sample(4, steps=2))


def draw_in_a_child(compiled):
    return array(compiled.sample(4)["v"])


def test_a_model_reaches_a_spawned_process():
    randomise(compiled := model(RBM))
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert np.array_equal(pool.submit(draw_in_a_child, compiled).result(), draw_in_a_child(compiled))


def test_mcmc_neither_draws_from_nor_seeds_a_global_generator():
    """Putting the state back afterwards would still rewind another thread, so it must not move meanwhile."""
    states = []

    class Spy(nn.Module):
        def forward(self, x):
            states.append(torch.get_rng_state())
            return x.pow(4).sum(1)

    compiled = model("visible x: real[2];net f;energy f(x)", plugins={"f": Spy()})
    before = torch.get_rng_state()
    with pyro.poutine.trace() as outer:
        compiled.mcmc(chains=2, draws=3, warmup=3, given=[[0.5, np.nan]])
    assert all(torch.equal(state, before) for state in states) and not outer.trace.nodes


def test_pyro_sees_spins_as_discrete():
    compiled = model("visible s: spin[2];couple s -- s with init=0.7")
    program = pickle.loads(pickle.dumps(compiled.to_pyro()))
    site = pyro.poutine.trace(program).get_trace().nodes["s"]
    support = site["fn"].support
    assert support.is_discrete and set(site["value"].tolist()) <= {-1, 1}
    assert support.check(torch.tensor([[1.0, -1], [0, 1]])).tolist() == [True, False]
    assert site["fn"].base_dist.base_dist.enumerate_support(False).flatten().tolist() == [-1, 1]
    aligned = pyro.poutine.trace(program).get_trace(s=[1, 1]).log_prob_sum()
    assert aligned.item() == pytest.approx(0.7)


@pytest.mark.parametrize(
    ("unit", "classes", "state"),
    [
        ('categorical("low", "high")', ["low", "high"], 1),
        ('categorical("c", "b", "a")', ["A", "c"], 0),
        ('categorical("10", "9")', [10, 9], 1),
        ("categorical(8)", [3, 7], 7),
        ("binary with range=[1, 2]", ["no", "yes"], 1),
    ],
)
def test_an_estimator_keeps_the_declared_labels(unit, classes, state):
    kind = np.arange(200) % 2
    x = np.random.default_rng(0).random((200, 8)) < 0.1 + 0.8 * kind[:, None]
    y = np.array(classes)[kind]
    options = {"predict": None, "method": "exact", "steps": 1, "epochs": 40}
    text = f"visible v: binary[8]\nvisible y: {unit}\ncouple v -- y"
    fitted = eq.Estimator(text, target="y", fit_args=options, random_state=0).fit(x, y)
    assert fitted.model_.infer({"y": eq.as_states([state])})["v"].mean() > 0.7
    assert fitted.score(x, y) > 0.95 and fitted.classes_.tolist() == sorted(classes)


def test_a_class_that_is_no_declared_label_is_refused():
    estimator = eq.Estimator('visible v: binary[8]\nvisible y: categorical("low", "high")\ncouple v -- y', target="y")
    with pytest.raises(eq.DataError, match="'hihg' is no label of 'y'; did you mean 'high'"):
        estimator.fit(ROWS, ["low", "hihg"] * 100)


@pytest.mark.parametrize("lower", ["binary[24]", "categorical(3)[16]"])
def test_a_belief_network_classifies(lower):
    kind = np.arange(200) % 2
    x = np.random.default_rng(0).random((200, 8)) < 0.1 + 0.8 * kind[:, None]
    layers = f"visible x: binary[8]\nvisible y: categorical(2)\nhidden a: {lower}\nhidden b: binary[24]\n"
    options = {"predict": None, "method": "pcd", "steps": 1, "epochs": 150}
    estimator = eq.Estimator(layers + "couple a -> x\ncouple a, y -- b", target="y", fit_args=options, random_state=0)
    assert estimator.fit(x, kind).score(x, kind) > 0.9 and estimator.transform(x).shape == (200, 24)


def test_a_belief_networks_label_is_summed_exactly_given_the_upward_means():
    layers = "visible x: binary[3];visible y: categorical(3);hidden a: binary[30];hidden b: binary[30];"
    p = randomise(compiled := model(layers + "couple a -> x;couple a, y -- b"), 0.3)
    found = compiled({"x": [[1, 0, 1]]})
    fields = p["b.bias"] + array(found["a"]) @ p["a_b"] + p["y_b"]
    weights = np.exp(p["y.bias"][0] + np.logaddexp(0, fields).sum(1))
    np.testing.assert_allclose(array(found["y"])[0, 0], weights / weights.sum(), atol=1e-5)
    assert found["y"].requires_grad
