"""What the benchmarks share: the data folder, a fair clock and the rows of a table."""

import os
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("ENERGYQL_DATA", ROOT.parent / "shared" / "data"))


def best_times(contenders, repeats=3):
    """Seconds for each, the best of several turns taken in rotation, after one turn to warm up."""
    times = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, run in contenders.items():
            # Let the last contender's threads stop spinning.
            time.sleep(0.15)
            began = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - began)
    return {name: min(found[1:]) for name, found in times.items()}


def compare(work, contenders, counts, unit="us"):
    """Print the time for one item of work. The first contender is ours; `counts` is the items in one turn of each."""
    scale = {"ms": 1e3, "us": 1e6, "ns": 1e9}[unit]
    counts = counts if isinstance(counts, list) else [counts] * len(contenders)
    (_, ours), *peers = [
        (name, t * scale / n) for (name, t), n in zip(best_times(contenders).items(), counts, strict=True)
    ]
    others = "; ".join(f"{name} {each:.4g} ({each / ours:.2f}x)" for name, each in peers)
    print(f"| {work} | {ours:.3g} {unit} | {others} |", flush=True)


def run_chosen(sections):
    for name in sys.argv[1:] or sections:
        sections[name]()
