"""Checking a layer's declaration."""

from collections.abc import Mapping
from dataclasses import replace

from energyql.errors import suggest
from energyql.language import expr
from energyql.language.expr import Shape
from energyql.language.scope import Scope, at, spelled, split_arguments
from energyql.language.spec import Layer, Place, Spec, UnitKind
from energyql.language.syntax import Mistake, Node

LAYER_OPTIONS = ("range", "bias", "missing", "columns")
_FAMILIAR = {"bernoulli": "binary", "normal": "gaussian", "ising": "spin", "potts": "categorical", "relu": "rectified"}
_USAGE = {
    "categorical": 'categorical(K) or categorical("a", "b")',
    "binomial": "binomial(N)",
    "multinomial": "multinomial(N)",
    "real": "real or real(low, high)",
}


def check_layer(
    node: Node, options: Node | None, place: Place, scope: Scope, spec: Spec, units: Mapping[str, UnitKind]
) -> Layer:
    role, name, kind, shape = node.children
    unit, arguments = kind.children
    if unit not in units:
        raise Mistake(unit, f"unknown unit '{unit}'{suggest(_FAMILIAR.get(unit.lower(), unit), units)}")
    layer = Layer(str(name), str(role), str(unit), units[unit], scope.shape(shape) if shape else (1,), place)
    layer = _with_arguments(layer, split_arguments(arguments, (), f"'{unit}'")[0], kind, scope, spec)
    with at(kind):
        expr.check_size(layer.feature_shape)
    return _with_options(layer, options, scope)


def _with_arguments(layer: Layer, args: list[Node], where: Node, scope: Scope, spec: Spec) -> Layer:
    match layer.unit, args:
        case "binary" | "spin", []:
            return replace(layer, states=2)
        case "categorical", [first, *_] if first.data == "string":
            labels = tuple(scope.text(arg, "a label") for arg in args)
            if len(set(labels)) < len(labels) or len(labels) < 2:
                raise Mistake(where, "a categorical unit needs two or more different labels")
            return replace(layer, states=len(labels), labels=labels)
        case "categorical", [count]:
            return replace(layer, states=scope.integer(count, "the number of categories", least=2))
        case "binomial", [count]:
            return replace(layer, states=1 + scope.integer(count, "the number of trials", least=1))
        case "multinomial", [count] if (name := spelled(count)) in spec.layers:
            if spec.layers[name].role != "input" or spec.layers[name].feature.size != 1:
                raise Mistake(count, f"the total '{name}' must be a number or an input layer of one unit")
            return replace(layer, total=name)
        case "multinomial", [count]:
            return replace(layer, total=scope.integer(count, "the total", least=1))
        case "real", [low, high]:
            bounds = scope.number(low, "a bound"), scope.number(high, "a bound")
            if bounds[0] >= bounds[1]:
                raise Mistake(low, "the lower bound must be below the upper one")
            if max(map(abs, bounds)) > 1e18:
                raise Mistake(low, "bounds must lie within 1e18 of zero; for none, write real")
            return replace(layer, bounds=bounds)
        case unit, [] if unit == "real" or unit not in _USAGE:
            return layer
        case unit, _ if unit in _USAGE:
            raise Mistake(where, f"write {_USAGE[unit]}")
    raise Mistake(where, f"'{layer.unit}' takes no arguments; a shape goes in square brackets, as in {layer.unit}[10]")


def _with_options(layer: Layer, options: Node | None, scope: Scope) -> Layer:
    _, named = split_arguments(options, LAYER_OPTIONS, "a layer")
    for key, value in named.items():
        if key != "bias" and layer.role == "hidden":
            raise Mistake(value, f"'{key}' describes data, and a hidden layer has none")
        if key == "bias":
            layer = replace(layer, bias=scope.choice(value, "bias", ("unit", "channel", "none")))
        elif key == "missing":
            if scope.choice(value, "way to treat missing cells", ("marginalize", "drop")) == "drop":
                if layer.role == "input" or layer.total is not None or (layer.unit == "real" and not layer.bounds):
                    raise Mistake(value, "missing=drop needs a visible layer whose units each have a density alone")
                layer = replace(layer, presence=f"{layer.name}.present")
        elif key == "range":
            ends = scope.constant(value, "a range")
            if ends.shape != (2,) or ends[0] >= ends[1]:
                raise Mistake(value, "a range is [low, high], with low below high")
            if layer.kind.discrete and layer.unit not in ("binary", "spin"):
                raise Mistake(value, f"{layer.unit} data are whole numbers, and take no range")
            layer = replace(layer, range=(float(ends[0]), float(ends[1])))
        else:
            names = tuple(
                scope.text(item, "a column") for item in (value.children if value.data == "list" else [value])
            )
            if len(names) != layer.size or len(set(names)) < len(names):
                raise Mistake(value, f"'{layer.name}' needs {layer.size} different columns, one for each unit")
            layer = replace(layer, columns=names)
    return layer


def parameter_shapes(layer: Layer) -> dict[str, Shape]:
    """The layer's own parameters, by their short names."""
    if layer.role == "input" and not layer.kind.standardised:
        return {}
    shape = layer.shape[:1] if layer.bias == "channel" else layer.shape
    shape = (2,) * layer.kind.two_sided + shape + (layer.width,) * layer.categorical
    return {name: shape for name in layer.kind.parameters if layer.bias != "none" or name not in ("bias", "mean")}
