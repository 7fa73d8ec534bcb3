"""What a GPU needs, as far as a CPU can show it: no waiting for the device, and steps that a graph can repeat."""

import contextlib
import types

import numpy as np
import pytest
import torch
from helpers import model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import energyql as eq
from energyql.energy.target import conditioned
from energyql.language.sources import bundled_models
from energyql.ops import graphs
from energyql.sampling.sweep import Sweep, draw_factorised
from energyql.training.objective import Objective

SMALL = {
    "features": 4,
    "first": 4,
    "second": 3,
    "third": 2,
    "width": 2,
    "filters": 2,
    "top_filters": 2,
    "words": 9,
    "items": 9,
    "side": 10,
}


def small(name, **options):
    text = bundled_models()[name].read_text(encoding="utf-8")
    return eq.compile(
        name,
        consts={key: size for key, size in SMALL.items() if f"const {key} =" in text and "logistic" not in name},
        seed=0,
        **options,
    )


def some_data(compiled, rows=24):
    """Draws of each observed layer's own distribution, in the data's scale."""
    generator, spec, values = torch.Generator().manual_seed(0), compiled.spec, {}
    state = compiled._base().with_rows({}, rows)
    for layer in spec.layers.values():
        if layer.role == "input":
            state = state.replace({layer.name: torch.ones(rows, *layer.shape)})
    state = draw_factorised(*conditioned(state, {}, keep=spec.modelled), generator)
    for name in spec.named("visible", "input"):
        values[name] = state[name].detach() * (255 if spec.layers[name].bounds and spec.layers[name].range else 1)
    return values


@pytest.fixture(autouse=True)
def binomial_on_meta(monkeypatch):
    real = torch.binomial
    monkeypatch.setattr(torch, "binomial", lambda n, p, generator: n * p if n.is_meta else real(n, p, generator))


def on_meta(compiled, values):
    """A device that holds no values: reading one, or mixing its tensors with the host's, is an error there."""
    params = {
        name: value.detach().to("meta").requires_grad_(value.requires_grad) for name, value in compiled.params.items()
    }
    return params, compiled._energy.state(params, torch.empty(0, device="meta")).with_rows(
        {n: v.to("meta") for n, v in values.items()}, 24
    )


@pytest.mark.parametrize("name", bundled_models())
def test_a_sweep_never_waits_for_the_device(name):
    compiled, generator = small(name), torch.Generator()
    inputs = {name: value for name, value in some_data(compiled).items() if name in compiled.spec.named("input")}
    with torch.no_grad():
        target, state = conditioned(on_meta(compiled, inputs)[1], {})
        state = Sweep(target, state, generator).run(target, draw_factorised(target, state, generator), 2)
    assert all(value.is_meta and len(value) == 24 for value in state.values())


# Keeping Z finite reads the weights, and ratings are read from the host's sparse matrix.
@pytest.mark.parametrize("name", sorted(set(bundled_models()) - {"ising", "logistic_regression", "mcrbm", "ratings"}))
def test_an_update_never_waits_for_the_device(name, monkeypatch):
    compiled, tasks, advance = small(name), [], Objective.advance
    monkeypatch.setenv("ENERGYQL_BACKEND", "torch")
    monkeypatch.setattr(Objective, "advance", lambda self, *args: tasks.append((self, args[0])) or advance(self, *args))
    method = compiled.spec.train.get("method", "pcd")
    compiled.fit(some_data(compiled), method=method, steps=2, epochs=3, batch_size=24, pretrain="none")
    objective, knobs = tasks[-1]
    task, (params, base) = objective.task, on_meta(compiled, {})
    columns = {n: type(c)(**vars(c) | {"cells": c.cells.to("meta")}) for n, c in task.data.columns.items()}
    store = {
        key: value if "aux/" in key and not value.dim() and objective.layout.sliding else value.to("meta")
        for key, value in task.store.items()
    }
    task.params, task.like, task.store, task.data, task.sweeps = (
        params,
        base.like,
        store,
        type(task.data)(columns, task.data.index),
        {},
    )
    task.whole = task.data
    task.settled, task.update = {key: store[f"rows/{key}/seen"] for key in task.settled}, 41
    task.smoothing = {name: value.to("meta") for name, value in task.smoothing.items()}
    task.levels = task.levels.to("meta") if torch.is_tensor(task.levels) else task.levels
    objective.optimiser.limits = {n: (side, x.to("meta")) for n, (side, x) in objective.optimiser.limits.items()}
    objective.update(knobs, torch.arange(24, device="meta"), 0.01, 0.01)
    assert all(value.is_meta for key, value in task.store.items() if "aux/" not in key)


