"""What a user's mistake raises."""

import difflib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

_SHOWN_DIAGNOSTICS = 20
_SHOWN_COLUMNS = 100


class EnergyQLError(ValueError):
    """A mistake in a model, its data or a call."""


class DataError(EnergyQLError):
    """Data that does not fit the model."""


class TrainingError(EnergyQLError):
    """Training that cannot start or go on."""


class CheckpointError(EnergyQLError):
    """A checkpoint that cannot be read or written."""


class InfinitePartitionError(EnergyQLError):
    """The parameters make Z infinite, so they define no distribution."""


class MixingWarning(UserWarning):
    """Chains stopped before they were shown to have mixed."""


@dataclass(frozen=True)
class Diagnostic:
    """One mistake in a model file. Lines and columns count from 1."""

    line: int
    column: int
    message: str

    def render(self, filename: str, lines: list[str]) -> str:
        heading = f"{filename}:{self.line}:{self.column}: error: {self.message}"
        if self.line > len(lines) or not lines[self.line - 1].strip():
            return heading
        start = max(0, self.column - _SHOWN_COLUMNS)
        text = "".join(c if c.isprintable() else " " for c in lines[self.line - 1][start : start + 2 * _SHOWN_COLUMNS])
        indent = sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text[: self.column - 1 - start])
        return f"{heading}\n    {text}\n    {' ' * indent}^"


class CompileError(EnergyQLError):
    """Every mistake found in a model file."""

    def __init__(self, diagnostics: Iterable[Diagnostic], source: str = "", filename: str = "<string>") -> None:
        self.diagnostics = sorted(set(diagnostics), key=lambda found: (found.line, found.column, found.message))
        super().__init__(self.diagnostics, source, filename)

    def __str__(self) -> str:
        diagnostics, source, filename = self.args
        lines = source.split("\n")
        shown = [found.render(filename, lines) for found in diagnostics[:_SHOWN_DIAGNOSTICS]]
        if len(diagnostics) > len(shown):
            shown.append(f"... and {len(diagnostics) - len(shown)} more")
        return "\n".join(shown)


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest choice, or else the choices."""
    known = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(str(word).lower(), known, n=1):
        return f"; did you mean '{known[close[0]]}'?"
    return f"; choose from {', '.join(known.values())}" if 0 < len(known) <= 24 else ""
