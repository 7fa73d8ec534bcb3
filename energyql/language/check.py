"""Text to Spec: each statement's names, shapes and options, with every mistake reported in one run."""

import functools
import graphlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from lark import Token

from energyql.errors import suggest
from energyql.language import expr, limits
from energyql.language.couplings import End, wire
from energyql.language.degree import degree
from energyql.language.expr import Expr, Shape, ShapeError, show
from energyql.language.functions import FUNCTIONS
from energyql.language.layers import check_layer, parameter_shapes
from energyql.language.nets import Pipeline, Supplied, read_pipeline
from energyql.language.scope import AlreadyReported, Scope, at, spelled, split_arguments
from energyql.language.settings import KERNELS, SETTINGS, SettingError
from energyql.language.spec import UNITS, Coupling, Formula, Layer, Normal, Param, Penalty, Place, Spec, UnitKind
from energyql.language.syntax import Mistake, Node, Statement, parse, statements

PARAM_OPTIONS = ("init", "learn", "l1", "l2")


def normalised(source: str, filename: str) -> str:
    if len(source) > limits.SOURCE_CHARACTERS:
        message = f"the model is longer than the limit of {limits.SOURCE_CHARACTERS:,} characters; pass data as consts"
        raise Spec("", filename).error((Place(1, 1), message))
    return source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def analyse(
    source: str,
    filename: str = "<string>",
    consts: Mapping[str, Any] | None = None,
    units: Mapping[str, UnitKind] | None = None,
    kernels: Collection[str] = (),
    nets: Mapping[str, Supplied] | None = None,
) -> tuple[Spec, list[tuple[Place, str]]]:
    """As much of the model as is right, and the mistakes. `units`, `kernels` and `nets` are the user's own."""
    spec, mistakes = Spec(normalised(source, filename), filename), list[tuple[Place, str]]()
    checker = _Checker(spec, dict(consts or {}), UNITS | dict(units or {}), (*KERNELS, *kernels), nets or {})
    written = list(itertools.islice(statements(spec.source), limits.STATEMENTS + 1))
    if len(written) > limits.STATEMENTS:
        raise spec.error((written[-1].start, f"the model has more than the limit of {limits.STATEMENTS:,} statements"))
    with limits.constant_budget():
        for statement in written:
            mistakes += checker.read(statement) if len(mistakes) < limits.MISTAKES else []
    return spec, mistakes or checker.finish()


def check(source: str, filename: str = "<string>", *args: Any) -> Spec:
    """The checked model, or a CompileError. The arguments are those of `analyse`."""
    spec, mistakes = analyse(source, filename, *args)
    if mistakes:
        raise spec.error(*mistakes)
    return spec


