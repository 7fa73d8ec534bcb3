"""Kills, Ctrl-C, full disks, limits, threads, forks and read-only installs."""

import concurrent.futures
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from conftest import ROOT
from helpers import array, clusters, model

import energyql as eq
from energyql import memory
from energyql.cli import commands
from energyql.training import loop, reporting

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these use fork, signals and resource limits")

RBM = "visible v: binary[32];hidden h: binary[16];couple v -- h"
ROWS = clusters(400, units=32, noise=0.1)[0]
JOBS = {
    "deep": (f"{RBM};hidden g: binary[6];couple h -- g", ROWS, {"epochs": 250}),
    "fused": (f"{RBM};couple v -- v", ROWS, {"epochs": 250, "method": "pcd", "steps": 1}),
    "general": (f"{RBM};couple h -- h", ROWS, {"epochs": 250, "method": "pcd", "steps": 1}),
    "directed": (f"{RBM.replace('v -- h', 'h -> v')};hidden g: binary[6];couple h -- g", ROWS, {"epochs": 12}),
    "neural": (
        "visible x: real(0, 1)[40];net f = linear(8) | silu | linear(1);energy f(x)",
        np.random.default_rng(0).beta(2, 5, (200, 40)),
        {"epochs": 25, "steps": 3},
    ),
    "missing": (
        f"{RBM};couple v -- v",
        np.where(np.random.default_rng(0).random(ROWS.shape) < 0.3, np.nan, ROWS),
        {"epochs": 10, "method": "pcd", "steps": 1},
    ),
}


def train(name, path):
    text, data, options = JOBS[name]
    trained = eq.load(path) if os.path.exists(path) else model(text)
    trained._training.only_resume = True
    trained.fit(data, checkpoint=path, **options)
    return trained


