"""Finding separated modes, and a mixture of factorised distributions that covers them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from energyql.energy.state import State, row_sum
from energyql.energy.target import Conditional, Target
from energyql.energy.units import Moments, Natural
from energyql.sampling.sweep import Sweep, draw_factorised

MOST_MODES = 32
_MOST_STRAYS = 7
_SNAPSHOTS = 8
# Moments count as this many observations at most, so that a reference rules nothing out.
_CONFIDENCE = 200


@dataclass(frozen=True)
class Mixture:
    """Factorised distributions over the free layers: [components, shape] for each natural parameter."""

    naturals: Mapping[str, Natural]

    def __len__(self) -> int:
        return len(next(iter(self.naturals.values()))[0])

    def select(self, index: Tensor) -> "Mixture":
        return Mixture({name: tuple(eta[index] for eta in natural) for name, natural in self.naturals.items()})

    def assigned(self, target: Target, component: Tensor) -> Target:
        """The target with one component as each row's reference."""
        return replace(target, reference=self.naturals if len(self) == 1 else self.select(component).naturals)

    def log_densities(self, target: Target, state: State) -> Tensor:
        """[rows, components], up to a term that the components share. All rows must observe the same things."""
        first = torch.zeros(len(self), dtype=torch.long, device=state.like.device)
        total = -log_mass(replace(target.select(first), reference=self.naturals), state.select(first))
        for name, natural in self.naturals.items():
            for eta, statistic in zip(natural, state.unit(name).statistics(state.feature(name)), strict=True):
                total = total + statistic.flatten(1).double() @ eta.flatten(1).double().T
        return total


def log_mass(target: Target, state: State) -> Tensor:
    """[rows] in float64: log Z at beta = 0."""
    assert target.reference is not None
    total = state.like.new_zeros(state.rows, dtype=torch.float64)
    for name in target.layout.modelled:
        if name in target.reference:
            natural = tuple(eta.double() for eta in target.reference[name])
            total = total + Conditional(state, name, natural, target.masks.get(name)).log_normaliser()
        elif (base := state.unit(name).log_base(state.feature(name).double())) is not None:
            total = total + row_sum(base)
    return total


def own_reference(target: Target, state: State) -> Mixture:
    return Mixture({name: state.unit(name).start() for name in target.layout.free})


def flat_features(target: Target, state: State) -> Tensor:
    return torch.cat([state.feature(name).flatten(1) for name in target.layout.free], 1)


def scattered(target: Target, state: State, generator: torch.Generator) -> State:
    """Chains started far and wide: under a field that runs from very negative to very positive, layer by layer."""
    reference = {}
    for name in target.layout.free:
        unit = state.unit(name)
        natural = unit.start()
        if unit.layer.states:
            natural = (torch.zeros_like(natural[0]),)
        sizes = (state.rows, *[1] * len(unit.layer.shape), *unit.layer.feature_shape[len(unit.layer.shape) :])
        noise = torch.randn(sizes, generator=generator, dtype=state.like.dtype, device=state.like.device)
        if unit.layer.unit in ("real", "drelu"):
            # In units of the layer's own width.
            low, high = unit.layer.bounds or (0, math.inf)
            noise = noise * (natural[1].sqrt() + 1 / (high - low))
        reference[name] = unit.tilt(natural, noise * (0.5 if unit.layer.unit == "poisson" else 3))
    return draw_factorised(replace(target, reference=reference), state, generator)


def started_from(target: Target, state: State, starts: Sequence[Mapping[str, Tensor]], sweep: Sweep) -> State:
    """Chains that take turns among sets of known states. Layers that a set lacks are drawn given it."""
    parts = []
    for rows, start in zip(torch.arange(state.rows).tensor_split(len(starts)), starts, strict=True):
        own, part = target.select(rows), state.select(rows)
        picked = torch.randperm(
            max(len(rows), len(next(iter(start.values())))), generator=sweep.generator, device=state.like.device
        )
        values = {name: value[picked[: len(rows)] % len(value)] for name, value in start.items()}
        parts.append(initialised(own, part, values, sweep.generator))
    return joined(parts)


def initialised(target: Target, state: State, values: Mapping[str, Tensor], generator: torch.Generator) -> State:
    """Chains at those values, where their cells are free. The other free layers are drawn given them."""
    known = {name: value for name, value in values.items() if name in target.layout.free}
    known |= {name: torch.where(mask, known[name], state[name]) for name, mask in target.masks.items() if name in known}
    rest = [name for name in target.layout.free if name not in known]
    state = draw_factorised(target, state.replace(known), generator, rest)
    if not known or not rest:
        return state
    layout = state.energy.structure.layout([*rest, *target.layout.barren], target.layout.barren)
    inner = replace(target, layout=layout, masks={name: mask for name, mask in target.masks.items() if name in rest})
    return Sweep(inner, state, generator).run(inner, state, 1)


