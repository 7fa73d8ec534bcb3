"""A 200-unit RBM with default settings on the binary benchmark sets.

python benchmarks/density.py [SECONDS] [NAME ...]
"""

import sys

import numpy as np
from common import DATA

import energyql as eq

PUBLISHED = {"adult": -14.90, "dna": -90.15, "mushrooms": -13.17, "nips": -270.70}

if __name__ == "__main__":
    seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 60
    for name in sys.argv[2:] or PUBLISHED:
        data = np.load(DATA / "binary" / f"{name}.npz")
        model = eq.compile("binary_rbm", consts={"units": data["x_train"].shape[1]}, seed=0)
        print(model.fit(data["x_train"], valid=data["x_valid"], seconds=seconds), file=sys.stderr)
        print(f"| {name} | {model.log_likelihood(data['x_test'], effort=8)} | {PUBLISHED.get(name, '')} |", flush=True)
