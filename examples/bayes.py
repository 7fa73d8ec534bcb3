"""Bayesian inference on a hand-written energy: the posterior of a logistic regression, by Pyro's NUTS."""

from pathlib import Path

import numpy as np

import energyql as eq

rng = np.random.default_rng(0)
inputs = rng.normal(size=(300, 2))
labels = rng.random(300) < 1 / (1 + np.exp(-inputs @ [1.5, -0.5]))
model = eq.compile("logistic_regression", consts={"X": inputs, "labels": labels, "features": 2}, seed=0)
trace = model.mcmc(chains=4, draws=250)
print(trace.summary())
for truth, mean, sd in zip([1.5, -0.5], *(trace.summary()["w"][key] for key in ("mean", "sd")), strict=True):
    print(f"a weight of {truth}, inferred: {mean:.2f} +- {sd:.2f}")
Path("out").mkdir(exist_ok=True)
eq.plot.mixing(trace).savefig("out/mixing.png")
