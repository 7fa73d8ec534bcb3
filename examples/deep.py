"""Add a layer and a coupling, and `fit` does the rest: five deep models, shrunk to train in seconds."""

import numpy as np
from sklearn.datasets import load_digits

import energyql as eq

small = load_digits().images[:1000] / 16
images = np.pad(small.repeat(3, 1).repeat(3, 2), ((0, 0), (2, 2), (2, 2))) * 255
halves = {
    "x": small[:, :4].reshape(-1, 32) + np.random.default_rng(0).normal(size=(1000, 32)) / 16,
    "tags": small[:, 4:] > 0.5,
}

for name, consts, data in (
    ("dbn", {"first": 40, "second": 20}, images),
    ("dbm", {"first": 40, "second": 20}, images),
    ("dbm3", {"first": 40, "second": 20, "third": 10}, images),
    ("multimodal_dbm", {"measurements": 32, "words": 32, "features": 12}, halves),
    ("conv_dbn", {"side": 10, "filters": 4, "top_filters": 4}, np.pad(small, ((0, 0), (1, 1), (1, 1))) * 255),
):
    model = eq.compile(name, consts=consts, seed=0)
    model.fit(data, method="pcd", steps=2, epochs=8)
    few = {layer: rows[:50] for layer, rows in data.items()} if isinstance(data, dict) else data[:50]
    stages = " then ".join("-".join(stage["layers"]) for stage in model.plan.to_dict()["stages"])
    print(f"{name}: {stages}: {model.log_likelihood(few, effort=0.2)}")
