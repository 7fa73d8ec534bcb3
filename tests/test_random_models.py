"""Random models over all units, couplings and terms, held to enumeration and quadrature."""

import numpy as np
import pytest
import torch
from helpers import array, assert_distribution, model, normalised, numeric_gradient, one_step_gradient
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import CONTINUOUS, random_model, random_parameters
from scipy.special import logsumexp

import energyql as eq

seeds = st.integers(0, 10**6)


class Case:
    def __init__(self, seed, dtype=torch.float32, most_states=40_000):
        self.source = random_model(seed, most_states)
        print(self.source.text)
        self.model = model(self.source.text, seed, dtype=dtype)
        self.params = random_parameters(self.source, {n: tuple(p.shape) for n, p in self.model.params.items()}, seed)
        self.model.set_params(self.params)
        self.states, self.log_volume = self.source.listed()
        self.probability, self.log_z = normalised(self.source.energy(self.states, self.params) - self.log_volume)
        self.rng = np.random.default_rng(seed)

    def rows(self, count):
        index = self.rng.choice(len(self.probability), count, p=self.probability)
        return {name: values[index] for name, values in self.states.items()}

    def observation(self, count):
        """The visible layers of some rows, with a few cells missing."""
        rows = self.rows(count)
        data = {layer.name: rows[layer.name].copy() for layer in self.source.layers if layer.role == "visible"}
        for values in data.values():
            values[self.rng.random(values.shape) < 0.3] = np.nan
        return data

    def agreeing(self, data, row):
        """Which listed states agree with that row, and the log volume of the cells that it fixes."""
        agree = np.ones(len(self.probability), bool)
        for name, values in data.items():
            agree &= ((self.states[name] == values[row]) | np.isnan(values[row])).all(1)
        fixed = 0.0
        for layer in self.source.layers:
            if layer.name in data and layer.unit in CONTINUOUS:
                nodes, volume = type(layer)(layer.name, layer.role, layer.unit, 1).grid()
                fixed += sum(volume[nodes[:, 0] == cell][0] for cell in data[layer.name][row] if not np.isnan(cell))
        return agree, fixed

    def log_likelihood(self, data, params):
        log_weight = self.log_volume - self.source.energy(self.states, params)
        rows = [self.agreeing(data, row) for row in range(len(data["a"]))]
        return np.array([logsumexp(log_weight[agree]) - fixed for agree, fixed in rows]) - logsumexp(log_weight)

    def check_draws(self, drawn, probability):
        names = list(self.states)
        assert_distribution([drawn[n] for n in names], [self.states[n] for n in names], probability, slack=2e-3)


def within(estimate, truth):
    slack = 2e-4 if estimate.method == "exact" else 0.02 + (estimate.high - estimate.low) / 2
    return estimate.low - slack <= truth <= estimate.high + slack and estimate.high - estimate.low < 0.6


@given(seeds)
def test_energy(seed):
    case = Case(seed, torch.float64)
    rows = case.rows(20)
    np.testing.assert_allclose(array(case.model.energy(rows)), case.source.energy(rows, case.params), atol=2e-5)


@pytest.mark.parametrize("path", ["tuned", "torch"])
@given(seed=seeds, temperature=st.sampled_from([1.0, 1.0, 0.8, 1.3]))
def test_draws(path, seed, temperature):
    case = Case(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENERGYQL_BACKEND", path)
        drawn = case.model.sample(2000, steps=60, temperature=temperature)
    case.check_draws(drawn, normalised(case.source.energy(case.states, case.params, temperature) - case.log_volume)[0])


@given(seeds)
def test_conditionals(seed):
    case = Case(seed)
    data = case.observation(3)
    means = case.model.infer(data)
    for row in range(3):
        posterior = case.probability * case.agreeing(data, row)[0]
        posterior /= posterior.sum()
        for layer in case.source.layers:
            if layer.name in means:
                values = layer.seen_by_terms(case.states[layer.name])
                mean = np.tensordot(posterior, values, 1)
                sd = np.sqrt(np.tensordot(posterior, (values - mean) ** 2, 1))
                assert (np.abs(array(means[layer.name][row]) - mean) <= 0.08 * sd + 2e-3).all()
    case.check_draws(case.model.sample(2000, steps=60, given={name: x[2:] for name, x in data.items()}), posterior)


@given(seeds)
def test_log_partition_and_likelihood(seed):
    case = Case(seed)
    assert within(case.model.log_partition(effort=0.3), case.log_z)
    data = case.observation(6)
    assert within(case.model.log_likelihood(data, effort=0.3), case.log_likelihood(data, case.params).mean())


@given(seeds)
def test_likelihood_gradient(seed):
    case = Case(seed, torch.float64, most_states=3000)
    if not case.params:
        return
    data = case.observation(4)
    expected = numeric_gradient(lambda params: case.log_likelihood(data, params).mean(), case.params)
    many = {name: np.repeat(values, 2000, 0) for name, values in data.items()}
    try:
        case.model.free_energy(data)
        found, tolerance = one_step_gradient(case.model, data, 1e-6, method="exact"), 1e-3
        tolerance = 0.15 if case.model.plan.stages[-1].positive != "exact" else tolerance
    except eq.EnergyQLError:
        tolerance = 0.15
    if tolerance > 1e-3:
        found = one_step_gradient(case.model, many, 1e-6, method="pcd", steps=40, chains=8000)
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient, atol=tolerance, rtol=tolerance, err_msg=name)


@settings(max_examples=settings().max_examples // 4)
@given(seeds)
def test_default_training_runs_and_does_no_harm(seed):
    case = Case(seed, most_states=3000)
    if case.params:
        data, learner = case.observation(200), model(case.source.text, seed)
        learner.fit(data, epochs=0)
        before = learner.log_likelihood(data, effort=0.1)
        learner.fit(data, epochs=15, valid=data)
        assert learner.log_likelihood(data, effort=0.1).high > before.low - 0.15