@pytest.mark.filterwarnings("ignore:this run has finished")
@pytest.mark.parametrize("name", JOBS)
def test_twenty_kills_leave_the_same_bits(name, tmp_path, monkeypatch, with_threads):
    with_threads(1)
    monkeypatch.setattr(reporting, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 0.002)
    train(name, tmp_path / "warm.safetensors")
    began = time.perf_counter()
    unbroken, path = train(name, tmp_path / "unbroken.safetensors"), tmp_path / "killed.safetensors"
    whole, stages = time.perf_counter() - began, set()
    for delay in np.random.default_rng(0).uniform(0, whole / 10, 20):
        if not (child := os.fork()):
            try:
                train(name, path)
            finally:
                os._exit(0)
        time.sleep(0.02 + delay)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        stages |= {saved[0]["stage"]} if path.exists() and (saved := eq.load(path)._training.unfinished) else set()
    resumed = train(name, path)
    assert stages and all(torch.equal(value, resumed.params[key]) for key, value in unbroken.params.items())
    assert torch.equal(unbroken._random.get_state(), resumed._random.get_state())
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("name", ["deep", "directed"])
def test_ctrl_c_in_any_stage_saves_a_whole_state(name, tmp_path, monkeypatch):
    unbroken, advance, seen = train(name, tmp_path / "unbroken.safetensors"), loop.Loop._batches, set()

    def interrupt(self, first, count):
        if (stage := frozenset(self.task.params)) not in seen and first:
            seen.add(stage)
            signal.raise_signal(signal.SIGINT)
        return advance(self, first, count)

    monkeypatch.setattr(loop.Loop, "_batches", interrupt)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            train(name, tmp_path / "stopped.safetensors")
    resumed = train(name, tmp_path / "stopped.safetensors")
    assert all(torch.equal(value, resumed.params[key]) for key, value in unbroken.params.items())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_command_line_exits_on_ctrl_c_and_says_how_to_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(loop.Loop, "_record", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    result = CliRunner().invoke(
        commands, ["train", "digits", "--data", "sklearn:digits", "--out", str(tmp_path / "m.st")]
    )
    assert result.exit_code == 130 and "--resume" in result.stderr and eq.load(tmp_path / "m.st")._training.unfinished


def test_other_data_of_the_same_size_starts_a_new_run(tmp_path):
    def stop(*_):
        raise KeyboardInterrupt

    trained = model(RBM)
    with pytest.raises(KeyboardInterrupt):
        trained.fit(ROWS, epochs=9, callbacks=[stop])
    epochs = []
    trained.fit(1 - ROWS, epochs=9, callbacks=[lambda _, record: epochs.append(record["epoch"])])
    assert epochs[0] == 1


def run(code, folder, **variables):
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def test_a_full_disk_is_reported_before_training_and_harms_nothing(tmp_path):
    import resource

    trained, path = model(RBM), tmp_path / "m.safetensors"
    trained.save(path)
    before, params, limits = path.read_bytes(), array(trained.params["v_h"]), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        for attempt in (lambda: trained.fit(ROWS, checkpoint=path), lambda: trained.save(path)):
            with pytest.raises(eq.CheckpointError, match="cannot write"):
                attempt()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    assert np.array_equal(params, array(trained.params["v_h"]))
    with pytest.raises(eq.CheckpointError, match="Is a directory"):
        trained.fit(ROWS, checkpoint=tmp_path)


def test_a_run_that_fails_leaves_the_previous_checkpoint(tmp_path):
    model(RBM, seed=5).save(path := tmp_path / "m.safetensors")
    before = path.read_bytes()
    with pytest.raises(ZeroDivisionError):
        model(RBM).fit(ROWS, checkpoint=path, callbacks=[lambda *_: 1 / 0])
    assert path.read_bytes() == before


LIMITS = """
import resource, time, numpy as np, scipy.sparse, energyql as eq
from energyql.language import limits

small = eq.compile_string("visible v: binary[20000]\\nhidden h: binary[2]\\ncouple v -- h")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, -1))
V = "visible v: binary[4]\\n"
texts = [
    "#" * (limits.SOURCE_CHARACTERS + 1),
    V * 6000,
    V + "energy " + "(" * 100000 + "v" + ")" * 100000,
    V + "energy " + "-" * 400000 + "v",
    V + "energy sum(v" + " + v" * 200000 + ")",
    V + "const c = 9^9^9^9",
    "const a0 = [1, 1, 1, 1, 1, 1, 1, 1]\\n" + "".join(f"const a{n + 1} = concat({', '.join([f'a{n}'] * 8)})\\n" for n in range(40)),
    "const a = [" + "1, " * 2000 + "]\\n" + "".join(f"const b{n} = a * a[:, None]\\n" for n in range(300)),
    "visible v: binary[1000000, 1000000]",
    "visible v: binary[40000]\\nhidden h: binary[40000]\\ncouple v -- h",
    "visible v: binary[1000000000]",
    "visible s: spin[20000, 20000]\\ncouple s -- s: grid",
    V + "net f = linear(40000) | linear(40000) | silu | linear(1)\\nenergy f(v)",
    V + "net f = linear(4)" + " | silu | linear(4)" * 3000 + "\\nenergy sum(f(v))",
]
calls = [lambda text=text: eq.compile_string(text) for text in texts]
calls += [
    lambda: small.sample(10**9),
    lambda: small.mcmc(draws=10**9),
    lambda: small.fit(np.eye(2, 20000), chains=10**8),
    lambda: small.infer(scipy.sparse.eye_array(10**6, 20000), layers="v"),
]
for number, call in enumerate(calls):
    began = time.process_time()
    try:
        call()
    except eq.EnergyQLError as error:
        print(number, round(time.process_time() - began, 2), "limit" in str(error) or "not finite" in str(error))
    else:
        print(number, "accepted")
"""


def test_what_is_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    lines = [line.split() for line in run(LIMITS, tmp_path).splitlines()]
    assert len(lines) == 18 and all(line[-1] == "True" for line in lines), lines


def job(seed):
    trained = model(RBM, seed)
    trained.fit(np.tile(ROWS, (5, 1)), method="pcd", steps=2, epochs=3, batch_size=500)
    banana = model("visible x: real[2];energy x[0]^2 + (x[1] - x[0]^2)^2", seed)
    return torch.cat([trained.sample(300, steps=30)["v"].flatten(), banana.sample(300, steps=20)["x"].flatten()])


def test_threads_get_the_answers_that_they_would_alone(with_threads):
    with_threads(2)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(job, range(4)), [job(seed) for seed in range(4)]))


def test_one_model_serves_several_threads():
    shared = model(f"{RBM};energy sum(v * roll(v, 1)) / 2")
    expected = shared.infer(ROWS)["h"]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: (shared.sample(50, steps=20), shared.infer(ROWS)["h"])[1], range(12)))
    assert all(torch.equal(expected, each) for each in found)


FORK = """
import multiprocessing, numpy as np, torch, energyql as eq
torch.set_num_threads(2)
model, rows = eq.compile("rbm", seed=0), np.eye(784)

def work(_):
    model.fit(rows, method="pcd", steps=1, epochs=1)
    return float(model.infer(model.sample(200, steps=20)["v"])["h"].mean())

work(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(work, range(2)).get(60))
"""


def test_it_works_after_a_fork(tmp_path):
    assert all(0 < mean < 1 for mean in map(float, run(FORK, tmp_path, OMP_NUM_THREADS="2").strip("[]\n").split(",")))


