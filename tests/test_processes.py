"""Two processes under torchrun, on this machine."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import clusters

import energyql as eq

JOB = """
import json, os, sys, numpy as np, energyql as eq
from energyql.training import reporting

rank, data = int(os.environ.get("RANK", 0)), np.load("rows.npy")
RBM = "visible v: binary[12]\\nhidden h: binary[5]\\ncouple v -- h\\n"
found = {}
for name, text, options in [
    ("exact", RBM, dict(method="exact", steps=1, epochs=2, batch_size=37, lr=0.1)),
    ("weighted", RBM, dict(method="exact", steps=1, epochs=3, batch_size=10**6, lr=0.1, weights=np.arange(len(data)))),
    ("default", RBM, dict(epochs=60)),
    ("deep", RBM.replace("v -- h", "h -> v") + "hidden g: binary[3]\\ncouple h -- g", dict(epochs=100)),
    ("timed", RBM, dict(seconds=0.3)),
    ("mixture", "visible v: binary[12]\\nhidden k: categorical(4)\\ncouple v -- k", {}),
]:
    model = eq.compile_string(text, seed=0 if name in ("exact", "weighted") else None)
    model.fit(data, **options)
    found[name] = [float(model.log_likelihood(data)), [x for p in model.params.values() for x in p.flatten().tolist()]]
json.dump(found, open(f"{sys.argv[1]}{rank}.json", "w"))

if sys.argv[1] == "rank":
    reporting._CHECKPOINT_SECONDS = 0
    again = os.path.exists("job.safetensors")
    model = eq.load("job.safetensors") if again else eq.compile_string(RBM)
    epochs = []

    def watch(model, record):
        epochs.append(record["epoch"])
        if rank == 1 and record["epoch"] == 5 and not again:
            os._exit(9)

    model.fit(data, method="pcd", steps=1, epochs=10, checkpoint="job.safetensors", callbacks=[watch])
    json.dump(epochs, open(f"epochs{rank}.json", "w"))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    np.save(folder / "rows.npy", clusters(600, units=12, noise=0.15)[0])
    (folder / "job.py").write_text(JOB)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "--rdzv-backend=c10d"]
    for command in (
        ["job.py", "alone"],
        [*launcher, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "job.py", "rank"],
    ):
        result = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr[-3000:]
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")} | {"folder": folder}


def test_two_processes_train_as_one_and_resume_when_one_dies(job):
    for name, (likelihood, params) in job["alone0"].items():
        assert job["rank0"][name][1] == job["rank1"][name][1]
        assert name == "timed" or job["rank0"][name][0] == pytest.approx(
            likelihood, abs=0.6 if name == "deep" else 0.15
        )
        if name in ("exact", "weighted"):
            assert np.allclose(job["rank0"][name][1], params, atol=1e-5)
    assert job["epochs0"] == job["epochs1"] and job["epochs0"][0] in (4, 5, 6) and job["epochs0"][-1] == 10
    assert torch.isfinite(eq.load(job["folder"] / "job.safetensors").params["v_h"]).all()
