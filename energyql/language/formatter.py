"""One layout for model files. Only spaces and blank lines change: tokens, line breaks and comments stay."""

import itertools
import re

from lark import Token

from energyql.language.check import normalised
from energyql.language.spec import Spec
from energyql.language.syntax import Mistake, Statement, statements, tokens

_INDENT = "    "
_OPENERS, _CLOSERS = ("(", "["), (")", "]")
_VALUES = ("NAME", "NUMBER", "STRING", "RPAR", "RSQB")


def _comments(gap: str) -> list[str]:
    """What each line of the text between two tokens holds: a comment, or nothing."""
    return [line.strip() for line in gap.split("\n")]


def _statement(statement: Statement) -> str:
    found, source = tokens(statement), statement.source
    text, brackets, options, tight = "", list[str](), False, True
    for before, token in itertools.pairwise([Token("", ""), *found]):
        first, *lines = _comments(source[before.end_pos : token.start_pos]) if before else [""]
        keyword = token == "=" and (options or bool(brackets))
        sliced = token == ":" and bool(brackets)
        attached = token in (*_CLOSERS, ",", ".", "^", ":") and not (sliced and before == ",")
        called = token in _OPENERS and before.type in (*_VALUES, "_RESIDUAL")
        if lines:
            depth = max(len(brackets), "|" in (before, token))
            text += f"  {first}" * bool(first) + "".join(f"\n{_INDENT * depth}{line}" for line in lines[:-1] if line)
            text += "\n" + _INDENT * (depth - (token in _CLOSERS))
        elif not (tight or keyword or attached or called):
            text += " "
        text += token
        sign = token in ("+", "-") and before.type not in _VALUES
        tight, options = keyword or sliced or sign or token in (*_OPENERS, ".", "^"), options or token.type == "_WITH"
        brackets = [*brackets, token] if token in _OPENERS else brackets[: len(brackets) - (token in _CLOSERS)]
    first, *lines = _comments(source[found[-1].end_pos :])
    return "\n".join([text + f"  {first}" * bool(first), *lines])


def formatted(source: str, filename: str = "<string>") -> str:
    """A CompileError if a statement does not parse. Names and shapes are not checked."""
    spec, mistakes = Spec(normalised(source, filename), filename), []
    lines: list[str | None] = [line.strip() for line in spec.source.split("\n")]
    for statement in statements(spec.source):
        start, count = statement.first_line - 1, statement.source.count("\n")
        try:
            lines[start : start + count + 1] = [_statement(statement), *[None] * count]
        except Mistake as mistake:
            mistakes.append((statement.place(mistake.place), mistake.message))
    if mistakes:
        raise spec.error(*mistakes)
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(line for line in lines if line is not None)).strip("\n")
    return text + "\n" * bool(text)
