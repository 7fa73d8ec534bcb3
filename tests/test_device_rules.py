"""torch's rules on devices, over the zoo, default fits and the docs: on a GPU if there is one, else a pretend one."""

import contextlib
import dataclasses
import runpy
import sys

import numpy as np
import pretend_cuda
import pytest
import test_devices
import torch
from conftest import ROOT
from helpers import clusters, model
from test_devices import small, some_data
from test_docs import PAGES, blocks

import energyql as eq
from energyql.evaluation import posterior
from energyql.language.sources import bundled_models
from energyql.report import report
from energyql.sampling import annealing, draw, equilibrium, modes
from energyql.training import chains, fit, judge, mixtures, monitor, schedule

pytestmark = [
    pytest.mark.filterwarnings("ignore::energyql.MixingWarning"),
    pytest.mark.filterwarnings("ignore:held-out rows do not show"),
]

RBM = "visible v: binary[16];hidden h: binary[6];couple v -- h"
ROWS = clusters(120, units=16)[0]


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    """Every path is taken, but only a few times, as the rules do not depend on how long it runs."""
    real_budget, real_chains, real_evaluator = fit.Run._budget, draw.long_chains, eq.Model._evaluator

    def short_budget(*args):
        budget = real_budget(*args)
        return dataclasses.replace(budget, updates=budget.updates and min(budget.updates, 6))

    def short_chains(target, state, draws, warmup, *rest):
        return real_chains(target, state, min(draws, 8), min(warmup, 8), *rest)

    def quick_evaluator(self, seconds):
        return dataclasses.replace(real_evaluator(self, seconds), microseconds=1e3, exactly=22)

    monkeypatch.setattr(fit.Run, "_budget", short_budget)
    monkeypatch.setattr(draw, "long_chains", short_chains)
    monkeypatch.setattr(eq.Model, "_evaluator", quick_evaluator)
    for module, constants in {
        schedule: {"_FIRST_UPDATES": 4, "_MOST_UPDATES": 24, "_NEURAL_UPDATES": 4},
        equilibrium: {"_PROBING": 1e3, "_ANNEALING": 1e4, "_RUNNING": 1e4, "_FEWEST_SWEEPS": 4, "_FROM_NOISE": 4},
        mixtures: {"_ROUGH_STEPS": 1, "_SIZES": (1, 2)},
        posterior: {"_WORK": 1e3, "_FEWEST_DRAWS": 4},
        annealing: {"_SEGMENTS": 2, "_FIRST_STEPS": 2},
        modes: {"_SNAPSHOTS": 2},
        chains: {"_RESERVOIR": 64},
        judge: {"_MOST_SCORING": 1e3},
    }.items():
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(
        test_devices, "SMALL", test_devices.SMALL | {"units": 6, "spins": 10, "sites": 3, "measurements": 4}
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENERGYQL_DEVICE", "cuda")
    with contextlib.nullcontext() if torch.cuda.is_available() else pretend_cuda.install(monkeypatch)[0]:
        yield


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: torch.arange(3)[x > 0],
        lambda x: x + torch.ones(3),
        lambda x: np.asarray(x),
        lambda x: torch.cat([x, torch.ones(1)]),
        lambda x: torch.rand(3, generator=torch.Generator(), device=x.device),
        lambda x: torch.rand(3, generator=torch.Generator(x.device)),
    ],
)
def test_the_rules_are_enforced(cuda, mistake):
    x = torch.ones(3, device="cuda")
    assert (x[torch.arange(2)] * torch.tensor(2)).is_cuda and x.cpu().numpy().sum() == 3
    with pytest.raises((pretend_cuda.DeviceRuleError, RuntimeError, TypeError)):
        mistake(x)


@pytest.mark.parametrize("name", bundled_models())
def test_a_bundled_model_through_every_call(cuda, name):
    data = some_data(small(name, device="cpu"))
    compiled = small(name)
    given = {key: data[key][:2] for key in compiled.spec.observed if compiled.spec.layers[key].role == "input"}
    if data and any(param.learn for param in compiled.spec.params.values()):
        compiled.fit(data)
    compiled.save("m.safetensors")
    drawn = eq.load("m.safetensors").sample(2, given=given, steps=2)
    assert all(value.is_cuda for value in drawn.values())
    if data:
        few = {key: value[:2] for key, value in data.items()}
        assert all(mean.is_cuda for mean in compiled.infer(few).values())
        with contextlib.suppress(eq.errors.InfinitePartitionError):
            assert compiled.log_likelihood(few).rows.is_cuda


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 32, "epochs": 3},
        {"method": "exact"},
        {"method": "pt", "chains": 8},
        {"method": "ptt", "chains": 8, "steps": 1, "epochs": 3},
        {"method": "pseudolikelihood"},
        {"valid": ROWS},
    ],
    ids=lambda options: str(options.get("method", min(options))),
)
def test_the_settings_of_fit(cuda, options):
    compiled = model(RBM)
    rows = torch.tensor(ROWS, device="cuda")
    assert compiled.fit(rows, weights=torch.linspace(0.1, 1, len(rows), device="cuda"), **options)
    assert compiled.sample(4, method="ptt" if options.get("method") == "ptt" else "pt")["v"].is_cuda


def test_a_default_fit_finds_separated_modes(cuda, monkeypatch):
    answers = []
    real = monitor.has_separated_modes
    monkeypatch.setattr(monitor, "has_separated_modes", lambda *args: answers.append(real(*args)) or answers[-1])
    rows = np.repeat([[0], [1]], [60, 60], 0).repeat(16, 1)
    compiled = model(RBM)
    compiled.set_params({"v_h": np.full((16, 6), 3), "v.bias": np.full(16, -9), "h.bias": np.full(6, -24)})
    compiled.fit(rows, chains=8)
    assert True in answers


def test_a_table_with_gaps_to_its_report(cuda):
    from sklearn.datasets import load_iris

    table = load_iris(as_frame=True).frame.mask(np.random.default_rng(0).random((150, 5)) < 0.1)
    compiled = eq.compile_string(eq.starter_model(table), seed=0)
    compiled.fit(table)
    assert not compiled.infer(table).to_frame().isna().any().any()
    compiled.write_samples("s.csv", compiled.sample(5))
    assert report(compiled, table).count("data:image/png") >= 5


def test_a_model_moves_to_the_device_between_fits(cuda):
    compiled = model(f"{RBM};hidden g: binary[3];couple h -- g", device="cpu")
    assert len({record["stage"] for record in compiled.cuda().fit(ROWS, epochs=1)}) == 3
    compiled.cpu().double().fit(ROWS, epochs=1)
    compiled.cuda().fit(ROWS, epochs=1)
    assert report(compiled, ROWS) and all(value.is_cuda for value in compiled.params.values())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_page_of_the_docs(cuda, page):
    names = {}
    # Without the page's assertions, which runs this short would not meet.
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec", optimize=1), names)
    assert all(value.device.type == "cuda" for value in names.values() if isinstance(value, eq.Model))


@pytest.mark.parametrize("name", ["bayes", "densities", "digits", "images", "ratings", "spike_and_slab"])
def test_an_example(cuda, name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    names = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert {value.device.type for value in names.values() if isinstance(value, eq.Model)} == {"cuda"}
