"""Predict held-out ratings of a sparse matrix with planted low-rank structure.

python examples/ratings.py [USERS ITEMS RATINGS_A_USER EPOCHS]
"""

import sys
import time

import numpy as np
from scipy import sparse

import energyql as eq

users, items, each, epochs = map(int, sys.argv[1:] or (4000, 500, 50, 5))
rng = np.random.default_rng(0)
tastes, traits, quality = rng.normal(size=(users, 5)), rng.normal(size=(items, 5)), rng.normal(size=items)


def rate(count):
    """That many ratings by each user. Different calls rate different items, but for chance."""
    rows = np.arange(users, dtype=np.int32).repeat(count)
    columns = (
        (np.arange(count) * (items // count) + rng.integers(items // count, size=(users, count)))
        .astype(np.int32)
        .ravel()
    )
    liking = sum(tastes[rows, k] * traits[columns, k] for k in range(5))
    return (
        rows,
        columns,
        np.rint(3 + 0.4 * (quality[columns] + liking + rng.normal(size=len(rows)))).clip(1, 5).astype(np.float32),
    )


rows, columns, stars = rate(each)
matrix = sparse.csr_array((stars, (rows, columns)), (users, items))
*asked, truth = rate(1)
new = matrix[asked[0], asked[1]] == 0
asked, truth = tuple(part[new] for part in asked), truth[new]

model, began = eq.compile("ratings", consts={"items": items}, seed=0), time.perf_counter()
model.fit(matrix, epochs=epochs)
predicted = model.infer(matrix, cells=asked)["v"].cpu().numpy()
print(f"{time.perf_counter() - began:.1f} seconds")
item_means = np.bincount(columns, stars, items) / np.bincount(columns, minlength=items).clip(min=1)
for name, guess in (("EnergyQL", predicted), ("item means", item_means[asked[1]])):
    print(f"{name} RMSE: {np.sqrt(np.mean((guess - truth) ** 2)):.3f}")
