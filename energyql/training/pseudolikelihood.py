"""The pseudolikelihood: each visible unit's log probability given all the others."""

import torch
from torch import Tensor

from energyql.energy.state import State, row_sum
from energyql.energy.target import conditioned
from energyql.errors import TrainingError
from energyql.evaluation import exact
from energyql.language.spec import Coupling
from energyql.planning.plan import LISTED_IN_TRAINING
from energyql.planning.terms import term_degree


def _fully_observed(state: State, name: str) -> Tensor | None:
    """[rows]: the sum over the layer's units, if each one's conditional is in its own family."""
    target = conditioned(state, {name: torch.ones_like(state[name], dtype=torch.bool)})[0]
    scheme = target.layout.scheme(name)
    if scheme.kernel != "gibbs" or state.unit(name).total is not None:
        return None
    bent = [term for term in target.layout.touching[name] if term_degree(term, [name]) > 1]
    everywhere, classes = torch.ones_like(state[name][:1], dtype=torch.bool), [None]
    if not all(isinstance(term, Coupling) for term in bent) and scheme.order != "parallel":
        colours = torch.arange(everywhere.numel()) if scheme.colours is None else torch.from_numpy(scheme.colours)
        classes = [(colours == colour).view_as(everywhere).to(everywhere.device) for colour in colours.unique()]
    total = state.like.new_zeros(())
    for sites in classes:
        natural, unit = target.natural(state, name, sites), state.unit(name)
        each = unit.log_weight(natural, state.feature(name)) - unit.log_normaliser(natural)
        total = total + row_sum(each if sites is None else each * sites)
    return total


def _one_unit(state: State, name: str, generator: torch.Generator) -> Tensor:
    """[rows]: an unbiased estimate of the same sum from one random unit a row, with hidden layers summed out."""
    layer = state.energy.spec.layers[name]
    chosen = torch.randint(layer.size, (state.rows, 1), generator=generator, device=state.like.device)
    mask = (torch.arange(layer.size, device=chosen.device) == chosen).view_as(state[name])
    sums = []
    for masks in ({}, {name: mask}):
        target, full = conditioned(state, masks)
        plan = target.layout.elimination({name: 1})
        if plan is None or layer.total is not None or plan.log_states > LISTED_IN_TRAINING + 5:
            raise TrainingError(
                f"pseudolikelihood needs each unit's exact conditional, and '{name}' has none; use method=pcd"
            )
        sums.append(exact.summed_out(target, full, plan)[0])
    return (sums[0] - sums[1]) * layer.size


def log_pseudolikelihood(state: State, generator: torch.Generator) -> Tensor:
    spec, total = state.energy.spec, state.like.new_zeros(())
    for name in spec.named("visible"):
        direct = None if spec.named("hidden") else _fully_observed(state, name)
        total = total + (_one_unit(state, name, generator) if direct is None else direct)
    return total
