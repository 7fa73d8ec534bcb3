"""Fit a Potts model to an alignment, check its samples' pair correlations, and draw its contact map.

python examples/proteins.py FAMILY.fasta [EPOCHS]
"""

import sys
import warnings
from pathlib import Path

import numpy as np

import energyql as eq

path, epochs = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 30
family = eq.bio.read_fasta(path)
model = eq.compile_string(eq.starter_model(path), seed=0)
model.fit(family, epochs=epochs)
with warnings.catch_warnings(action="ignore", category=eq.MixingWarning):
    drawn = model.sample(10_000)["v"].cpu().numpy()


def connected(rows):
    """The covariance of each pair of letters at two different sites."""
    site = np.arange(rows.shape[1]).repeat(21)
    return np.cov(np.eye(21, dtype=np.float32)[rows].reshape(len(rows), -1).T)[site[:, None] < site]


print(f"pair correlations, r: {np.corrcoef(connected(family), connected(drawn))[0, 1]:.3f}")
print(f"effective sequences {eq.bio.weights(family).sum():.0f} of {len(family)}")
Path("out").mkdir(exist_ok=True)
eq.plot.contacts(model).savefig("out/contacts.png")
