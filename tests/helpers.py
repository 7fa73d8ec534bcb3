"""Independent answers by brute force, in NumPy. None shares code with the package."""

import itertools

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

import energyql as eq
from energyql.training import optimiser


def model(text, seed=0, **options):
    """`;` stands for a new line."""
    return eq.compile_string(text.replace(";", "\n"), seed=seed, **options)


def randomise(compiled, scale=0.7, seed=0):
    rng = np.random.default_rng(seed)
    compiled.set_params({name: rng.normal(size=value.shape) * scale for name, value in compiled.params.items()})
    return parameters(compiled)


def parameters(compiled):
    return {name: array(value).copy() for name, value in compiled.params.items()}


def array(tensor):
    return tensor.detach().double().cpu().numpy() if isinstance(tensor, torch.Tensor) else np.asarray(tensor, float)


def product(*axes):
    """Every combination of one row from each array."""
    index = np.array(list(itertools.product(*(range(len(axis)) for axis in axes)))).T
    return [np.asarray(axis)[rows] for axis, rows in zip(axes, index, strict=True)]


def all_states(values, count):
    return np.array(list(itertools.product(values, repeat=count)), float)


def normalised(energy):
    log_z = logsumexp(-energy)
    return np.exp(-energy - log_z), log_z


def assert_mean(draws, expected, sd=None, sigmas=5.0, slack=1e-6):
    """The mean of independent draws, within that many standard errors."""
    draws = array(draws)
    # A rare event may never be drawn, which would give it no spread at all.
    sd = np.maximum(draws.std(0), np.sqrt(3 / len(draws))) if sd is None else sd
    excess = np.abs(draws.mean(0) - expected) - sigmas * sd / np.sqrt(len(draws)) - slack
    assert (excess <= 0).all(), f"means {draws.mean(0)} are not {expected}"


def with_products(*columns):
    """Columns, and the products of every pair."""
    flat = np.concatenate([array(column).reshape(len(column), -1) for column in columns], 1)
    first, second = np.triu_indices(flat.shape[1])
    return np.concatenate([flat, flat[:, first] * flat[:, second]], 1)


def assert_distribution(drawn, states, probability, **options):
    """First and second moments of the drawn columns, against those of listed states."""
    exact = with_products(*states)
    mean = probability @ exact
    sd = np.sqrt(np.maximum(probability @ (exact - mean) ** 2, 3 / len(drawn[0])))
    assert_mean(with_products(*drawn), mean, sd, **options)


def one_step_gradient(compiled, data, rate=1e-3, **options):
    """The gradient of the mean log-likelihood that `fit` follows, read from one SGD step without centring or scaling."""
    before, original = parameters(compiled), optimiser.effective_rates
    compiled.set_params(before)
    settings = {
        "epochs": 1,
        "batch_size": 10**6,
        "lr": rate,
        "optimizer": "sgd",
        "steps": 1,
        "pretrain": "none",
    } | options

    def uncentred(task, first, rates):
        return [(rate, 0.0) for rate, _ in original(task, first, rates)]

    with pytest.MonkeyPatch.context() as patch:
        for module in ("objective", "fused", "tiled"):
            patch.setattr(f"energyql.training.{module}.effective_rates", uncentred)
        patch.setattr(optimiser.Optimiser, "_scales", lambda _: {})
        compiled.fit(data, **settings)
    after = parameters(compiled)
    compiled.set_params(before)
    return {name: (after[name] - before[name]) / rate for name in before}


def numeric_gradient(function, params, step=1e-5):
    gradient = {}
    for name, value in params.items():
        gradient[name] = np.zeros_like(value)
        for index in np.ndindex(value.shape):
            shift = np.zeros_like(value)
            shift[index] = step
            gradient[name][index] = (
                (function(params | {name: value + shift}) - function(params | {name: value - shift})) / 2 / step
            )
    return gradient


def clusters(rows, shares=(0.7, 0.2, 0.1), units=64, noise=0.03, seed=0):
    """Noisy copies of random prototypes, and the prototypes."""
    rng = np.random.default_rng(seed)
    prototypes = rng.integers(0, 2, (len(shares), units))
    labels = rng.permutation(np.repeat(np.arange(len(shares)), np.round(np.array(shares) * rows).astype(int)))
    return (prototypes[labels] ^ (rng.random((len(labels), units)) < noise)).astype(np.uint8), prototypes


def nearest(rows, prototypes):
    return np.abs(array(rows).reshape(len(rows), 1, -1) - prototypes.reshape(len(prototypes), -1)).sum(2).argmin(1)