KILLED_WHILE_DRAWING = """
import faulthandler, io, os, signal, sys, numpy as np, tqdm, energyql as eq

class Fatal(io.StringIO):
    def write(self, _):
        os.kill(os.getpid(), signal.SIGKILL)

model = eq.compile_string("visible v: binary[4]")
tqdm.tqdm(disable=True)
model.fit(np.eye(4), epochs=1, progress=True)
if not (child := os.fork()):
    sys.stderr = Fatal()
    model.fit(np.eye(4), epochs=1, progress=True)
assert os.waitpid(child, 0)[1] == signal.SIGKILL
faulthandler.dump_traceback_later(30, exit=True)
model.fit(np.eye(4), epochs=1, progress=True)
"""


def test_a_child_killed_while_it_draws_its_bar_does_not_hang_the_parent(tmp_path):
    run(KILLED_WHILE_DRAWING, tmp_path, ENERGYQL_BACKEND="torch")


USE = """
import numpy as np, energyql as eq
model = eq.compile("digits", consts={"features": 40}, seed=0)
assert model.sample(100, steps=3)["v"].shape == (100, 8, 8)
"""


def test_it_works_without_numba(tmp_path):
    more = "model.fit(np.eye(64), epochs=2); eq.compile('density').sample(5, steps=5); eq.bio.weights(np.eye(3, dtype=int))"
    run(f"import sys; sys.modules['numba'] = sys.modules['llvmlite'] = None\n{USE}{more}", tmp_path)


def test_it_works_where_nothing_can_be_written(tmp_path):
    for folder in ("energyql", "grammar", "models"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in a folder's place stops even root.
    for blocked in (tmp_path / "energyql" / "ops" / "__pycache__", tmp_path / "home"):
        blocked.touch()
    code = f"{USE}assert {str(tmp_path)!r} in eq.__file__"
    run(code, tmp_path, HOME=str(tmp_path / "home"), XDG_CACHE_HOME=str(tmp_path / "home"), NUMBA_CACHE_DIR="")
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.parametrize(
    "text",
    [
        "visible x: real;energy sqrt(-1 - x^2)",
        "visible x: binary[3];energy sum(log(x - 2))",
        "visible x: spin[30];energy log(sum(x) - 99)",
    ],
)
def test_no_nan_leaves_in_silence(text):
    compiled = model(text)
    rows = np.ones((2, *compiled.spec.layers["x"].shape))
    calls = [
        lambda: compiled.sample(4, steps=3),
        lambda: compiled.mcmc(draws=2, warmup=2),
        lambda: compiled.energy(rows),
    ]
    for call in [*calls, lambda: compiled.free_energy(rows), lambda: compiled.log_likelihood(rows, effort=0.05)]:
        with pytest.raises(eq.EnergyQLError, match="NaN|undefined"):
            call()


DRAW = """
import torch
from energyql.ops import draws
print(draws.uniform(torch.Size([4]), 7).tolist(), sum(draws._draw.stats.cache_hits.values()))
"""


def test_an_upgrade_does_not_run_the_old_kernels(tmp_path):
    """pip leaves Numba's cache behind, and an upgrade may change only a helper in another file."""
    shutil.copytree(ROOT / "energyql", tmp_path / "energyql", ignore=shutil.ignore_patterns("__pycache__"))
    helper = tmp_path / "energyql" / "ops" / "philox.py"

    def draw():
        numbers, _, hits = run(DRAW, tmp_path, NUMBA_CACHE_DIR="").strip().rpartition(" ")
        return numbers, int(hits)

    old, _ = draw()
    assert draw() == (old, 1)
    helper.write_text(helper.read_text().replace("0xD2511F53", "0xD2511F55"))
    new, hits = draw()
    assert new != old and not hits and len(list(tmp_path.rglob("*.nbi"))) == 1


def test_kernels_take_nothing_from_outside_the_folder_that_keys_their_cache():
    for path in (ROOT / "energyql" / "ops").glob("*.py"):
        source = path.read_text(encoding="utf-8")
        if re.search(r"@(entry|kernel|intrinsic)", source):
            assert not re.search(r"(from|import) energyql(?!\.ops)", source), path


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/", {"memory.max": "300"}, 300),
        ("0::/jobs/7/step", {"jobs/memory.max": "200", "jobs/7/step/memory.max": "max", "other/memory.max": "1"}, 200),
        ("5:cpu:/a\n4:memory:/slurm/job", {"memory/slurm/job/memory.limit_in_bytes": "100", "memory/memory.limit_in_bytes": "900"}, 100),
        ("4:memory:/docker/unseen\n0::/", {"memory/memory.limit_in_bytes": "400"}, 400),
        ("0::/free", {"free/memory.max": "max"}, float("inf")),
    ],
)  # fmt: skip
def test_the_memory_limit_of_a_control_group(membership, limits, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()} | {"proc/self/cgroup": membership}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.cgroup_limit(tmp_path) == expected
