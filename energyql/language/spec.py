"""A checked model, as plain data."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from energyql.errors import CompileError, Diagnostic
from energyql.language import expr
from energyql.language.expr import Array, Expr, Shape


class Place(NamedTuple):
    line: int
    column: int


@dataclass(frozen=True)
class UnitKind:
    """What the compiler knows of a unit without torch."""

    parameters: tuple[str, ...] = ("bias",)
    discrete: bool = True
    # Couplings see (x - mean) / scale.
    standardised: bool = False
    # The own energy is quadratic, so a quadratic term keeps the conditional in the unit's family.
    quadratic: bool = False
    # Parameters have a leading axis of two: for x > 0 and for x < 0.
    two_sided: bool = False


_SCALED = UnitKind(("mean", "log_scale"), discrete=False, standardised=True, quadratic=True)
UNITS = {
    "binary": UnitKind(),
    "spin": UnitKind(),
    "categorical": UnitKind(),
    "binomial": UnitKind(),
    "poisson": UnitKind(),
    "multinomial": UnitKind(),
    "gaussian": _SCALED,
    "rectified": _SCALED,
    "drelu": UnitKind(("bias", "log_gain"), discrete=False, quadratic=True, two_sided=True),
    "real": UnitKind((), discrete=False, quadratic=True),
}


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    role: str
    unit: str
    kind: UnitKind
    shape: Shape
    place: Place
    # How many values a unit takes, where that is finite and units are independent.
    states: int | None = None
    labels: tuple[str, ...] = ()
    # A multinomial's count: a number, or an input layer's name.
    total: int | str | None = None
    bounds: tuple[float, float] | None = None
    range: tuple[float, float] | None = None
    bias: str = "unit"
    columns: tuple[str, ...] = ()
    # Under `missing=drop`: the input that the checker adds, which is 1 at the cells that a row has.
    presence: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def categorical(self) -> bool:
        return self.unit == "categorical"

    @property
    def units(self) -> str:
        """As a declaration has them, such as `categorical(3)[10]`."""
        given = self.bounds or (self.total,) if self.bounds or self.total else ()
        given = (
            (self.states - (self.unit == "binomial"),) if self.states and self.unit not in ("binary", "spin") else given
        )
        arguments = (
            f"({', '.join(value if isinstance(value, str) else f'{value:g}' for value in given if value is not None)})"
        )
        return self.unit + arguments * bool(given) + expr.show(self.shape) * (self.shape != (1,))

    @property
    def switch(self) -> bool:
        """Whether every function of one unit is affine in its features."""
        return self.unit in ("binary", "spin", "categorical")

    @property
    def normal(self) -> bool:
        """Whether a quadratic energy makes the layer jointly Gaussian."""
        return self.unit == "gaussian" or (self.unit == "real" and self.bounds is None)

    @property
    def width(self) -> int:
        """Features a unit."""
        return self.states if self.categorical and self.states else 1

    @property
    def feature_shape(self) -> Shape:
        return (*self.shape, self.width) if self.categorical else self.shape

    @property
    def feature(self) -> Expr:
        return expr.leaf("feature", self.name, self.feature_shape)


@dataclass(frozen=True)
class Normal:
    std: float


@dataclass(frozen=True, eq=False)
class Param:
    name: str
    shape: Shape
    place: Place
    # None is zero for a layer's or a net's parameter, and small noise for any other.
    init: Expr | Normal | None = None
    learn: bool = True
    l1: float = 0.0
    l2: float = 0.0
    layer: str | None = None
    net: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Term:
    """Something that adds to E."""

    text: str
    place: Place

    @property
    def layers(self) -> frozenset[str]:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"`{self.text}` (line {self.place.line})"


@dataclass(frozen=True, eq=False, kw_only=True)
class Formula(Term):
    """Adds the sum of the elements of `summand`."""

    summand: Expr

    @property
    def layers(self) -> frozenset[str]:
        return self.summand.layers


@dataclass(frozen=True, eq=False, kw_only=True)
class Coupling(Term):
    """A term that is bilinear in two ends, each affine in one layer."""

    name: str
    kind: str
    a: Expr
    b: Expr
    # As the energy uses it: symmetrised, tied or factorised.
    weight: Expr
    # The end that a directed coupling draws.
    child: str | None = None
    stride: int = 1
    padding: int = 0
    # For `edges`: unit indices [edges, 2], one weight an edge, and the features that a unit has.
    pairs: Array | None = None
    width: int = 1

    @property
    def layers(self) -> frozenset[str]:
        return self.a.layers | self.b.layers

    @property
    def ends(self) -> tuple[str, str]:
        return min(self.a.layers), min(self.b.layers)

    @property
    def plain(self) -> bool:
        """Whether both ends are layers, not views of them."""
        return self.a.op == self.b.op == "feature"


@dataclass(frozen=True)
class Penalty:
    summand: Expr
    on_chains: bool = False


@dataclass
class Spec:
    source: str
    filename: str
    # The consts that the caller supplied.
    consts: dict[str, Array] = field(default_factory=dict)
    layers: dict[str, Layer] = field(default_factory=dict)
    params: dict[str, Param] = field(default_factory=dict)
    terms: list[Term] = field(default_factory=list)
    # Each coupling's weight by name, in its documented shape.
    weights: dict[str, Expr] = field(default_factory=dict)
    # Every name's meaning, and where it is declared.
    values: dict[str, Expr] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    # Each net that is called: a pipeline's first argument, or None for one from Python.
    nets: dict[str, Expr | None] = field(default_factory=dict)
    # What `infer` can read besides layers: lets, named terms and the stages of nets.
    readouts: dict[str, Expr] = field(default_factory=dict)
    penalties: list[Penalty] = field(default_factory=list)
    kernels: dict[str, tuple[str, Place]] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)
    train_place: Place = Place(1, 1)  # noqa: RUF009 - a tuple

    def named(self, *roles: str) -> tuple[str, ...]:
        return tuple(name for name, layer in self.layers.items() if layer.role in roles)

    @property
    def modelled(self) -> tuple[str, ...]:
        return self.named("visible", "hidden")

    @property
    def observed(self) -> tuple[str, ...]:
        """The layers that the user's data holds."""
        implied = {self.train.get("noise"), *(layer.presence for layer in self.layers.values())}
        return tuple(name for name in self.named("visible", "input") if name not in implied)

    def same_model(self, other: "Spec") -> bool:
        consts = self.consts.keys() == other.consts.keys()
        return (
            self.source == other.source
            and consts
            and all(np.array_equal(v, other.consts[k]) for k, v in self.consts.items())
        )

    def error(self, *mistakes: tuple[Place, str]) -> CompileError:
        return CompileError((Diagnostic(*place, message) for place, message in mistakes), self.source, self.filename)
