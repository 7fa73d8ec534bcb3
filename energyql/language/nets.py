"""Networks. A pipeline unfolds into ordinary expressions when it is called, so the planner reads through it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from energyql.errors import suggest
from energyql.language import expr, limits
from energyql.language.expr import Expr, Shape, ShapeError, show
from energyql.language.scope import Scope, split_arguments
from energyql.language.spec import Normal, Spec
from energyql.language.syntax import Mistake, Node

ACTIVATIONS = ("silu", "relu", "tanh", "sigmoid", "softplus", "sin")
# Each stage's arguments, with their defaults. One without a default must be given.
STAGES: dict[str, dict[str, int | None]] = {
    "linear": {"size": None},
    "conv": {"channels": None, "k": None, "stride": 1, "padding": 0},
    "pool": {"k": 2},
    "flatten": {},
    "layernorm": {},
    "residual": {},
    **{name: {} for name in ACTIVATIONS},
}
_NORM_EPSILON = 1e-5

# Declares a parameter of the net from its short name, shape and starting value; a second call finds the first's.
Declare = Callable[[str, Shape, Expr | Normal | None], Expr]


class Supplied(Protocol):
    """A net from Python."""

    @property
    def learns(self) -> Mapping[str, tuple[Shape, bool]]:
        """Each parameter's shape, and whether it is learned."""

    def unfold(self, params: Mapping[str, Expr], args: Sequence[Expr]) -> dict[str, Expr]:
        """The output, under the empty name, and whatever else can be read out."""


@dataclass(frozen=True)
class Stage:
    kind: str
    sizes: dict[str, int]
    inner: list["Stage"]


def read_pipeline(node: Node, scope: Scope) -> list[Stage]:
    return [_read_stage(child, scope) for child in node.children]


def _read_stage(node: Node, scope: Scope) -> Stage:
    if node.data == "residual":
        return Stage("residual", {}, read_pipeline(node.children[0], scope))
    kind, arguments = node.children
    if kind not in STAGES:
        raise Mistake(kind, f"unknown stage '{kind}'{suggest(kind, STAGES)}")
    defaults = STAGES[kind]
    positional, named = split_arguments(arguments, tuple(defaults), kind)
    given = dict(zip(defaults, positional, strict=False))
    sizes = {key: scope.integer(value, key, least=int(key != "padding")) for key, value in (given | named).items()}
    sizes = {key: value for key, value in defaults.items() if value is not None} | sizes
    if len(positional) > len(defaults) or given.keys() & named.keys() or len(sizes) < len(defaults):
        usage = ", ".join(key if value is None else f"{key}={value}" for key, value in defaults.items())
        raise Mistake(node, f"write {kind}({usage})" if usage else f"'{kind}' takes no arguments")
    return Stage(str(kind), sizes, [])


def linear(x: Expr, weight: Expr, bias: Expr | None) -> Expr:
    """On the last axis, with torch's [outputs, inputs] weight."""
    lead = list(range(len(x.shape) - 1))
    if x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(f"a linear stage for {weight.shape[1]} inputs cannot take shape {show(x.shape)}")
    product = expr.einsum([(x, [*lead, "in"]), (weight, ["out", "in"])], [*lead, "out"])
    return product if bias is None else expr.apply("add", product, bias)


def convolution(x: Expr, weight: Expr, bias: Expr | None, stride: int, padding: int) -> Expr:
    product = expr.conv(x, weight, stride, padding)
    return product if bias is None else expr.apply("add", product, _by_channel(bias, x))


def _by_channel(value: Expr, like: Expr) -> Expr:
    return expr.reshape(value, [value.size, *[1] * (len(like.shape) - 1)])


def _check_channels(x: Expr, stage: str) -> None:
    if len(x.shape) not in (2, 3):
        raise ShapeError(f"{stage} needs [channels, length] or [channels, height, width], not {show(x.shape)}")


