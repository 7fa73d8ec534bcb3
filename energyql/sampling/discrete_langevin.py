"""Gradient-informed Metropolis for discrete layers (after Zhang, Liu, Liu 2022)."""

import math

import torch
from torch import Tensor

from energyql import ops
from energyql.energy.state import State, row_sum
from energyql.energy.target import Target
from energyql.energy.terms import scaled, slope
from energyql.energy.units import Unit
from energyql.energy.units.discrete import Binary
from energyql.errors import EnergyQLError
from energyql.sampling.enumeration import potentials
from energyql.sampling.kernel import Aux, Kernel, adapt_step, metropolis

_COUNT_MOVES = (0, -1, 1, -2, 2, -4, 4)


def _options(unit: Unit, value: Tensor) -> Tensor:
    """[rows, shape, choices]: where each unit may move. If x can reach y, y can reach x."""
    if unit.layer.categorical:
        return torch.arange(unit.layer.width, device=value.device).expand(*value.shape, -1)
    if isinstance(unit, Binary):
        return torch.stack([value, 1 + unit.low - value], -1)
    return value[..., None] + value.new_tensor(_COUNT_MOVES)


def _valid(unit: Unit, options: Tensor) -> Tensor:
    return (options >= getattr(unit, "low", 0)) & (options < (unit.layer.states or math.inf))


class DiscreteLangevin(Kernel):
    def init(self, target: Target, state: State) -> Aux:
        layer = state.unit(self.layers[0]).layer
        if layer.unit in state.energy.plugins:
            raise EnergyQLError(
                f"no built-in kernel knows the values of the unit '{layer.unit}'; supply one as a plugin"
            )
        return {"log_step": state.like.new_full((), -math.log(layer.size) / 2), "adapted": state.like.new_zeros(())}

    def _linearised(self, target: Target, state: State) -> tuple[Tensor, Tensor]:
        """The potential, and the natural parameter that its gradient implies."""
        (name,) = self.layers
        unit = state.unit(name)
        with torch.enable_grad():
            probe = state.feature(name).detach().requires_grad_()
            terms = scaled(target.interaction(state.probe({name: probe}), near=[name]), target.weight)
            # Any proposal is valid, so a gradient that is undefined at a state may count as zero.
            gradient = slope(terms, probe, False).nan_to_num(0, 0, 0)
        own = target.tempered(name, unit.natural())
        return terms.detach().double() - row_sum(unit.log_weight(own, probe.detach()).double()), own[0] - gradient

    def _proposal(self, target: Target, state: State, log_step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The potential, and each unit's options with their log probabilities."""
        (name,) = self.layers
        unit, value = state.unit(name), state[name]
        (potential, field), options = self._linearised(target, state), _options(unit, value)
        moves, allowed = options != value[..., None], _valid(unit, options)
        if unit.layer.categorical:
            gain = field - field.gather(-1, value[..., None])
        else:
            gain = field[..., None] * (options - value[..., None])
            before, after = unit.log_base(value[..., None]), unit.log_base(torch.where(allowed, options, 0))
            gain = gain if before is None or after is None else gain + after - before
        if name in target.masks:
            allowed = allowed & (target.masks[name][..., None] | ~moves)
        # Barker's weighting keeps a steep gradient from making every unit move at once.
        logits = torch.where(moves, log_step + torch.nn.functional.logsigmoid(gain), 0)
        return potential, options, logits.masked_fill(~allowed, -1e30).log_softmax(-1)

    def step(self, target: Target, state: State, aux: Aux, generator: torch.Generator) -> State:
        (name,) = self.layers
        if target.greedy:
            return self._descend(target, state)
        if state.unit(name).total is not None:
            return self._move_count(target, state, generator)
        # A step size that varies keeps chains moving both where the energy is stiff and where it is flat.
        log_step = aux["log_step"] + ops.uniform(aux["log_step"], generator).log()
        old = state[name]
        before, options, forward = self._proposal(target, state, log_step)
        choice = ops.draw_softmax(forward, generator)[..., None]
        new = options.gather(-1, choice)[..., 0]
        after, returns, backward = self._proposal(target, state.replace({name: new}), log_step)
        asymmetry = row_sum(torch.where(returns == old[..., None], backward, 0)) - row_sum(forward.gather(-1, choice))
        kept, chance = metropolis(before - after + asymmetry, new, old, generator)
        if target.adapt:
            adapt_step(aux, chance, 0.6, 1.0)
        return state.replace({name: kept})

    def _move_count(self, target: Target, state: State, generator: torch.Generator) -> State:
        """For a multinomial: take one count at random, and put it in a cell drawn from the linearised conditional."""
        (name,) = self.layers
        old = state[name].flatten(1)
        free = target.masks[name].flatten(1) if name in target.masks else torch.ones_like(old, dtype=torch.bool)
        before, field = self._linearised(target, state)
        forward = field.flatten(1).masked_fill(~free, -1e30).log_softmax(1)
        source = ops.draw_softmax((old * free).log().clamp(min=-1e30), generator)[:, None]
        cell = ops.draw_softmax(forward, generator)[:, None]
        one = ((old * free).sum(1, keepdim=True) > 0).to(old.dtype)
        new = old.scatter_add(1, source, -one).scatter_add(1, cell, one)
        after, field = self._linearised(target, state.replace({name: new.view_as(state[name])}))
        backward = field.flatten(1).masked_fill(~free, -1e30).log_softmax(1)
        odds = (
            (new.gather(1, cell) / old.gather(1, source)).log() + backward.gather(1, source) - forward.gather(1, cell)
        )
        kept, _ = metropolis(before - after + odds[:, 0], new, old, generator)
        return state.replace({name: kept.view_as(state[name])})

    def _descend(self, target: Target, state: State) -> State:
        """Each unit in turn takes its best value, by the true energy."""
        (name,) = self.layers
        unit, rows = state.unit(name), torch.arange(state.rows, device=state.like.device)
        for site in range(unit.layer.size):
            value = state[name].flatten(1)
            if unit.total is None:
                options = torch.cat([value[:, site, None], _options(unit, value[:, site])], 1)
                trials = value[:, None].repeat(1, options.shape[1], 1)
                trials[:, :, site] = options
            else:
                cells = torch.eye(unit.layer.size, dtype=value.dtype, device=value.device)
                trials = value[:, None] + cells.roll(-site, 0) - cells[site]
            trials = torch.where(_valid(unit, trials).all(2, keepdim=True), trials, value[:, None])
            trials = trials.view(state.rows, -1, *unit.layer.shape)
            state = state.replace({name: trials[rows, potentials(target, state, name, trials).argmin(1)]})
        return state
