"""Names, and the meaning of an expression's syntax tree."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from lark import Token

from energyql.errors import suggest
from energyql.language import expr, limits
from energyql.language.expr import Array, Expr, Shape, ShapeError
from energyql.language.functions import FUNCTIONS
from energyql.language.spec import Place
from energyql.language.syntax import Mistake, Node, place_of

_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "^": "pow"}


class AlreadyReported(Exception):
    """The statement uses a name whose own declaration failed."""


@contextmanager
def at(where: Node | Token) -> Iterator[None]:
    """Report a ShapeError at that node."""
    try:
        yield
    except ShapeError as error:
        raise Mistake(where, str(error)) from None


def spelled(node: Node) -> str | None:
    """The text of a node that is a bare name, such as `v` or `v.bias`."""
    return ".".join(part for part in node.children if part) if node.data == "name" else None


def split_arguments(
    arguments: Node | None, keywords: Sequence[str] | None, owner: str
) -> tuple[list[Node], dict[str, Node]]:
    """The positional and the named arguments of a call, or a statement's options. `None` admits any name."""
    positional: list[Node] = []
    named: dict[str, Node] = {}
    for argument in arguments.children if arguments else ():
        if argument.data != "keyword":
            if named:
                raise Mistake(argument, "a positional argument cannot follow a named one")
            positional.append(argument)
            continue
        key, value = argument.children
        if keywords is not None and key not in keywords:
            raise Mistake(key, f"{owner} has no option '{key}'{suggest(key, keywords)}")
        if key in named:
            raise Mistake(key, f"'{key}' is given twice")
        named[str(key)] = value
    return positional, named