def imputed(state: State, masks: Mapping[str, Tensor], generator: torch.Generator) -> State:
    """Data with its missing cells drawn from the layers' own energies, so that chains can start there."""
    draws = {
        name: Conditional(state, name, state.unit(name).start(), mask).draw(generator) for name, mask in masks.items()
    }
    return state.replace(draws)


def joined(parts: Sequence[State]) -> State:
    values = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return parts[0].with_rows(values, sum(part.rows for part in parts))


class Survey:
    """Each chain's moments over two windows of a short run."""

    def __init__(self, target: Target, state: State, sweep: Sweep, thin: int) -> None:
        self.target = target
        sums = torch.zeros(3, *flat_features(target, state).shape, dtype=torch.float64, device=state.like.device)
        for snapshot in range(2 * _SNAPSHOTS):
            state = sweep.run(target, state, thin)
            features = flat_features(target, state).double()
            sums[snapshot // _SNAPSHOTS] += features
            sums[2] += features.square()
        self.state, (self.early, self.late, squares) = state, sums / _SNAPSHOTS
        self.mean, self.square = (self.early + self.late) / 2, squares / 2

    def matched(self, mean: Tensor, square: Tensor, chains: Tensor) -> Mixture:
        layers = [self.state.unit(name) for name in self.target.layout.free]
        sizes, naturals = [unit.layer.feature.size for unit in layers], {}
        for unit, first, second in zip(layers, mean.split(sizes, 1), square.split(sizes, 1), strict=True):
            shape = (len(mean), *unit.layer.feature_shape)
            count = (chains * 2 * _SNAPSHOTS).clamp(max=_CONFIDENCE).reshape(-1, *[1] * (len(shape) - 1))
            # A reference that is too narrow has heavy-tailed weights; one that is too wide only needs more steps.
            moments = Moments(first.reshape(shape), 1.5 * (second - first.square()).clamp(min=0).reshape(shape), count)
            natural = unit.start() if unit.layer.bounds else unit.matching(moments)
            naturals[unit.layer.name] = tuple(eta.to(self.state.like.dtype).expand(shape) for eta in natural)
        return Mixture(naturals)

    def of_groups(self, groups: Sequence[Tensor]) -> Mixture:
        mean, square = (torch.stack([moment[group].mean(0) for group in groups]) for moment in (self.mean, self.square))
        return self.matched(mean, square, mean.new_tensor([len(group) for group in groups]))

    def of_rows(self, chains: int) -> Mixture:
        """One component for each run of that many chains."""
        mean, square = (moment.unflatten(0, (-1, chains)).mean(1) for moment in (self.mean, self.square))
        return self.matched(mean, square, mean.new_full((len(mean),), chains))

    def clusters(self, chains: Tensor) -> list[Tensor]:
        """Chains whose means differ by little more than one chain's do between the windows."""
        chains = chains.to(self.mean.device)
        wander = (self.early - self.late).square().sum(1).mean()
        spread = (self.mean - self.mean.mean(0)).square().sum(1).mean()
        # Among discrete units, modes differ by a whole unit at least; less than that is a rare flip.
        floor = 0.25 if any(self.state.unit(name).layer.states for name in self.target.layout.free) else 1e-9
        near = torch.cdist(self.mean[chains], self.mean[chains]).square() <= 2 * wander + 0.02 * spread + floor
        waiting, groups = torch.ones(len(chains), dtype=torch.bool, device=near.device), []
        while waiting.any():
            group = near[int(waiting.byte().argmax())] & waiting
            while not (grown := near[group].any(0) & waiting).equal(group):
                group = grown
            groups.append(chains[group])
            waiting = waiting & ~group
        return sorted(groups, key=len, reverse=True)

    def mixture(self, typical: int) -> tuple[Mixture, bool]:
        """A component for each mode. The first `typical` chains are near the target; the rest were scattered.

        Slow diffusion looks like countless modes. Then one broad component serves those and comes first, scouts that
        are far from it get their own, and the flag returned is set.
        """
        everyone = torch.arange(self.state.rows, device=self.mean.device)
        groups = self.clusters(everyone)
        if len(groups) <= min(MOST_MODES, self.state.rows // 5):
            return self.of_groups(groups), False
        fit = self.of_groups([everyone[:typical]]).log_densities(self.target, self.state)[:, 0]
        strays = everyone[fit < fit[:typical].min() - 2 * fit[:typical].std()]
        return self.of_groups(
            [everyone[:typical], *(self.clusters(strays)[:_MOST_STRAYS] if len(strays) else [])]
        ), True
