"""Block Gibbs on a tape, for any units that it can draw under any terms that are affine in each layer."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.energy.state import State, align
from energyql.energy.target import Target
from energyql.energy.terms import scaled
from energyql.language import expr
from energyql.language.expr import Expr, ShapeError
from energyql.language.spec import Coupling, Layer
from energyql.ops.assembler import LANES
from energyql.ops.program import Program, assemble
from energyql.planning import symbolic
from energyql.planning.derivative import in_order
from energyql.planning.layout import Layout
from energyql.planning.symbolic import GIVEN, STATE, given, minus, plus, times
from energyql.sampling.taped import loaded
from energyql.sampling.tuned import TunedGibbs

# Above this, LAPACK's Cholesky is as quick as a tape's.
_LARGEST_JOINT = 128


def can_tile(layout: Layout, joint: bool = False, colours: int = 0) -> bool:
    """Whether a tape can draw each free layer: all at once, as a `joint` Gaussian, or in at most that many colours."""

    def drawable(name: str) -> bool:
        layer, scheme, bent = layout.spec.layers[name], layout.scheme(name), layout.curved((name,))
        if scheme.order == "joint":
            return joint and layer.unit == "gaussian" and layer.size <= _LARGEST_JOINT
        if layer.switch and scheme.colours is not None:
            return bool(scheme.colours.max() < colours) and all(isinstance(term, Coupling) for term in bent)
        return layer.unit in symbolic.UNITS and not bent

    gibbs = all(block.kernel == "gibbs" for block in layout.blocks)
    return bool(layout.free) and gibbs and all(map(drawable, layout.free))


def counts_are_few(layout: Layout, values: Mapping[str, Any]) -> bool:
    """A tape draws a multinomial one count at a time; torch's time does not grow with the total."""
    layers = [layer for layer in map(layout.spec.layers.__getitem__, layout.free) if layer.total]
    totals = (values[layer.total].max() if isinstance(layer.total, str) else layer.total or 0 for layer in layers)
    return all(total <= 1000 + 4 * layer.size for layer, total in zip(layers, totals, strict=True))


def invariants(roots: Sequence[Expr]) -> list[Expr]:
    """What a sweep reads that no sweep changes, to be computed before the first."""
    changing = in_order(roots, lambda x: STATE in x.layers)
    return [arg for x in changing for arg in x.args if arg.args and arg.layers and STATE not in arg.layers]


def moves(program: Program, sources: Sequence[Expr], targets: Sequence[Expr] | None = None) -> Any:
    """To those leaves, or else to the columns of a table, one after another."""
    from energyql.ops.rounds import MOVE

    sizes = [x.size for x in sources]
    places = np.cumsum([0, *sizes[:-1]]) if targets is None else [program.places[x] for x in targets]
    return np.array([(program.places[x], at, x.size) for x, at in zip(sources, places, strict=False)], MOVE)


class _Sweeps(NamedTuple):
    program: Program
    route: Any


def _assembled(layout: Layout, layers: list[Layer], masked: frozenset[str], annealed: bool) -> _Sweeps | None:
    """`annealed` adds a reference, a beta for each sweep, and the fall in `Target.gap` that each sweep brings."""
    from energyql.ops.rounds import STILL

    names, beta = [layer.name for layer in layers], expr.leaf("feature", STATE, ())
    terms, old = (
        symbolic.Terms(layout.spec, layout.curved(tuple(names)), names),
        [expr.leaf("feature", STATE, n.feature_shape) for n in layers],
    )
    features, falls = dict(zip(names, old, strict=True)), []
    for layer, before in zip(layers, old, strict=True):
        natural = terms.conditional(layer, symbolic.given_natural(layer, "natural"), features, given("coldness"))
        joint = layout.scheme(layer.name).order == "joint"
        if layer.name in masked and (joint or layer.total):
            return None
        if annealed:
            reference = symbolic.given_natural(layer, "reference")
            reference = symbolic.as_joint(layer, reference) if joint else reference
            excess = tuple(map(minus, natural, reference))
            natural = tuple(plus(times(eta, beta), base) for eta, base in zip(excess, reference, strict=True))
        drawn = terms.draw(layer, natural, features, before)
        if layer.name in masked:
            drawn = symbolic.choice(given(f"free/{layer.name}", *layer.feature_shape), drawn, before)
        features[layer.name] = drawn
        if annealed:
            falls.append(expr.reduce("sum", minus(*(symbolic.log_weight(layer, excess, x) for x in (drawn, before)))))
    new, fall = list(features.values()), [plus(*falls)] * annealed
    first = [symbolic.feature_of(layer, given(f"value/{layer.name}", *layer.shape)) for layer in layers]
    last = [symbolic.value_of(layer, x) for layer, x in zip(layers, old, strict=True)]
    program = assemble([first + invariants(new + fall), new + fall, last], [*old, beta], {STATE, GIVEN})
    if program is None:
        return None
    start, sweep, end = program.ends
    route = STILL._replace(start=start, sweep=sweep, end=end, results=moves(program, last))
    route = route._replace(first=moves(program, first, old), again=moves(program, new, old))
    route = route._replace(beta=program.places[beta], fall=program.places[fall[0]]) if annealed else route
    return _Sweeps(program, route)