class Scope:
    def __init__(self, values: dict[str, Expr]) -> None:
        self.values = values
        # Where in the present statement each new name stands.
        self.placed: dict[str, Place] = {}
        self.nets: dict[str, Callable[[list[Expr]], Expr]] = {}
        self.failed: set[str] = set()

    def check_new(self, name: str, where: Node | Token) -> None:
        if not all(part.isidentifier() for part in name.split(".")):
            raise Mistake(where, f"'{name}' is not a valid name")
        if name in self.values or name in self.nets:
            raise Mistake(where, f"'{name}' is already declared")
        self.placed[name] = place_of(where)

    def declare(self, name: str, value: Expr, where: Node | Token) -> None:
        self.check_new(name, where)
        self.values[name] = value

    def look_up(self, name: str, where: Node | Token) -> Expr:
        if name in self.values:
            return self.values[name]
        if self.failed.intersection([name, name.split(".")[0], *name.split("_")]):
            raise AlreadyReported
        if name in self.nets:
            raise Mistake(where, f"'{name}' is a net; call it, as in {name}(x)")
        hint = suggest(name, self.values)
        raise Mistake(where, f"'{name}' is not declared{hint if '?' in hint else '; declare it on an earlier line'}")

    def expression(self, node: Node) -> Expr:
        with at(node):
            result: Expr = getattr(self, f"_{node.data}")(node)
        if result.depth > limits.NESTING:
            raise Mistake(node, f"this expression nests deeper than the limit of {limits.NESTING}")
        return result

    def constant(self, node: Node, what: str) -> Array:
        value = self.expression(node)
        if value.op != "const":
            raise Mistake(node, f"{what} must be a constant")
        array: Array = value.data
        return array

    def number(self, node: Node, what: str) -> float:
        value = self.constant(node, what)
        if value.shape:
            raise Mistake(node, f"{what} must be one number")
        return float(value)

    def integers(self, node: Node, what: str) -> Array:
        value = self.constant(node, what)
        if (value != np.round(value)).any():
            raise Mistake(node, f"{what} must be a whole number")
        if (np.abs(value) > 2**53).any():
            raise Mistake(node, f"{what} is too large")
        return value.astype(np.int64)

    def integer(self, node: Node, what: str, least: int | None = None) -> int:
        self.number(node, what)
        value = int(self.integers(node, what))
        if least is not None and value < least:
            raise Mistake(node, f"{what} must be at least {least}, not {value}")
        return value

    def integer_list(self, nodes: Sequence[Node], what: str) -> list[int]:
        return [int(n) for node in nodes for n in self.integers(node, what).reshape(-1)[: limits.AXES + 1]]

    def shape(self, node: Node) -> Shape:
        shape = tuple(self.integer_list(node.children, "a size"))
        if min(shape, default=0) < 1:
            raise Mistake(node, f"sizes must be at least 1, not {expr.show(shape)}")
        with at(node):
            expr.check_size(shape)
        return shape

    def text(self, node: Node, what: str) -> str:
        if node.data != "string":
            raise Mistake(node, f"{what} must be text in quotes")
        quote = node.children[0][0]
        return str(node.children[0][1:-1].replace(2 * quote, quote))

    def choice(self, node: Node, what: str, choices: Sequence[str]) -> str:
        word = self.text(node, what) if node.data == "string" else spelled(node)
        if word is None or word not in choices:
            raise Mistake(node, f"unknown {what}{f' {word!r}' if word else ''}{suggest(word or '', choices)}")
        return word

    def flag(self, node: Node, what: str) -> bool:
        word = (spelled(node) or "").lower()
        if word not in ("true", "false"):
            raise Mistake(node, f"{what} must be true or false")
        return word == "true"

    def _number(self, node: Node) -> Expr:
        return expr.const(float(node.children[0]))

    def _string(self, node: Node) -> Expr:
        raise Mistake(node, "expected a number here, not text")

    def _name(self, node: Node) -> Expr:
        return self.look_up(spelled(node) or "", node)

    def _list(self, node: Node) -> Expr:
        items = [self.expression(child) for child in node.children]
        if not items:
            raise ShapeError("a list cannot be empty")
        if len({item.shape for item in items}) > 1:
            raise ShapeError("the items of a list must all have one shape")
        return expr.concat([expr.reshape(item, (1, *item.shape)) for item in items], 0)

    def _unary(self, node: Node) -> Expr:
        sign, operand = node.children
        value = self.expression(operand)
        return expr.apply("neg", value) if sign == "-" else value

    def _binary(self, node: Node) -> Expr:
        left, operator, right = node.children
        a, b = self.expression(left), self.expression(right)
        if operator == "/" and b.op == "const" and not b.data.all():
            raise Mistake(operator, "division by zero")
        with at(operator):
            return expr.matmul(a, b) if operator == "@" else expr.apply(_OPERATORS[operator], a, b)

    def _call(self, node: Node) -> Expr:
        name, arguments = node.children
        if name in self.failed:
            raise AlreadyReported
        if name in self.nets:
            if not (given := split_arguments(arguments, (), f"'{name}'")[0]):
                raise Mistake(name, f"a net needs an argument, as in {name}(x)")
            return self.nets[name]([self.expression(argument) for argument in given])
        if name not in FUNCTIONS:
            raise Mistake(name, f"unknown function '{name}'{suggest(name, [*self.nets, *FUNCTIONS])}")
        function = FUNCTIONS[name]
        positional, named = split_arguments(arguments, function.keywords, name)
        if not function.least <= len(positional) <= function.most:
            raise Mistake(name, f"wrong number of arguments; write {function.usage}")
        return function.build(self, positional, named)

    def _index(self, node: Node) -> Expr:
        target, *subscripts = node.children
        value = self.expression(target)
        index = tuple(self._subscript(subscript) for subscript in subscripts)
        try:
            # An array of empty records takes no memory, so this finds the size before anything is allocated.
            expr.check_constant(np.empty(value.shape, dtype=[])[index].shape)
            return expr.take(value, expr.positions(value)[index])
        except (IndexError, ValueError) as error:
            raise ShapeError(f"cannot index shape {expr.show(value.shape)}: {error}") from None

    def _subscript(self, node: Node | Token) -> Any:
        if not isinstance(node, Node):
            return ...
        if node.data == "slice":
            return slice(*(part and self.integer(part, "a slice's bound") for part in node.children))
        return None if spelled(node) == "None" else self.integers(node, "an index")