class _Checker:
    def __init__(
        self,
        spec: Spec,
        overrides: dict[str, Any],
        units: dict[str, UnitKind],
        kernels: tuple[str, ...],
        supplied: Mapping[str, Supplied],
    ) -> None:
        self.spec, self.overrides, self.units, self.kernels, self.supplied = spec, overrides, units, kernels, supplied
        self.scope = Scope(spec.values)
        self.const_names: list[str] = []
        self.statement = Statement("", 1)

    def read(self, statement: Statement) -> list[tuple[Place, str]]:
        self.statement = statement
        mistakes = []
        self.scope.placed.clear()
        try:
            body, options = parse(statement).children
            getattr(self, f"_{body.data}")(body, options)
            self.spec.places |= {name: statement.place(place) for name, place in self.scope.placed.items()}
            return []
        except Mistake as mistake:
            mistakes.append((statement.place(mistake.place), mistake.message))
        except ShapeError as error:
            mistakes.append((statement.start, str(error)))
        except AlreadyReported:
            pass
        if statement.declared:
            self.scope.failed.add(statement.declared)
        return mistakes

    def finish(self) -> list[tuple[Place, str]]:
        """The mistakes that only the whole model shows."""
        top = Place(1, 1)
        mistakes = [
            (top, f"the model has no const '{name}' to set{suggest(name, self.const_names)}")
            for name in self.overrides
            if name not in self.const_names
        ]
        mistakes += [
            (top, f"the model has no net '{name}' to supply; declare it, as in net {name}")
            for name in self.supplied
            if name not in self.scope.nets
        ]
        if not self.spec.modelled:
            mistakes.append((top, "the model has no visible or hidden layer; declare one, as in visible v: binary[10]"))
        order: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
        directed = [term for term in self.spec.terms if isinstance(term, Coupling) and term.child]
        children = {term.child for term in directed if term.child}
        for term in directed:
            order.add(term.child or "", *(term.layers - {term.child}))
        try:
            order.prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            closing = [term for term in directed if term.layers <= set(cycle)][-1]
            mistakes.append((closing.place, f"directed couplings form a cycle: {' -> '.join(cycle)}"))
        mistakes += [
            (term.place, f"'{name}' has missing=drop, so it can have no directed coupling")
            for term in directed
            for name in term.layers
            if self.spec.layers[name].presence
        ]
        for other in self.spec.terms:
            if other not in directed and (clash := other.layers & children):
                reason = f"'{min(clash)}' is drawn from its parents, so it can have no undirected coupling or term"
                mistakes.append((other.place, reason))
        return mistakes

    def _const(self, node: Node, options: Node | None) -> None:
        name, default = node.children
        split_arguments(options, (), "a const")
        self.const_names.append(str(name))
        if name in self.overrides:
            try:
                value = expr.const(np.array(self.overrides[name], dtype=np.float64))
            except (ValueError, TypeError, ShapeError):
                raise Mistake(
                    name, f"the value given for '{name}' is not a finite number or an array of them"
                ) from None
            if not value.size:
                raise Mistake(name, f"the value given for '{name}' is empty")
            self.spec.consts[str(name)] = value.data
        elif default is None:
            raise Mistake(name, f"const '{name}' has no value; pass consts={{\"{name}\": ...}} or --set {name}=...")
        else:
            value = expr.const(self.scope.constant(default, "a const's value"))
        self.scope.declare(str(name), value, name)

    def _layer(self, node: Node, options: Node | None) -> None:
        layer = check_layer(node, options, self.statement.start, self.scope, self.spec, self.units)
        name = node.children[1]
        value = expr.leaf("value", layer.name, layer.shape) if layer.kind.standardised else layer.feature
        self.scope.declare(layer.name, value, name)
        self.spec.layers[layer.name] = layer
        if layer.presence:
            self.spec.layers[layer.presence] = Layer(
                layer.presence, "input", "binary", UnitKind(), layer.shape, layer.place, 2
            )
        if layer.kind.standardised:
            self.scope.declare(f"{name}.z", layer.feature, name)
        for short, shape in parameter_shapes(layer).items():
            self._add_param(f"{name}.{short}", shape, name, layer=layer.name, learn=layer.role != "input")

    def _add_param(self, name: str, shape: Shape, where: Node | Token, **details: Any) -> Expr:
        self.scope.declare(name, expr.leaf("param", name, shape), where)
        self.spec.params[name] = Param(name, shape, self.statement.start, **details)
        return self.scope.values[name]

    def _set_options(self, name: str, named: dict[str, Node]) -> None:
        changes: dict[str, Any] = {}
        for key, value in named.items():
            if key == "learn":
                changes[key] = self.scope.flag(value, key)
            elif key == "init":
                changes[key] = self._initial(value, name)
            else:
                changes[key] = self.scope.number(value, key)
                if changes[key] < 0:
                    raise Mistake(value, f"{key} cannot be negative")
        self.spec.params[name] = replace(self.spec.params[name], **changes)

    def _initial(self, node: Node, name: str) -> Expr | Normal:
        if node.data == "call" and node.children[0] == "normal":
            positional, named = split_arguments(node.children[1], ("std",), "normal")
            given = [*positional, *named.values()]
            if len(given) != 1 or (std := self.scope.number(given[0], "a standard deviation")) < 0:
                raise Mistake(node, "write normal(std), with a standard deviation that is not negative")
            return Normal(std)
        value = self._layer_free(node, "init", self.spec.params[name].shape)
        if later := value.params - set(itertools.takewhile(name.__ne__, self.spec.params)):
            raise Mistake(node, f"init can use only parameters declared before '{name}', not '{min(later)}'")
        return value

    def _layer_free(self, node: Node, what: str, shape: Shape) -> Expr:
        value = self.scope.expression(node)
        if value.layers:
            raise Mistake(node, f"{what} cannot depend on the layer '{min(value.layers)}'; write an energy term")
        with at(node):
            return expr.broadcast(value, shape)

    def _param(self, node: Node, options: Node | None) -> None:
        where, shape = node.children
        name = spelled(where) or ""
        _, named = split_arguments(options, PARAM_OPTIONS, "a parameter")
        if "." in name and self.scope.look_up(name, where).op != "param":
            raise Mistake(where, f"'{name}' is not a parameter")
        if name not in self.spec.params or shape or not named:
            self._add_param(name, self.scope.shape(shape) if shape else (), where)
        self._set_options(name, named)

    def _let(self, node: Node, options: Node | None) -> None:
        name, value = node.children
        split_arguments(options, (), "a let")
        self._name(name, self.scope.expression(value))

    def _name(self, name: Token, value: Expr) -> None:
        self.scope.declare(str(name), value, name)
        self.spec.readouts[str(name)] = value

    def _net(self, node: Node, options: Node | None) -> None:
        name, pipeline = str(node.children[0]), node.children[1]
        self.scope.check_new(name, node.children[0])
        if name in FUNCTIONS:
            raise Mistake(node.children[0], f"'{name}' is a built-in function; give the net another name")
        place, (_, named) = self.statement.start, split_arguments(options, PARAM_OPTIONS, "a net")
        # Options are read here, where a mistake in them lies, and applied when a call makes the parameters.
        self.spec.params[name] = Param(name, (), place, net=name)
        try:
            self._set_options(name, named)
        finally:
            common = self.spec.params.pop(name)

        def declare(short: str, shape: Shape, init: Expr | Normal | None, learn: bool = True) -> Expr:
            if init is not None and common.init is not None:
                init = expr.broadcast(common.init, shape) if isinstance(common.init, Expr) else common.init
            learn = learn and common.learn and (init is not None or name in self.supplied)
            param = replace(common, name=f"{name}.{short}", shape=shape, init=init, learn=learn)
            self.spec.params.setdefault(param.name, param if len(shape) > 1 else replace(param, l1=0, l2=0))
            return expr.leaf("param", param.name, shape)

        unfold: Callable[[Sequence[Expr]], dict[str, Expr]]
        if (pipeline is None) != (name in self.supplied):
            fix = f'pass plugins={{"{name}": ...}}, or write its stages' if pipeline is None else "leave out one"
            raise Mistake(node.children[0], f"net '{name}' needs either stages or a module from Python; {fix}")
        if pipeline is None:
            given = self.supplied[name]
            if common.init is not None:
                raise Mistake(named["init"], "a module from Python brings its own starting values")
            params = {short: declare(short, shape, None, learns) for short, (shape, learns) in given.learns.items()}
            self.spec.nets[name], unfold = None, functools.partial(given.unfold, params)
        else:
            unfold = Pipeline(name, read_pipeline(pipeline, self.scope), declare, self.spec)

        def call(args: list[Expr]) -> Expr:
            found = unfold(args)
            for short, value in found.items():
                self.spec.readouts.setdefault(f"{name}.{short}".rstrip("."), value)
            return found[""]

        self.scope.nets[name] = call

    def _scalar(self, node: Node, what: str) -> Expr:
        value = self.scope.expression(node)
        if value.size != 1:
            raise Mistake(node, f"{what} must have one element, not shape {show(value.shape)}; wrap it in sum(...)")
        return value

    def _energy(self, node: Node, options: Node | None) -> None:
        name, body = node.children
        split_arguments(options, (), "an energy term")
        value = self._scalar(body, "an energy term")
        if value.layers.isdisjoint(self.spec.modelled):
            advice = "; to regularise parameters, use penalty" if value.params else ""
            raise Mistake(body, f"this term involves no modelled layer, so it would cancel against Z{advice}")
        if name:
            self._name(name, value)
        self.spec.terms.append(Formula(text=self.statement.text, place=self.statement.start, summand=value))

    def _penalty(self, node: Node, options: Node | None) -> None:
        _, named = split_arguments(options, ("on",), "a penalty")
        value = self._scalar(node.children[0], "a penalty")
        if value.op == "const":
            raise Mistake(node.children[0], "this penalty is a constant, so it would change nothing")
        both = "on" in named and self.scope.choice(named["on"], "phase", ("data", "both")) == "both"
        self.spec.penalties.append(Penalty(value, both))

    def _end(self, name: Token) -> End:
        value = self.scope.look_up(name, name)
        if name in self.spec.layers:
            layer = self.spec.layers[name]
            return End(layer.name, layer.feature, layer.shape, layer.width)
        if len(value.layers) != 1 or degree(value, value.layers) != 1:
            raise Mistake(name, f"'{name}' is neither a layer nor a let that is affine in one layer")
        if value.op == "feature":
            return replace(self._end(Token.new_borrow_pos("NAME", value.data, name)), name=value.data)
        return End(str(name), value, value.shape, 1)

    def _couple(self, node: Node, options: Node | None) -> None:
        left, arrow, right, kind, alias = node.children
        _, named = split_arguments(options, ("weight", *PARAM_OPTIONS), "a coupling")
        pairs = list(itertools.product(left.children, right.children))
        if alias and len(pairs) > 1:
            raise Mistake(alias, "'as' names one weight, but this statement makes several; write one line for each")
        if "weight" in named and len(named) > 1:
            raise Mistake(named["weight"], "weight= replaces the parameter, so init, learn, l1 and l2 do not apply")
        for first, second in pairs:
            a, b = self._end(first), self._end(second)
            if (a.value.layers | b.value.layers).isdisjoint(self.spec.modelled):
                raise Mistake(first, "this coupling involves no modelled layer, so it would cancel against Z")
            child = b.name if arrow == "->" else None
            if child and (child not in self.spec.modelled or a.value.layers == b.value.layers):
                raise Mistake(second, "a directed coupling must point to another layer, visible or hidden")
            wiring = wire(a, b, kind, bool(child), node, self.scope)
            name = str(alias or f"{first}_{second}")
            if name in self.scope.values and not alias:
                raise Mistake(first, f"'{name}' is already declared; name this weight with 'as'")
            if "weight" in named:
                weight = self._layer_free(named["weight"], "a weight", wiring.shape)
                self.scope.declare(name, weight, alias or first)
            else:
                weight = self._add_param(name, wiring.shape, alias or first)
                self._set_options(name, named)
            self.spec.weights[name] = wiring.effective(weight)
            self.spec.terms.append(wiring.term(name, weight, child, self.statement.text, self.statement.start))

    def _sample(self, node: Node, options: Node | None) -> None:
        _, named = split_arguments(options, ("kernel",), "sample")
        if not named:
            raise Mistake(node, "name the kernel, as in sample x with kernel=gibbs")
        kernel = self.scope.choice(named["kernel"], "kernel", self.kernels)
        for name in node.children[0].children:
            self.scope.look_up(name, name)
            if name not in self.spec.modelled:
                raise Mistake(name, f"'{name}' is not a visible or hidden layer, so it is never sampled")
            if name in self.spec.kernels:
                raise Mistake(name, f"'{name}' already has a kernel")
            self.spec.kernels[str(name)] = kernel, self.statement.start

    def _train(self, node: Node, options: Node | None) -> None:
        _, named = split_arguments(options, tuple(SETTINGS), "train")
        if not named:
            raise Mistake(node, "name a setting, as in train with method=cd")
        self.spec.train_place = self.statement.start
        for key, value in named.items():
            if key in self.spec.train:
                raise Mistake(value, f"'{key}' is given twice")
            try:
                self.spec.train[key] = SETTINGS[key](self._setting(value, key), self.spec)
            except SettingError as error:
                raise Mistake(value, str(error)) from None

    def _setting(self, node: Node, key: str) -> Any:
        if node.data == "list":
            return [self._setting(item, key) for item in node.children]
        if node.data == "string":
            return self.scope.text(node, key)
        word = spelled(node)
        if word in self.scope.failed:
            raise AlreadyReported
        return word if word and word not in self.const_names else self.scope.constant(node, key).tolist()
