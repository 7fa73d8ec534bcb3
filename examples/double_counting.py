"""The same stack of two RBMs, assembled into a DBM with and without the double-counting correction."""

from sklearn.datasets import load_digits

import energyql as eq

DBM = """
visible v: binary[8, 8] with range=[0, 16]
hidden h1: binary[14]
hidden h2: binary[20]
couple v -- h1
couple h1 -- h2
"""

digits = load_digits().data
for title, pretrain in (("plain RBMs, stacked", "greedy"), ("with the correction", "dbm")):
    model = eq.compile_string(DBM, seed=0)
    model.fit(digits[:1500], pretrain=[pretrain, "only"], method="pcd", steps=1, epochs=100)
    print(f"{title}: {model.log_likelihood(digits[1500:])}")
