"""Exact sums over all that a state leaves out: log Z, free energies and posterior means."""

import math
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from energyql.energy.gaussian import JointGaussian
from energyql.energy.state import State, align
from energyql.energy.target import Target, conditioned
from energyql.energy.units.discrete import Discrete
from energyql.planning.layout import Elimination, Layout
from energyql.sampling.enumeration import digits

Masks = Mapping[str, Tensor]

# Features held at once, so that a chunk stays in cache.
_CHUNK = 2**19
# log2 of the work, in features, that is always done for a row, and that is done for all rows together.
_CHEAP_ROW, AFFORDABLE = 18, 31
# The same for drawing, where chains are the alternative.
_DRAWING = 25


def _state_cost(layout: Layout, elimination: Elimination) -> float:
    features, products = layout.size
    return features + products / 200 + sum(layout.spec.layers[name].size for name in elimination.gaussian) ** 2 / 50


def affordable(target: Target, rows: int, limit: float = AFFORDABLE) -> Elimination | None:
    """The exact sum for a target, unless there is none or it takes more than 2^limit steps."""
    counts = {name: int(mask.flatten(1).sum(1).max()) for name, mask in target.masks.items()}
    elimination = target.layout.elimination(counts)
    if elimination is None or not elimination.log_states:
        return elimination
    work = elimination.log_states + math.log2(_state_cost(target.layout, elimination))
    return elimination if work <= min(_CHEAP_ROW, limit) or work + math.log2(rows) <= limit else None


def by_pattern(state: State, masks: Masks) -> Iterator[tuple[Tensor, State, Masks]]:
    """Split rows into groups that one exact sum suits: the same layers have missing cells, and about as many."""
    if not masks:
        yield torch.arange(state.rows, device=state.like.device), state, masks
        return
    counts = torch.stack([mask.flatten(1).sum(1) for mask in masks.values()], 1)
    patterns, which = counts.unique(dim=0, return_inverse=True)
    groups: dict[object, list[int]] = {}
    absent = [name for name in state.energy.spec.modelled if name not in state]
    for number, pattern in enumerate(patterns.tolist()):
        units = {name: count for name, count in zip(masks, pattern, strict=True) if count}
        plan = state.energy.structure.layout([*absent, *units], absent).elimination(units)
        # Beyond what could ever be listed, all rows go the same way.
        groups.setdefault((tuple(units), plan if plan and plan.log_states < 32 else None), []).append(number)
    for numbers in groups.values():
        rows = torch.isin(which, which.new_tensor(numbers)).nonzero()[:, 0]
        yield rows, state.select(rows), {name: mask[rows] for name, mask in masks.items() if mask[rows].any()}


