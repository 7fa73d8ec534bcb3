"""Hide a fifth of a table's cells, fill them with the starter model, and compare with scikit-learn's imputers.

python examples/imputation.py [TABLE.csv | sklearn:NAME]...
"""

import sys
import warnings

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

import energyql as eq

warnings.filterwarnings("ignore", module="sklearn")


def by_sklearn(imputer, table, numbers):
    """On standardised numbers and one-hot labels."""
    centre, spread = table[numbers].mean(), table[numbers].std()
    hot = {
        name: pd.get_dummies(table[name], dtype=float).mask(table[name].isna()) for name in table if name not in numbers
    }
    wide = pd.concat({"": (table[numbers] - centre) / spread, **hot}, axis=1)
    wide[:] = imputer.fit_transform(wide.to_numpy(float))
    filled = wide[""] * spread + centre if numbers else table[[]]
    return filled.assign(**{name: wide[name].idxmax(axis=1) for name in hot})


def compare(source, seed=0):
    """For each method: the RMSE of numbers in standard deviations, and the share of wrong labels."""
    if source.startswith("sklearn:"):
        table = getattr(datasets, f"load_{source[8:]}")(as_frame=True).data
    else:
        table = pd.read_csv(source, na_values="?")
    hidden = table.notna() & (np.random.default_rng(seed).random(table.shape) < 0.2)
    model = eq.compile_string(eq.starter_model(table.mask(hidden)), seed=seed)
    layers = [layer for layer in model.spec.layers.values() if layer.role == "visible"]
    used = [name for layer in layers for name in layer.columns or [layer.name]]
    numbers = [name for layer in layers if not layer.labels for name in layer.columns]
    truth, hidden, labels = table[used], hidden[used], [name for name in used if name not in numbers]
    table = truth.mask(hidden)
    model.fit(table)
    for name, filled in {
        "EnergyQL": model.infer(table).to_frame(),
        "IterativeImputer": by_sklearn(IterativeImputer(max_iter=20, random_state=0), table, numbers),
        "KNNImputer": by_sklearn(KNNImputer(), table, numbers),
    }.items():
        errors = ((filled[numbers] - truth[numbers]) / truth[numbers].std()).to_numpy(float)[
            hidden[numbers].to_numpy(bool)
        ]
        wrong = (filled[labels] != truth[labels]).to_numpy(float)[hidden[labels].to_numpy(bool)]
        yield name, [np.sqrt(np.mean(errors**2)) if numbers else np.nan, wrong.mean() if labels else np.nan]


if __name__ == "__main__":
    for source in sys.argv[1:] or ["sklearn:iris"]:
        for name, (error, wrong) in compare(source):
            print(f"{source} | {name} | RMSE: {error:.3f} | wrong labels {wrong:.3f}")
