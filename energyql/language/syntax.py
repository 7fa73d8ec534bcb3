"""Text to syntax trees, one statement at a time."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from lark import Lark, Token, Tree
from lark.exceptions import UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from energyql.errors import suggest
from energyql.language import limits
from energyql.language.sources import GRAMMAR
from energyql.language.spec import Place


class Node(Tree[Any]):
    """A syntax tree. Its rule fixes which children are trees, tokens or None."""

    children: list[Any]


ROLES = ("visible", "hidden", "input")
KEYWORDS = ("const", *ROLES, "couple", "param", "net", "let", "energy", "penalty", "sample", "train")
_TEXT_OR_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|#.*""")
_IN_A_LIST = re.compile(r"\]\s*,\s*\[|(?<=[\[,])\s*-?[\d.]+([eE][-+]?\d+)?")
_NEW_STATEMENT = re.compile(rf"\s*({'|'.join(KEYWORDS)})\s+\w")
_DECLARED_NAME = re.compile(r"\s*\w+\s+(\w+)")
_WORDS = {
    "NAME": "a name",
    "NUMBER": "a value",
    "ARROW": "'--' or '->'",
    "COLON": "':'",
    "EQUAL": "'='",
    "COMMA": "','",
    "RPAR": "')'",
    "RSQB": "']'",
    "LSQB": "'['",
    "LPAR": "'('",
    "VBAR": "'|'",
    "STAR": "an operator",
    "_AS": "'as'",
    "_WITH": "'with'",
    "$END": "the end of the line",
}
_HABITS = {"**": "a power is written '^'", ";": "write one statement a line", "//": "a comment starts with '#'"}


def place_of(where: Node | Token | Place) -> Place:
    start = where.meta if isinstance(where, Node) else where
    return Place(getattr(start, "line", None) or 1, getattr(start, "column", None) or 1)


class Mistake(Exception):
    """An error at a node of the statement being checked."""

    def __init__(self, where: Node | Token | Place, message: str) -> None:
        self.place = place_of(where)
        self.message = message


@dataclass(frozen=True)
class Statement:
    source: str
    first_line: int

    def place(self, inside: Place) -> Place:
        return Place(self.first_line + inside.line - 1, inside.column)

    @property
    def start(self) -> Place:
        return Place(self.first_line, 1 + len(self.source) - len(self.source.lstrip()))

    @property
    def text(self) -> str:
        """The statement on one short line, to quote in reasons and errors."""
        text = " ".join(_TEXT_OR_COMMENT.sub(lambda found: found[1] or "", self.source).split())
        return text if len(text) <= 80 else text[:77] + "..."

    @property
    def declared(self) -> str | None:
        """The name that the statement seems to declare, even if it does not parse."""
        found = _DECLARED_NAME.match(self.source)
        return found[1] if found and found[0].split()[0] not in ("couple", "sample", "train", "penalty") else None


@functools.cache
def _parser() -> Lark:
    # Lark's own cache stays off: it unpickles a file from the shared temporary folder.
    return Lark(GRAMMAR.read_text(encoding="utf-8"), parser="lalr", propagate_positions=True, tree_class=Node)


def statements(source: str) -> Iterator[Statement]:
    """Split text into statements. One goes on while a bracket is open, and across a line break at a `|`."""
    lines = source.split("\n")
    first = last = depth = 0
    piped = False
    for number, line in enumerate(lines, start=1):
        if not (code := _TEXT_OR_COMMENT.sub(lambda found: '""' if found[1] else "", line).strip()):
            continue
        if first and (not (depth > 0 or piped or code.startswith("|")) or _NEW_STATEMENT.match(code)):
            yield Statement("\n".join(lines[first - 1 : last]), first)
            first = depth = 0
        first, last, piped = first or number, number, code.endswith("|")
        depth += sum(map(code.count, "([")) - sum(map(code.count, ")]"))
    if first:
        yield Statement("\n".join(lines[first - 1 : last]), first)


def tokens(statement: Statement) -> list[Token]:
    parse(statement)
    return list(_parser().parse_interactive(statement.source).iter_parse())


def parse(statement: Statement) -> Node:
    code = _IN_A_LIST.sub("", _TEXT_OR_COMMENT.sub("", statement.source))
    if sum(map(code.count, "+-*/^@|([")) > limits.OPERATORS:
        raise Mistake(Place(1, 1), f"this statement has more than the limit of {limits.OPERATORS:,} operators")
    try:
        tree = cast(Node, _parser().parse(statement.source))
    except UnexpectedInput as error:
        raise _explain(error, statement.source) from None
    level = [tree]
    for _ in range(limits.NESTING):
        level = [child for parent in level for child in parent.children if isinstance(child, Node)]
        if not level:
            return tree
    raise Mistake(level[0], f"this expression nests deeper than the limit of {limits.NESTING}; split it up")


def _explain(error: UnexpectedInput, source: str) -> Mistake:
    position = error.pos_in_stream or 0
    place = Place(error.line, error.column)
    if not source[:position].strip() and not (isinstance(error, UnexpectedToken) and error.token.type == "$END"):
        word = re.split(r"[\s:=\[(]", source.strip())[0] or source.strip()[0]
        return Mistake(place, f"unknown statement '{word[:40]}'{suggest(word, KEYWORDS)}")
    for habit, advice in _HABITS.items():
        if habit in source[max(0, position - len(habit) + 1) : position + len(habit)]:
            return Mistake(place, f"unexpected '{habit}'; {advice}")
    if isinstance(error, UnexpectedCharacters):
        if error.char in "\"'":
            return Mistake(place, "this text has no closing quote")
        return Mistake(place, f"unexpected character {error.char!r}")
    assert isinstance(error, UnexpectedToken)
    accepts = set(error.accepts or ())
    if "NUMBER" in accepts:
        accepts -= {"NAME", "LSQB"}
    if "STAR" in accepts:
        accepts -= {"LSQB"}
    if accepts != {"LPAR"}:
        accepts -= {"LPAR"}
    expected = " or ".join(words for terminal, words in _WORDS.items() if terminal in accepts)
    if error.token.type == "$END":
        end = Place(error.token.end_line or 1, error.token.end_column or 1)
        return Mistake(end, f"the statement ends too early; expected {expected}")
    return Mistake(place, f"unexpected '{error.token[:40]}'; expected {expected}")