def _listed(target: Target, state: State, names: tuple[str, ...], numbers: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Those layers in each numbered state, [rows * numbers, shape], and which of them only repeat another."""
    values, repeats = {}, torch.zeros(state.rows, len(numbers), dtype=torch.bool, device=numbers.device)
    for name in names:
        unit, mask = state.unit(name), target.masks.get(name)
        assert isinstance(unit, Discrete) and unit.layer.states
        count = unit.layer.size if mask is None else int(mask.flatten(1).sum(1).max())
        index, numbers = digits(numbers, unit.layer.states, count), numbers // unit.layer.states**count
        value = unit.from_index(index).expand(state.rows, -1, -1)
        if mask is not None:
            free, cells = (part[:, None, :count] for part in mask.flatten(1).sort(dim=1, descending=True, stable=True))
            held, cells = state[name].flatten(1)[:, None].expand(-1, len(index), -1), cells.expand_as(value)
            value = held.scatter(2, cells, torch.where(free, value, held.gather(2, cells)))
            repeats = repeats | ((index > 0) & ~free).any(2)
        values[name] = value.reshape(-1, *unit.layer.shape)
    return values, repeats


def _closed_form(
    target: Target, state: State, plan: Elimination, wanted: Collection[str]
) -> tuple[Tensor, dict[str, Tensor]]:
    means = {name: state.feature(name) for name in plan.enumerated if name in wanted}
    volume: Tensor | float = 0.0
    if plan.gaussian:
        joint = JointGaussian(target, state, plan.gaussian)
        means |= {name: mean for name, mean in joint.features().items() if name in wanted} if wanted else {}
        state, volume = joint.at_origin(), joint.log_volume()
    means |= {name: target.conditional(state, name).mean() for name in plan.summed if name in wanted}
    return volume - target.potential(state, plan.summed), means


def summed_out(
    target: Target, state: State, plan: Elimination, wanted: Collection[str] = ()
) -> tuple[Tensor, dict[str, Tensor]]:
    """[rows]: the log of the sum over the free layers and cells; and the mean features of the wanted layers."""
    room = max(1, int(_CHUNK / _state_cost(target.layout, plan)))
    if state.rows > max(room, 256):
        chunks = torch.arange(state.rows, device=state.like.device).split(max(room, 256))
        parts = [summed_out(target.select(rows), state.select(rows), plan, wanted) for rows in chunks]
        return torch.cat([part[0] for part in parts]), {
            n: torch.cat([part[1][n] for part in parts]) for n in parts[0][1]
        }
    if not plan.enumerated:
        return _closed_form(target, state, plan, wanted)
    counts = {name: int(mask.flatten(1).sum(1).max()) for name, mask in target.masks.items()}
    layers = [state.energy.spec.layers[name] for name in plan.enumerated]
    states = math.prod((layer.states or 1) ** counts.get(layer.name, layer.size) for layer in layers)
    each = min(states, max(1, room // state.rows))
    wide_target, wide = target.repeat(each), state.repeat(each)
    total = state.like.new_full((state.rows,), -math.inf, dtype=torch.float64)
    means: dict[str, Tensor] = {}
    for first in range(0, states, each):
        numbers = torch.arange(first, first + each, device=state.like.device)
        values, repeats = _listed(target, state, plan.enumerated, numbers % states)
        log_weight, given = _closed_form(wide_target, wide.replace(values), plan, wanted)
        log_weight = log_weight.view(state.rows, each).double().masked_fill(repeats | (numbers >= states), -1e300)
        before, total = total, torch.logaddexp(total, log_weight.logsumexp(1))
        for name, mean in given.items():
            mean = mean.expand(wide.rows, *mean.shape[1:]).unflatten(0, (state.rows, each))
            part = (align((log_weight - total[:, None]).exp().to(mean.dtype), mean) * mean).sum(1)
            means[name] = part + align((before - total).exp().to(mean.dtype), part) * means[name] if first else part
    return total, means


def independent_draws(target: Target, state: State, count: int, generator: torch.Generator) -> State | None:
    """That many exact draws for each row, if the states to list are few; else None."""
    plan = affordable(target, state.rows, _DRAWING)
    if plan is None or plan.log_states > 20 or not target.masks.keys().isdisjoint(plan.enumerated):
        return None
    precise, units = in_double(state) if plan.gaussian else state, [state.unit(name) for name in plan.enumerated]
    many, drawn = target.repeat(count), precise.repeat(count)
    if units:
        numbers = torch.arange(round(2**plan.log_states), device=state.like.device)
        weights = []
        for some in numbers.split(max(1, int(_CHUNK / _state_cost(target.layout, plan) / state.rows))):
            listed = precise.repeat(len(some)).replace(_listed(target, precise, plan.enumerated, some)[0])
            weights.append(_closed_form(target.repeat(len(some)), listed, plan, ())[0].view(state.rows, -1))
        chances = torch.cat(weights, 1).double().softmax(1)
        if chances.isnan().any():
            return None
        picked = torch.multinomial(chances, count, replacement=True, generator=generator).flatten()
        drawn = drawn.replace(_listed(target, precise.with_rows({}, 1), plan.enumerated, picked)[0])
    if plan.gaussian:
        features = JointGaussian(many, drawn, plan.gaussian).features(generator)
        values = {name: drawn.unit(name).value(feature) for name, feature in features.items()}
        drawn = drawn.replace(
            {n: torch.where(many.masks[n], x, drawn[n]) if n in many.masks else x for n, x in values.items()}
        )
    drawn = drawn.replace({name: many.conditional(drawn, name).draw(generator) for name in plan.summed})
    return state.with_rows({n: x.to(state.like) if x.is_floating_point() else x for n, x in drawn.items()}, drawn.rows)


def in_double(state: State) -> State:
    """The same state in float64, for sums whose differences matter."""
    base = state.energy.state({name: value.double() for name, value in state.params.items()}, state.like.double())
    return base.with_rows({n: v.double() if v.is_floating_point() else v for n, v in state.items()}, state.rows)


def why_not_exact(state: State, masks: Masks) -> str:
    layout = conditioned(state, masks)[0].layout
    plan = layout.elimination({name: int(mask.flatten(1).sum(1).max()) for name, mask in masks.items()})
    if plan:
        return f"that means listing 2^{plan.log_states:.0f} states of {', '.join(plan.enumerated)}"
    for name in layout.free:
        if not layout.summable(name):
            return layout.scheme(name).reason
    return f"{', '.join(layout.free)} depend on each other, and their states cannot be listed"
