"""How time and memory grow, how soon the commands answer, and what sharing the machine or the job costs.

python benchmarks/scaling.py [growth] [start] [busy] [processes]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import DATA, best_times, run_chosen

import energyql as eq

# Each job runs in a process of its own, for its peak memory as Linux reports it. It runs first at a tiny size, to load
# its kernels.
_MEASURED = """
import time, numpy as np, torch, energyql as eq
status = lambda key: int(open("/proc/self/status").read().split(key)[1].split()[0]) / 1024
for n in (300, {size}):
    {prepare}
    open("/proc/self/clear_refs", "w").write("5")
    before, began = status("VmRSS:"), time.perf_counter()
    {job}
print(time.perf_counter() - began, status("VmHWM:") - before)
"""
_ROWS = "data, model = np.random.default_rng(0).integers(2, size=(n, 784), dtype=np.uint8), eq.compile('rbm')"
_GRAPH = "edges = (np.arange(n)[:, None] + [0, 1] * np.random.default_rng(0).integers(1, n // 3, (n, 1))) % (n // 3)"
GROWTH = {
    "fit, rows": (20_000, _ROWS, "model.fit(data, method='pcd', steps=1, epochs=1)"),
    "infer, rows": (20_000, _ROWS, "model.infer(data)"),
    "sample, chains": (2000, "model = eq.compile('rbm')", "model.sample(n, steps=20)"),
    "compile and sample, spins of a lattice": (
        100_000,
        "",
        "eq.compile('ising', consts={'side': int(n**0.5)}).sample(16, steps=100)",
    ),
    "compile and sample, edges of a graph": (
        100_000,
        _GRAPH,
        "eq.compile('spin_glass', consts={'spins': n // 3, 'graph': edges}).sample(16, steps=100)",
    ),
}


def python(*words):
    return subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def growth():
    """The best of three runs."""

    def measured(**parts):
        return np.min([np.array(python("-c", _MEASURED.format(**parts)).split(), float) for _ in range(3)], 0)

    for name, (size, prepare, job) in GROWTH.items():
        (took, memory), (longer, more) = (measured(size=n, prepare=prepare, job=job) for n in (size, 10 * size))
        print(f"| {name} | {size:,} | {took:.2f} s, {longer / took:.1f}x | {memory:.0f} MB, {more:.0f} MB |")


def start():
    with tempfile.TemporaryDirectory() as folder:
        eq.compile("rbm").save(path := Path(folder) / "rbm.safetensors")
        commands = {
            "import torch": ["-c", "import torch"],
            "first draw": ["-c", "import energyql as eq; eq.compile('rbm').sample(1, steps=1)"],
            "sample": ["-m", "energyql", "sample", path, "-n", 1, "--steps", 1, "--out", Path(folder) / "drawn.npz"],
            **{word: ["-m", "energyql", word, "dbm"] for word in ("check", "explain")},
            "fmt": ["-m", "energyql", "fmt", "--check", Path(__file__).parent.parent / "models" / "dbm.eqm"],
        }
        times = best_times({name: lambda words=words: python(*words) for name, words in commands.items()}, 5)
    for name, took in times.items():
        print(f"| {name} | {took:.3f} s | {took / times['import torch']:.2f} of importing torch |")


def busy():
    digits, points = np.load(DATA / "mnist_binarized.npz")["x_train"], np.random.default_rng(0).normal(size=(20_000, 2))
    rbm, lattice, table, net = (eq.compile(name, seed=0) for name in ("rbm", "ising", "gaussian_rbm", "density"))
    rows, quick = (
        np.random.default_rng(0).normal(size=(200_000, *table.spec.layers["v"].shape)),
        {"method": "pcd", "epochs": 1},
    )
    jobs = {
        "RBM fit": lambda: rbm.fit(digits, steps=1, **quick | {"epochs": 3}),
        "RBM sample": lambda: rbm.sample(100, steps=1000),
        "RBM infer": lambda: rbm.infer(digits),
        "RBM log Z": lambda: rbm.log_partition(effort=0.3),
        "Ising sample": lambda: lattice.sample(64, steps=3000),
        "Gaussian RBM fit": lambda: table.fit(rows, steps=1, **quick | {"epochs": 8}),
        "net fit": lambda: net.fit(points, steps=10, **quick | {"epochs": 20}),
    }
    alone = best_times(jobs, 2)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            shared = best_times(jobs, 2)
        finally:
            other.kill()
    for name in jobs:
        print(f"| {name} | {alone[name]:.2f} s | {shared[name] / alone[name]:.1f}x as long beside a busy process |")


_SHARED = """
import os, time, numpy as np, torch, energyql as eq
from torch.utils.flop_counter import FlopCounterMode
torch.set_num_threads(1)
data, size = np.random.default_rng(0).integers(2, size=(16_000, 784), dtype=np.uint8), int(os.environ["WORLD_SIZE"])
for name in ("rbm", "dbm"):
    model, options = eq.compile(name, seed=0), dict(method="pcd", steps=3, epochs=1, batch_size=400, pretrain="none")
    with FlopCounterMode(display=False) as counter:
        model.fit(data[:4000], **options | {"lr": 0.01})
    each = model.fit(data, **options)[-1]["seconds"] / 40
    buffer = torch.zeros(sum(value.numel() for value in model.params.values()))
    began = time.perf_counter()
    for _ in range(20 * (size > 1)):
        torch.distributed.all_reduce(buffer)
    sent = f"{buffer.nbytes / 1e6:.2f} MB in {50 * (time.perf_counter() - began):.1f} ms"
    if os.environ["RANK"] == "0":
        work = f"{counter.get_total_flops() * size / 4e9:.1f} MFLOP a row"
        print(f"| {name}, batch 400, {size} processes | {1000 * each:.1f} ms an update | {work} | {sent} |")
"""


def processes():
    """One thread each, on the torch path, which is the one that several processes and GPUs take."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder) / "job.py").write_text(
            f"import os; os.environ['ENERGYQL_BACKEND'] = 'torch'\n{_SHARED}"
        )
        for count in (1, 2):
            print(python("-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}", script), end="")


if __name__ == "__main__":
    run_chosen({section.__name__: section for section in (growth, start, busy, processes)})
