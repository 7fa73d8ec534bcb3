import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck), max_examples=40
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=1000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("ENERGYQL_DATA", ROOT.parent / "shared" / "data"))

# Workers that each spin up every core only get in each other's way.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


os.environ.setdefault("ENERGYQL_DEVICE", "cpu")


@pytest.fixture(params=["tuned", "torch", *["cuda"] * torch.cuda.is_available()])
def backend(request, monkeypatch):
    monkeypatch.setenv("ENERGYQL_BACKEND", request.param)
    monkeypatch.setenv("ENERGYQL_DEVICE", "cuda" if request.param == "cuda" else "cpu")
    return request.param


@pytest.fixture
def public_data():
    def find(name):
        if not (DATA / name).exists():
            pytest.skip(f"{name} is public data that the repository does not hold; set ENERGYQL_DATA to its folder")
        return DATA / name

    return find


@pytest.fixture
def with_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