class TiledGibbs(TunedGibbs):
    def __init__(self, layout: Layout) -> None:
        names = tuple(name for block in layout.blocks for name in block.layers)
        super().__init__(names, layout.curved(names))
        self.layout, self.kinds = layout, [layout.spec.layers[name] for name in names]
        self._programs: dict[tuple[frozenset[str], bool], _Sweeps | None] = {}

    def sweeps(self, masks: Mapping[str, Tensor], annealed: bool) -> _Sweeps | None:
        key = frozenset(masks), annealed
        if key not in self._programs:
            self._programs[key] = None
            with contextlib.suppress(ShapeError):
                self._programs[key] = _assembled(self.layout, self.kinds, *key)
        return self._programs[key]

    def advance(
        self, target: Target, state: State, generator: torch.Generator, betas: Tensor, falls: Any, steps: int
    ) -> State:
        from energyql.ops import rounds

        annealed = bool(len(falls)) or target.reference is not None or betas.numel() > 1 or float(betas) != 1
        found, values = self.sweeps(target.masks, annealed), {"coldness": state.like.new_tensor([target.coldness])}
        assert found
        for name in self.layers:
            natural = [scaled(eta, target.coldness) for eta in target.natural(state, name, skip=self.inner)]
            values |= {f"natural/{name}/{number}": eta for number, eta in enumerate(natural)}
            if annealed:
                reference = (
                    target.reference[name] if target.reference else [torch.zeros_like(eta[:1]) for eta in natural]
                )
                values |= {f"reference/{name}/{number}": eta for number, eta in enumerate(reference)}
            if name in target.masks:
                values[f"free/{name}"] = align(target.masks[name], natural[0]).expand(-1, *natural[0].shape[1:])
            values[f"value/{name}"] = state[name].float()
        padded, sizes = -(-state.rows // LANES) * LANES, [layer.size for layer in self.kinds]
        rows = rounds.NO_ROWS._replace(
            index=np.zeros((1, state.rows), np.int64),
            out=np.empty((state.rows, sum(sizes)), np.float32),
            betas=betas.numpy().take(np.arange(padded).clip(max=betas.shape[1] - 1), 1),
            falls=np.empty((len(falls), padded), np.float32),
        )
        program, work = found.program, found.program.work[0] + steps * found.program.work[1]
        tape, route = loaded(program, state, values), found.route._replace(steps=steps)
        rounds.rounds(tape, route, rows, program.memory, work, ops.new_key(generator))
        falls += rows.falls[:, : falls.shape[1]]
        drawn = {}
        for layer, part in zip(self.kinds, torch.from_numpy(rows.out).split(sizes, 1), strict=True):
            old = state[layer.name]
            new = (part.clamp(min=0) if layer.unit == "rectified" else part).to(old.dtype).reshape(old.shape)
            drawn[layer.name] = torch.where(target.masks[layer.name], new, old) if layer.name in target.masks else new
        return state.replace(drawn)


def tiled_kernel(target: Target, state: State) -> TiledGibbs | None:
    """One compiled kernel for the whole sweep. A single block is one draw, which torch makes as quickly."""
    layout = target.layout
    if "tiled" not in layout.derived:
        layout.derived["tiled"] = (
            TiledGibbs(layout) if can_tile(layout, joint=True) and len(layout.blocks) > 1 else None
        )
    kernel: TiledGibbs | None = layout.derived["tiled"]
    return kernel if kernel and counts_are_few(layout, state) and kernel.sweeps(target.masks, True) else None