class Tape(TorchDispatchMode):
    """Replays operations on the very tensors that it saw, with no Python between them, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            if not func.is_view and "_unsafe_view" not in func.name():
                for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if torch.is_tensor(old) and old is not new:
                        old.data.copy_(new)


@pytest.fixture
def recording(monkeypatch):
    tapes = []

    def record(step, generator):
        with Tape() as tape:
            step()
        tapes.append(tape)
        return tape.replay

    def turn_on():
        monkeypatch.setattr(graphs, "wanted", lambda device: True)
        monkeypatch.setattr(graphs, "record", record)
        return tapes

    monkeypatch.setenv("ENERGYQL_BACKEND", "torch")
    return turn_on


@pytest.mark.parametrize(
    "name", ["rbm", "dbm", "dbn", "gaussian_rbm", "conv_rbm", "classification_rbm", "gated", "protein_rbm"]
)
def test_recorded_updates_and_sweeps_are_the_eager_ones(name, recording):
    def trained():
        compiled = small(name)
        compiled.fit(
            data := some_data(compiled),
            method="pcd",
            steps=2,
            epochs=12,
            batch_size=12,
            pretrain="none",
            callbacks=[lambda *_: None] * (name == "dbm"),
        )
        return compiled.params, compiled.sample(24, given={n: data[n] for n in compiled.spec.named("input")}, steps=40)

    eager, tapes = trained(), recording()
    for ours, theirs in zip(trained(), eager, strict=True):
        assert all(torch.allclose(ours[key], theirs[key], atol=1e-4) for key in theirs)
    assert len(tapes) >= 2 - (name == "gated")


def test_a_step_that_waits_is_not_recorded(recording):
    tapes, compiled = recording(), model("visible v: binary[4];hidden h: binary[2];couple v -- h")
    compiled.fit(np.where(np.eye(4), np.nan, 1), method="pcd", steps=1, epochs=20)
    assert not tapes and compiled.params["v.bias"].isfinite().all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("name", sorted(set(bundled_models()) - {"ising", "logistic_regression"}))
def test_a_checkpoint_moves_between_devices(name, tmp_path):
    data = some_data(small(name))
    compiled = small(name, device="cuda")
    compiled.fit(data, epochs=40, checkpoint=tmp_path / "gpu.safetensors")
    on_cpu = eq.load(tmp_path / "gpu.safetensors", device="cpu")
    assert all(torch.equal(value.cpu(), on_cpu.params[key]) for key, value in compiled.params.items())
    on_cpu.fit(data, epochs=1, checkpoint=tmp_path / "cpu.safetensors")
    given = {key: data[key] for key in compiled.spec.named("input")}
    assert all(
        x.is_cuda
        for x in eq.load(tmp_path / "cpu.safetensors", device="cuda").sample(24, given=given, steps=50).values()
    )


@pytest.mark.parametrize("name", ["gaussian_rbm", "conv_rbm", "gated", "jem", "mcrbm", "ratings", "replicated_softmax"])
def test_a_rows_score_does_not_depend_on_its_batch(name, backend):
    data = some_data(compiled := small(name))
    alone = torch.cat([compiled.free_energy({key: x[row : row + 1] for key, x in data.items()}) for row in range(3)])
    assert torch.allclose(compiled.free_energy(data)[:3], alone, rtol=1e-4, atol=1e-4)


@pytest.fixture
def captures(monkeypatch):
    """CUDA's streams do nothing here, and its capture is a list of the steps that it was asked to hold."""
    asked = []
    stream = types.SimpleNamespace(wait_stream=lambda _: None)
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda _: contextlib.nullcontext())
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda: stream)
    monkeypatch.setenv("ENERGYQL_BACKEND", "torch")
    monkeypatch.setenv("ENERGYQL_DEVICE", "cpu")

    def turn_on(capture):
        monkeypatch.setattr(graphs, "wanted", lambda device: True)
        monkeypatch.setattr(graphs, "_captured", lambda *args: asked.append(args[0]) or capture(*args[:2]))
        return asked

    return turn_on


class FailsAtTheStep(TorchDispatchMode):
    """As in a capture, nothing is written; and it breaks only once the chains have moved on."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "_foreach" in func.name():
            raise RuntimeError("operation not permitted when stream is capturing")
        return args[0] if func._schema.is_mutable else func(*args, **(kwargs or {}))


def trained_rbm(**options):
    compiled = small("digits")
    compiled.fit(some_data(compiled), method="pcd", epochs=8, batch_size=12, **options)
    return compiled.params


def test_a_capture_that_fails_leaves_the_eager_steps(captures):
    def capture(step, generator):
        state = generator.get_state()
        try:
            with FailsAtTheStep():
                step()
        finally:
            generator.set_state(state)

    eager, asked = trained_rbm(steps=2), captures(capture)
    found = trained_rbm(steps=2)
    assert len(asked) == 2 and all(torch.allclose(found[name], eager[name], atol=1e-5) for name in eager)


def test_long_runs_of_sweeps_are_not_captured_inside_an_update(captures):
    def capture(step, generator):
        assert isinstance(getattr(step, "__self__", None), Objective)
        count = len(asked)
        step()
        assert len(asked) == count
        return lambda: None

    asked = captures(capture)
    trained_rbm(steps=40)
    assert len(asked) == 1


def test_a_recorded_update_has_no_leaf_that_a_live_graph_holds(captures, monkeypatch):
    """Such a leaf belongs to the default stream, and would break the capture."""
    captures(lambda step, _: step)
    compiled, leaves, real = small("digits"), [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda y, xs, **options: leaves.extend(xs) or real(y, xs, **options))
    compiled.fit(some_data(compiled), method="exact", steps=1, epochs=4)
    own = [*compiled.params.values()]
    assert leaves and len(set(map(id, leaves + own))) == len(leaves) + len(own)
