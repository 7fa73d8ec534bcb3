"""Features for logistic regression on scikit-learn's digits, beside BernoulliRBM's of the same size."""

import time

from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.neural_network import BernoulliRBM
from sklearn.pipeline import make_pipeline

import energyql as eq

x, y = load_digits(return_X_y=True)
x = x / 16
source = "const n_features\nvisible v: binary[n_features]\nhidden h: binary[100]\ncouple v -- h"
contenders = {
    "EnergyQL": eq.Estimator(source, fit_args={"method": "pcd", "steps": 1, "epochs": 40}, random_state=0),
    "BernoulliRBM, defaults": BernoulliRBM(100, random_state=0),
    "BernoulliRBM, the rate of its own example": BernoulliRBM(100, learning_rate=0.06, random_state=0),
}
for name, features in contenders.items():
    scores, times = [], []
    for train, test in StratifiedKFold(3, shuffle=True, random_state=0).split(x, y):
        began = time.perf_counter()
        features.fit(x[train])
        times.append(time.perf_counter() - began)
        classifier = LogisticRegression(C=100, max_iter=2000).fit(features.transform(x[train]), y[train])
        scores.append(make_pipeline(features, classifier).score(x[test], y[test]))
    print(f"{name}: {sum(scores) / 3:.4f} correct, fitted in {1000 * min(times):.0f} ms")
