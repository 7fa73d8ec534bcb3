"""The distribution being sampled: exp(-beta E / T - (1 - beta) E_reference) over the free layers and cells."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from energyql.energy.state import State, align, repeat_rows, row_sum
from energyql.energy.terms import scaled
from energyql.energy.units import Natural, Unit
from energyql.language.spec import Term
from energyql.planning.layout import Layout


class Conditional:
    """A layer's units, independent given the rest. Cells outside `free` keep their values."""

    def __init__(self, state: State, name: str, natural: Natural, free: Tensor | None) -> None:
        self.state, self.name, self.free, self.whole = state, name, free, natural
        self.unit: Unit = state.unit(name)
        # The first parameter has every row, so that a draw does.
        self.natural = (natural[0].expand(state.rows, *natural[0].shape[1:]), *natural[1:])
        if free is not None:
            self.unit, self.natural = self.unit.restrict(self.natural, free, state[name])

    def _or_held(self, new: Tensor, held: Tensor) -> Tensor:
        return new if self.free is None else torch.where(align(self.free, new), new, held)

    def draw(self, generator: torch.Generator) -> Tensor:
        return self._or_held(self.unit.draw(self.natural, generator), self.state[self.name])

    def mode(self) -> Tensor:
        return self._or_held(self.unit.mode(self.natural, self.state[self.name]), self.state[self.name])

    def mean(self) -> Tensor:
        mean = self.unit.mean(self.natural)
        return mean if self.free is None else self._or_held(mean, self.state.feature(self.name))

    def log_normaliser(self) -> Tensor:
        """[rows]: the log of the weight summed over the free cells, with that of the held ones."""
        summed = self.unit.log_normaliser(self.natural)
        if self.free is not None:
            summed = self._or_held(summed, self.unit.log_weight(self.whole, self.state.feature(self.name)))
        return row_sum(summed)


@dataclass(frozen=True, eq=False)
class Target:
    layout: Layout
    # For partly observed layers: True at the free cells, [rows, shape].
    masks: Mapping[str, Tensor] = field(default_factory=dict)
    # At 0, kernels go downhill instead of drawing.
    temperature: float = 1.0
    # How far along the path from the reference: one number, or one a row.
    beta: float | Tensor = 1.0
    # A factorised distribution over the free layers, with one row or one a chain.
    reference: Mapping[str, Natural] | None = None
    # Whether kernels may still tune their step sizes.
    adapt: bool = False

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def coldness(self) -> float:
        return 1 / self.temperature if self.temperature else 1.0

    @property
    def weight(self) -> float | Tensor:
        """On E."""
        return self.beta * self.coldness

    def at(self, beta: float | Tensor) -> "Target":
        return replace(self, beta=beta)

    def repeat(self, times: int) -> "Target":
        """To go with `State.repeat`."""
        return self if times == 1 else self._with_rows(lambda value: repeat_rows(value, times))

    def select(self, index: Tensor) -> "Target":
        """To go with `State.select`."""
        return self._with_rows(lambda value: value[index])

    def _with_rows(self, change: Callable[[Tensor], Tensor]) -> "Target":
        def spread(value: Tensor) -> Tensor:
            return value if len(value) == 1 else change(value)

        masks = {name: change(mask) for name, mask in self.masks.items()}
        reference = self.reference and {name: tuple(map(spread, eta)) for name, eta in self.reference.items()}
        beta = spread(self.beta) if isinstance(self.beta, Tensor) else self.beta
        return replace(self, masks=masks, reference=reference, beta=beta)

    def tempered(self, name: str, natural: Natural) -> Natural:
        if self.reference is None or name not in self.reference:
            return tuple(scaled(eta, self.weight) for eta in natural)
        pairs = zip(natural, self.reference[name], strict=True)
        return tuple(base + scaled(scaled(eta, self.coldness) - base, self.beta) for eta, base in pairs)

    def natural(self, state: State, name: str, sites: Tensor | None = None, skip: Collection[Term] = ()) -> Natural:
        """The layer's natural parameters given the rest, before tempering."""
        unit = state.unit(name)
        natural = unit.natural()
        for term in self.layout.touching[name]:
            if term not in skip:
                natural = unit.tilt(natural, *state.energy.terms[term].tilt(state, name, sites))
        return natural

    def conditional(self, state: State, name: str, sites: Tensor | None = None) -> Conditional:
        """Of the units at `sites`, which no term joins; by default of all."""
        mask = self.masks.get(name)
        free = sites if mask is None else mask if sites is None else mask & sites
        return Conditional(state, name, self.tempered(name, self.natural(state, name, sites)), free)

    def potential(self, state: State, summed: Collection[str] = (), near: Collection[str] | None = None) -> Tensor:
        """[rows]: minus the log of the unnormalised density, with some independent layers summed out.

        `near` keeps only the parts that depend on those layers.
        """
        own = state.like.new_zeros(state.rows)
        for name in self.layout.modelled if near is None else near:
            if name in summed:
                own = own - self.conditional(state, name).log_normaliser()
            elif self.reference is not None or self.layout.spec.layers[name].unit != "real":
                unit = state.unit(name)
                own = own - row_sum(unit.log_weight(self.tempered(name, unit.natural()), state.feature(name)))
        return own + scaled(self.interaction(state, summed, near), self.weight)

    def interaction(self, state: State, summed: Collection[str] = (), near: Collection[str] | None = None) -> Tensor:
        """[rows]: the terms' energy, less what summed layers take up."""
        total = state.like.new_zeros(state.rows)
        for source in self.layout.terms:
            term = state.energy.terms[source]
            if near is None or not term.layers.isdisjoint(near):
                inside = term.layers.intersection(summed)
                part = term.remainder(state, min(inside)) if inside else term.energy(state)
                total = total if part is None else total + part
        return total

    def gap(self, state: State) -> Tensor:
        """[rows] in float64: E / T - E_reference, the slope of the potential in beta."""
        total = self.interaction(state).double() * self.coldness
        for name in self.layout.modelled:
            unit, base = state.unit(name), (self.reference or {}).get(name)
            excess = tuple(scaled(eta, self.coldness) for eta in unit.natural())
            excess = excess if base is None else tuple(map(torch.sub, excess, base))
            total = total - row_sum(unit.log_weight(excess, state.feature(name), counting=False).double())
        return total


def completed(state: State) -> State:
    """The state with a placeholder for each modelled layer that it lacks."""
    blanks = {name: state.unit(name).blank() for name in state.energy.spec.modelled if name not in state}
    return state.replace({name: repeat_rows(blank, state.rows) for name, blank in blanks.items()})


def conditioned(
    state: State, masks: Mapping[str, Tensor], temperature: float = 1.0, keep: Collection[str] = ()
) -> tuple[Target, State]:
    """The target over all that a state leaves out: whole layers, and the cells that `masks` mark.

    Directed children that sum to one are left out of it, unless they are to be kept.
    """
    absent = [name for name in state.energy.spec.modelled if name not in state]
    layout = state.energy.structure.layout([*absent, *masks], set(absent).difference(keep) if temperature == 1 else ())
    return Target(layout, masks, temperature), completed(state)


def without(state: State, masks: Mapping[str, Tensor], names: Collection[str]) -> tuple[State, dict[str, Tensor]]:
    """The same data with those layers left out."""
    rest = state.with_rows({name: state[name] for name in state if name not in names}, state.rows)
    return rest, {name: mask for name, mask in masks.items() if name not in names}
