"""Writing a first model for a data file."""

import os
import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from energyql.errors import DataError
from energyql.io.alignments import AMINO_ACIDS
from energyql.io.pictures import Folder
from energyql.io.readers import read_data
from energyql.io.table import Table, is_missing, key
from energyql.language.functions import FUNCTIONS
from energyql.language.syntax import KEYWORDS

_MOST_LABELS = 100
# Whole numbers with this few values name things, such as years or classes.
_FEW_VALUES = 3
# Numbers up to which a table gets a full covariance.
_MOST_CORRELATED = 200
_SURVEYED_CELLS = 2**22
_IDENTIFIER = re.compile(r"(?i)(^|[\W_])(id|uuid|key|index)($|[\W_])|^unnamed|^$|(?-i:[a-z]I[dD]$)")
_PROSE = re.compile(r"(?i)comment|remark|description|^notes?$")


class _Reading(NamedTuple):
    """A column holds labels, or numbers if there are none, unless there is a reason to leave it out."""

    labels: tuple[str, ...] = ()
    left_out: str = ""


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


def _read_numbers(name: str, values: np.ndarray) -> _Reading:
    values = values[~np.isnan(values)]
    distinct, whole = np.unique(values), bool(np.isfinite(values).all() and not (values % 1).any())
    if len(distinct) < 2:
        return _Reading(left_out="one value" if len(distinct) else "empty")
    counter = len(values) > 10 and np.mean(np.diff(values) == 1) > 0.8
    if whole and (counter or (_IDENTIFIER.search(name) and 2 * len(distinct) > len(values))):
        return _Reading(left_out="an identifier")
    few = whole and len(distinct) <= _FEW_VALUES and len(values) >= 4 * len(distinct)
    return _Reading(tuple(str(int(value)) for value in distinct) if few else ())


def _read_column(table: Table, place: int) -> _Reading:
    name, kind = table.names[place], table.frame.dtypes.iloc[place].kind
    if kind in "mM":
        return _Reading(left_out="dates")
    try:
        if kind != "b":
            return _read_numbers(name, table.numbers(place))
    except DataError as error:
        trouble = error
    index, cells = table.distinct(place)
    counts, spellings = np.bincount(index[index >= 0]), dict[str, str]()
    # Each label is spelled as most of its cells are.
    for number in np.argsort(-counts, kind="stable"):
        if not is_missing(cells[number]):
            spellings.setdefault(key(cells[number]), " ".join(cells[number].split()))
    labels = tuple(spellings[word] for word in sorted(spellings))
    numeric = np.mean([bool(re.fullmatch(r"[-+]?[\d.,]*\d", label)) for label in labels or ("",)])
    if numeric > 0.8 and len(labels) > 2 * _FEW_VALUES:
        raise trouble
    present = sum(count for cell, count in zip(cells, counts, strict=True) if not is_missing(cell))
    if len(labels) < 2:
        return _Reading(left_out="one value")
    if all(re.match(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}", label) for label in labels):
        return _Reading(left_out="dates")
    many = len(labels) > min(_MOST_LABELS, max(5, present / 3)) or len(labels) == present > 2
    if _PROSE.search(name) or (
        np.mean([len(label.split()) for label in labels]) >= 4 and (many or (len(labels) > 7 and counts.min() == 1))
    ):
        return _Reading(left_out="free text")
    return _Reading(left_out="an identifier, or too many labels") if many else _Reading(labels)


def _identifier(column: str, taken: set[str]) -> str:
    name = re.sub(r"\W+", "_", key(column)).strip("_")
    name = name if name.isidentifier() else "column"
    while name in taken or name in (*KEYWORDS, *FUNCTIONS, "with", "as"):
        name += "_"
    taken.add(name)
    return name


def _for_table(table: Table) -> str:
    readings = {name: _read_column(table, table.find(name) or 0) for name in table.names}
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, reading in readings.items():
        groups.setdefault(reading.labels, []).extend([] if reading.left_out else [name])
    left_out = "; ".join(f"{name or 'the first column'} ({why})" for name, (_, why) in readings.items() if why)
    if not (groups := {labels: names for labels, names in groups.items() if names}):
        raise DataError(f"no column of the table can be modelled: {left_out}")
    lines, taken, layers = [_comment(f"Left out: {left_out}.")] * bool(left_out) + [""], {"numbers", "group", "h"}, []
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
    letters = set("".join(sequences[:2000])) - set("-NX")
    alphabet = next((found for found in ("-ACGT", "-ACGU") if letters <= set(found)), "")
    unit = (
        _listed(list(map(_quoted, alphabet)), "categorical(", ")") if alphabet else f"categorical({len(AMINO_ACIDS)})"
    )
    return (
        f"\n# Each site is one of {alphabet or AMINO_ACIDS}.\nvisible v: {unit}[{len(sequences[0])}]\n\n"
        "# A Potts model: every pair of sites is coupled, and strong pairs tend to touch in the fold.\n"
        "couple v -- v as J with l2=0.0001"
    )


def _machine(layer: str, why: str, size: int) -> str:
    features = min(500, max(16, size))
    return f"\nconst features = {features}\n\n# {why}\nvisible v: {layer}\nhidden h: binary[features]\n\ncouple v -- h"


def _for_array(array: Any) -> str:
    sparse = hasattr(array, "tocsr")
    if array.dtype.kind not in "biuf" or not array.ndim or not array.shape[0]:
        raise DataError("the array must hold rows of numbers")
    shape, size = list(array.shape[1:] or [1]), int(np.prod(array.shape[1:]))
    stride = max(1, array.shape[0] * size // _SURVEYED_CELLS)
    some = np.asarray(array.data if sparse else array[::stride], np.float64)
    if np.isnan(some).all():
        raise DataError("the array holds no values")
    low, high = (float(np.nanmin(array.data if sparse else array)), float(np.nanmax(array.data if sparse else array)))
    values = set(np.unique(some[~np.isnan(some)])[:300].tolist())
    whole = all(value.is_integer() for value in values)
    if values <= {0, 1} and low >= 0 and high <= 1:
        return _machine(f"binary{shape}", "The data are zeros and ones.", size)
    if values == {-1, 1} and not sparse:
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
    data = read_data(source)
    if isinstance(data, Table):
        body = _for_table(data)
    elif isinstance(data, Folder):
        shape = list(data.pixels().shape[1:])
        body = _machine(
            f"binary{shape} with range=[0, 255]", "Each level is the chance that a pixel is on.", int(np.prod(shape))
        )
    else:
        sequences = isinstance(data, list) and all(isinstance(row, str) for row in data)
        body = (
            _for_sequences(data) if sequences else _for_array(data if hasattr(data, "tocsr") else np.asanyarray(data))
        )
    name = os.path.basename(os.path.normpath(source)) if isinstance(source, str | os.PathLike) else "the data"
    return f"{_comment(f'A starter model for {name}.')}\n{body}\n"
