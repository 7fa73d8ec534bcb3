"""The scikit-learn interface, and the pictures."""

import io

import numpy as np
import pytest
from helpers import array, model, randomise
from PIL import Image
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import BernoulliRBM
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import energyql as eq

GAUSSIAN = (
    "const n_features\nconst features = 4\nvisible v: gaussian[n_features]\nhidden h: binary[features]\ncouple v -- h"
)
CLASSIFIER = f"{GAUSSIAN}\nconst n_classes\nvisible y: categorical(n_classes)\ncouple v, h -- y"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        eq.Estimator(GAUSSIAN, consts={"features": 2}, fit_args={"method": "pcd", "steps": 1, "epochs": 2}),
        eq.Estimator(CLASSIFIER, target="y", fit_args={"method": "cd", "steps": 1, "epochs": 6, "lr": 0.1}),
    ],
)
def test_scikit_learns_checks(estimator):
    results = check_estimator(estimator)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_a_search_over_consts_in_a_pipeline():
    x, y = load_iris(return_X_y=True)
    features = eq.Estimator(GAUSSIAN, fit_args={"method": "pcd", "steps": 1, "epochs": 40}, random_state=0)
    search = GridSearchCV(make_pipeline(features, LogisticRegression()), {"estimator__consts__features": [1, 6]}, cv=2)
    assert search.fit(x, y).best_score_ > 0.7 and features.consts is None
    best = search.best_estimator_[0]
    assert best.transform(x).shape == (150, 6) and best.score(x) == best.model_.log_likelihood(x).value


def test_a_frame_is_bound_by_its_columns():
    table = load_iris(as_frame=True).frame
    x, y = table.drop(columns="target"), np.array(["a", "b", "c"])[table["target"]]
    estimator = eq.Estimator(eq.starter_model(table), target="target", fit_args={"predict": None}, random_state=0)
    assert estimator.fit(x.iloc[:, ::-1], y).score(x.iloc[:, ::-1], y) > 0.95


def test_weights_go_to_and_from_bernoulli_rbm():
    x = (load_digits().data[:200] > 8).astype(float)
    theirs = BernoulliRBM(5, random_state=0).fit(x)
    ours = eq.from_sklearn(theirs)
    assert np.allclose(array(ours.infer(x)["h"]), theirs.transform(x), atol=1e-5)
    assert np.allclose(array(ours.free_energy(x)), theirs._free_energy(x), atol=1e-3)
    randomise(ours := model("hidden h: binary[3];visible v: binary[8, 8];couple h -- v"), 0.2)
    assert np.allclose(eq.to_sklearn(ours).transform(x), array(ours.infer(x)["h"]), atol=1e-5)
    with pytest.raises(eq.EnergyQLError, match="BernoulliRBM holds"):
        eq.to_sklearn(eq.compile("dbm"))


def has_ink(figure):
    return np.asarray(Image.open(io.BytesIO(figure._repr_png_())).convert("L")).std() > 3


@pytest.mark.parametrize("name", ["conv_dbn", "gated", "jem", "potts"])
def test_graphs_and_filters(name):
    compiled = eq.compile(name, seed=0)
    figure = eq.plot.graph(compiled)
    assert {text.get_text().split("\n")[0] for text in figure.axes[0].texts} >= set(compiled.spec.layers)
    assert has_ink(figure) and (name == "gated" or has_ink(eq.plot.filters(compiled)))


def test_pictures_of_training():
    compiled, x = eq.compile("digits", consts={"features": 8}, seed=0), load_digits().data > 8
    history = compiled.fit(x, epochs=100)
    assert eq.plot.learning(compiled).axes[0].lines[0].get_ydata().tolist() == [record["train"] for record in history]
    figure = eq.plot.moments(compiled, x)
    assert np.allclose(np.sort(figure.axes[0].collections[0].get_offsets()[:, 0]), np.sort(x.mean(0)), atol=1e-5)
    assert float(figure.axes[0].get_title().split("=")[1]) > 0.99
    assert has_ink(eq.plot.samples(compiled)) and has_ink(eq.plot.mixing(compiled.mcmc(draws=50)))
    assert "<table>" in compiled.plan._repr_html_()
