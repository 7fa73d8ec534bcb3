"""Writing a first model for a data file."""

import collections
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from energyql.errors import DataError
from energyql.io import alignments
from energyql.io.arrays import unmasked
from energyql.io.folders import Folder, white_of
from energyql.io.readers import read_data
from energyql.io.spelling import is_missing, key
from energyql.io.survey import Kind, Survey
from energyql.io.table import Table
from energyql.language.functions import FUNCTIONS
from energyql.language.syntax import KEYWORDS

# Numbers up to which a table gets a full covariance.
_MOST_CORRELATED = 200
_SURVEYED_CELLS = 2**22
_MOST_NAMED = 8


def _quoted(text: str) -> str:
    return '"' + re.sub(r"[\r\n]+", " ", text).replace('"', '""') + '"'


def _listed(items: Sequence[str], opening: str, closing: str) -> str:
    if len(flat := opening + ", ".join(items) + closing) <= 116 or len(items) == 1:
        return flat
    lines = [""]
    for item in items:
        lines += [""] * (len(lines[-1]) + len(item) > 110)
        lines[-1] += f" {item},"
    return "\n".join([opening, *(f"   {line}" for line in lines if line), closing])


def _comment(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 116, initial_indent="# ", subsequent_indent="# ")


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def _notes(survey: Survey, kinds: Mapping[int, Kind]) -> list[str]:
    """What was left out and what was read as missing, which only the user can tell to be right."""
    names = survey.table.names
    left_out = [f"{names[place] or f'column {place + 1}'} ({why})" for place, (_, why) in kinds.items() if why]
    counts: collections.Counter[str] = collections.Counter()
    places: dict[str, list[str]] = {}
    as_labels = []
    respelled = []
    for place, kind in kinds.items():
        for cell, count in ({} if kind.left_out else survey.missing(place, kind)).items():
            counts[cell] += count
            places.setdefault(cell, []).append(names[place])
        as_labels += [f"{_quoted(label)} in {names[place]}" for label in kind.labels if is_missing(label)]
        if cells := survey.respelled(place, kind):
            respelled.append(f"{_some(list(map(_quoted, cells)))} in {names[place]}")
    missing = [
        f"{_quoted(cell) if cell else 'empty cells'} ({counts[cell]} in {_some(places[cell])})" for cell in counts
    ]
    notes = {"Left out": left_out, "Read as missing": missing, "Read as a label, not as missing": as_labels}
    notes["Read as another spelling of a label"] = respelled
    return [f"{title}: {'; '.join(items)}." for title, items in notes.items() if items]


def _identifier(column: str, taken: set[str]) -> str:
    name = re.sub(r"\W+", "_", key(column)).strip("_")
    name = name if name.isidentifier() else "column"
    while name in taken or name in (*KEYWORDS, *FUNCTIONS, "with", "as"):
        name += "_"
    taken.add(name)
    return name


def _for_table(table: Table) -> str:
    survey = Survey(table)
    kinds = {place: survey.kind(place) for place in range(len(table.names))}
    notes = _notes(survey, kinds)
    groups: dict[tuple[str, ...], list[str]] = {}
    for place, kind in kinds.items():
        if not kind.left_out:
            # This refuses a name that two columns share.
            table.find(table.names[place])
            groups.setdefault(kind.labels, []).append(table.names[place])
    if not groups:
        raise DataError(f"no column of the table can be modelled. {' '.join(notes)}")
    lines = [*map(_comment, notes), ""]
    taken = {"numbers", "group", "h"}
    layers = []
    for labels, names in groups.items():
        layers.append(_identifier(names[0] if len(names) == 1 else "answers", taken) if labels else "numbers")
        unit = _listed(list(map(_quoted, labels)), "categorical(", ")") if labels else "gaussian"
        start = f"visible {layers[-1]}: {unit}{f'[{len(names)}]' * (len(names) > 1)}"
        lines.append(
            start if names == layers[-1:] else _listed(list(map(_quoted, names)), f"{start} with columns=[", "]")
        )
    numbers, ends = len(groups.get((), ())), ", ".join(layers)
    if numbers > _MOST_CORRELATED:
        lines += ["", "# Features that the columns share.", "hidden h: binary[128]", f"couple {ends} -- h"]
        return "\n".join(lines)
    return "\n".join(lines + _mixture(ends, "numbers" * (numbers > 1), len(table)))


def _mixture(ends: str, correlated: str, rows: int) -> list[str]:
    lines = [
        "",
        "# Rows fall into groups, each with its own means and shares. Training uses as many as the data supports.",
    ]
    lines += [f"hidden group: categorical({min(96, max(2, rows // 12))})", f"couple {ends} -- group"]
    return lines + ["", "# Within a group, the numbers are correlated.", f"couple {correlated} -- {correlated}"] * bool(
        correlated
    )


