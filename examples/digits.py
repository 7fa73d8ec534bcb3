"""Train an RBM on scikit-learn's 8 x 8 digits, score it on held-out rows, and draw some."""

import sys

from sklearn.datasets import load_digits

import energyql as eq

epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
digits = load_digits().data
model = eq.compile("digits", seed=0)
print(model.plan, flush=True)
model.fit(digits[:1500], epochs=epochs)
print("held-out log-likelihood:", model.log_likelihood(digits[1500:], effort=1))
# Each picture is the probability of its pixels, given one draw of the hidden units.
model.write_samples("out/digits.png", model.infer({"h": model.sample(100)["h"]}))
print("samples: out/digits.png")