def pool(x: Expr, k: int) -> Expr:
    """The mean of each window. Sites that fill no whole window are left out, as in torch."""
    _check_channels(x, "pool")
    extent = [n // k for n in x.shape[1:]]
    if min(extent) < 1:
        raise ShapeError(f"a window of {k} does not fit in shape {show(x.shape)}")
    whole = expr.take(x, expr.positions(x)[(slice(None), *(slice(n * k) for n in extent))])
    windows = expr.reshape(whole, [x.shape[0], *(size for n in extent for size in (n, k))])
    return expr.scale(expr.reduce("sum", windows, range(2, len(windows.shape), 2)), k ** -len(extent))


def _normalised(x: Expr) -> Expr:
    centred = expr.apply("sub", x, expr.scale(expr.reduce("sum", x), 1 / x.size))
    variance = expr.scale(expr.reduce("sum", expr.apply("mul", centred, centred)), 1 / x.size)
    return expr.apply("div", centred, expr.apply("sqrt", expr.apply("add", variance, expr.const(_NORM_EPSILON))))


def _joined(args: Sequence[Expr], images: bool) -> Expr:
    """Several arguments as one: a vector, or an image with a constant channel for each number that is no image."""
    first = args[0]
    if len(args) == 1:
        return first if first.shape else expr.reshape(first, [1])
    if not images:
        return expr.concat([expr.reshape(arg, [-1]) for arg in args], 0)
    _check_channels(first, "conv")
    extent = first.shape[1:]
    planes = [a if a.shape[1:] == extent else expr.broadcast(_by_channel(a, first), (a.size, *extent)) for a in args]
    return expr.concat(planes, 0)


class Pipeline:
    def __init__(self, name: str, stages: list[Stage], declare: Declare, spec: Spec) -> None:
        self.name, self.stages, self.declare, self.spec = name, stages, declare, spec

    def __call__(self, args: Sequence[Expr]) -> dict[str, Expr]:
        images = self.stages[0].kind in ("conv", "pool") or any(s.kind == "conv" for s in self.stages[0].inner)
        x = _joined(args, images)
        first = self.spec.nets.setdefault(self.name, x)
        if first is not None and first.shape != x.shape:
            raise ShapeError(f"'{self.name}' was first called on shape {show(first.shape)}, not {show(x.shape)}")
        # The first fit sets these two, so that the stages see unscaled data at about unit size.
        shape = (x.shape[0], *[1] * (len(x.shape) - 1)) if images else x.shape
        shift, log_scale = (self.declare(short, shape, None) for short in ("shift", "log_scale"))
        x = expr.apply("mul", expr.apply("sub", x, shift), expr.apply("exp", expr.apply("neg", log_scale)))
        found: dict[str, Expr] = {}
        found[""] = self._through(self.stages, x, "", found)
        return found

    def _through(self, stages: list[Stage], x: Expr, prefix: str, found: dict[str, Expr]) -> Expr:
        for number, stage in enumerate(stages):
            if x.depth > limits.NESTING:
                raise ShapeError(
                    f"at stage {prefix}{number}, '{self.name}' nests deeper than the limit of {limits.NESTING}"
                )
            try:
                x = found[f"{prefix}{number}"] = self._stage(stage, x, f"{prefix}{number}.", found)
            except ShapeError as error:
                raise ShapeError(f"in stage {prefix}{number} of '{self.name}', {error}") from None
        return x

    def _affine(self, path: str, shape: Shape) -> tuple[Expr, Expr]:
        spread = Normal(math.prod(shape[1:]) ** -0.5)
        return self.declare(f"{path}weight", shape, spread), self.declare(f"{path}bias", shape[:1], spread)

    def _stage(self, stage: Stage, x: Expr, path: str, found: dict[str, Expr]) -> Expr:
        sizes = stage.sizes
        match stage.kind:
            case "linear":
                return linear(x, *self._affine(path, (sizes["size"], x.shape[-1])))
            case "conv":
                _check_channels(x, "conv")
                shape = (sizes["channels"], x.shape[0], *[sizes["k"]] * (len(x.shape) - 1))
                return convolution(x, *self._affine(path, shape), sizes["stride"], sizes["padding"])
            case "pool":
                return pool(x, sizes["k"])
            case "flatten":
                return expr.reshape(x, [-1])
            case "layernorm":
                gain = self.declare(f"{path}weight", x.shape, expr.broadcast(expr.const(1), x.shape))
                bias = self.declare(f"{path}bias", x.shape, Normal(0))
                return expr.apply("add", expr.apply("mul", _normalised(x), gain), bias)
            case "residual":
                change = self._through(stage.inner, x, path, found)
                if change.shape != x.shape:
                    raise ShapeError(f"residual must keep the shape {show(x.shape)}, but gives {show(change.shape)}")
                return expr.apply("add", x, change)
        return expr.apply(stage.kind, x)