def _for_sequences(sequences: list[str]) -> str:
    alphabet = alignments.alphabet_for(sequences)
    unit = f"categorical({len(alphabet)})"
    if alphabet != alignments.AMINO_ACIDS:
        unit = _listed(list(map(_quoted, alphabet)), "categorical(", ")")
    unknown = alignments.encode(sequences, alphabet).ravel() == -1
    letters = collections.Counter(np.array(list("".join(sequences)))[unknown].tolist() if unknown.any() else ())
    counts = ", ".join(f"{letter} ({count})" for letter, count in letters.most_common())
    note = f"{_comment(f'Read as missing: {counts}.')}\n" if counts else ""
    return (
        f"{note}\n# Each site is one of {alphabet}.\nvisible v: {unit}[{len(sequences[0])}]\n\n"
        "# A Potts model: every pair of sites is coupled, and strong pairs tend to touch in the fold.\n"
        "couple v -- v as J with l2=0.0001"
    )


def _machine(layer: str, why: str, size: int) -> str:
    features = min(500, max(16, size))
    return f"\nconst features = {features}\n\n# {why}\nvisible v: {layer}\nhidden h: binary[features]\n\ncouple v -- h"


def _extent(cells: np.ndarray) -> tuple[float, float, bool]:
    """The least and the greatest of all the cells that are present, and whether they are whole numbers."""
    low, high, whole = np.inf, -np.inf, True
    for part in np.array_split(cells, min(len(cells), cells.size // _SURVEYED_CELLS) + 1):
        present = part[~np.isnan(part)] if part.dtype.kind == "f" else part
        if present.size:
            low = min(low, float(present.min()))
            high = max(high, float(present.max()))
            whole = whole and (part.dtype.kind != "f" or bool((present == present.round()).all()))
    return low, high, whole


def _for_pictures(pixels: np.ndarray) -> str:
    shape = list(pixels.shape[1:])
    size = int(np.prod(shape))
    white = white_of(pixels)
    if white is None:
        return _machine(f"gaussian{shape}", "The levels have no fixed white.", size)
    if pixels.dtype == np.uint16:
        # Cameras fill only some of the sixteen bits.
        white = 2 ** max(9, int(pixels.max()).bit_length()) - 1
    return _machine(f"binary{shape} with range=[0, {white}]", "Each level is the chance that a pixel is on.", size)


def _for_array(array: Any) -> str:
    sparse = hasattr(array, "tocsr")
    if array.dtype.kind not in "biuf" or not array.ndim or not array.shape[0]:
        raise DataError("the array must hold rows of numbers")
    shape, size = list(array.shape[1:] or [1]), int(np.prod(array.shape[1:]))
    cells = array.tocsr().data if sparse else array
    low, high, whole = _extent(cells)
    if low > high:
        raise DataError("the array holds no values")
    if max(-low, high) > np.finfo(np.float32).max:
        raise DataError("the array holds a value that is infinite or too large; mark a missing cell with NaN")
    some = np.asarray(cells[:: max(1, cells.size // _SURVEYED_CELLS)])
    if whole and low >= 0 and high <= 1:
        return _machine(f"binary{shape}", "The data are zeros and ones.", size)
    if whole and (low, high) == (-1, 1) and not sparse and np.all(array):
        return _machine(f"spin{shape}", "The data are -1 and +1.", size)
    if sparse:
        why = "Cells that are not stored are unknown, as ratings are. If they are zeros, remove missing=drop."
        return _machine(f"gaussian{shape} with missing=drop", why, min(size, 100))
    if low >= 0 and size >= 64 and np.mean(some == 0) > 0.2 and high <= (255 if whole else 1):
        top = 255 if high > 127 else high if whole else 1
        return _machine(
            f"binary{shape} with range=[0, {top:g}]", "Each grey level is the chance that a pixel is on.", size
        )
    if size > _MOST_CORRELATED:
        return _machine(f"gaussian{shape}", "Real values, in any units.", size)
    return "\n".join(["", f"visible v: gaussian{shape}", *_mixture("v", "v" * (size > 1), array.shape[0])])


def starter_model(source: Any) -> str:
    """The text of a model that suits the data: a path, a name such as `sklearn:wine`, a frame or an array."""
    data = unmasked(read_data(source))
    if isinstance(data, Table):
        body = _for_table(data)
    elif isinstance(data, Folder):
        body = _for_pictures(data.pixels())
    elif isinstance(data, list) and data and all(isinstance(row, str) for row in data):
        body = _for_sequences([row.upper() for row in data])
    else:
        data = data.detach().cpu() if hasattr(data, "detach") else data
        body = _for_array(data if hasattr(data, "tocsr") else np.asanyarray(data))
    name = os.path.basename(os.path.normpath(source)) if isinstance(source, str | os.PathLike) else "the data"
    return f"{_comment(f'A starter model for {name}.')}\n{body}\n"
