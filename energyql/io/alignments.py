"""Aligned sequences in FASTA files."""

import collections
import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from energyql.errors import DataError
from energyql.extras import require
from energyql.language.spec import Layer

SUFFIXES = (".fasta", ".fa", ".faa", ".fna", ".fas", ".afa", ".a2m", ".a3m", ".mfa")
AMINO_ACIDS = "-ACDEFGHIKLMNPQRSTVWY"
# Letters for a residue that is unknown or ambiguous. They are missing cells, unless the alphabet has them.
_UNKNOWN = "XBZJN?"


def alphabet_of(layer: Layer) -> str:
    """The layer's labels if each is one letter, or else the amino acids."""
    if layer.labels and all(len(label) == 1 for label in layer.labels):
        return "".join(layer.labels)
    if not layer.categorical or layer.labels or layer.width != len(AMINO_ACIDS):
        kinds = 'categorical(21), or have letters as labels, as in categorical("-", "A", "C", "G", "U")'
        raise DataError(f"to hold sequences, layer '{layer.name}' must be {kinds}")
    return AMINO_ACIDS


def read_sequences(path: Path) -> list[str]:
    """In upper case and of one length. Lower-case insertions are removed where that is what aligns them (A3M)."""
    parser = require("Bio.SeqIO.FastaIO", "reading FASTA").SimpleFastaParser
    text = re.sub(r"(?m)^[ \t]+|^[;#].*", "", path.read_text(encoding="utf-8-sig"))
    records = [(name, "".join(letters.split()).removesuffix("*")) for name, letters in parser(io.StringIO(text))]
    if not records:
        raise DataError(f"'{path}' holds no sequences; in FASTA each follows a line that starts with '>'")
    sequences = [letters for _, letters in records]
    if len(set(map(len, sequences))) > 1:
        aligned = [re.sub(r"[a-z.]", "", letters) for letters in sequences]
        sequences = aligned if len(set(map(len, aligned))) == 1 and aligned[0] else sequences
    usual = collections.Counter(map(len, sequences)).most_common(1)[0][0]
    for row, letters in enumerate(sequences):
        if len(letters) != usual or not usual:
            cause = f"row {row} ('{records[row][0].lstrip('>')}') has {len(letters)} sites, and most have {usual}"
            raise DataError(f"'{path}' is not aligned: {cause}")
    return [letters.upper().replace(".", "-") for letters in sequences]


def encode(sequences: Sequence[str], alphabet: str) -> np.ndarray:
    """[sequences, sites]: positions in the alphabet, and -1 where the residue is unknown."""
    points = np.frombuffer("".join(sequences).upper().encode("utf-32-le"), np.uint32).reshape(len(sequences), -1)
    table = np.full(max(points.max(), *map(ord, alphabet.upper() + _UNKNOWN)) + 1, -2)
    table[list(map(ord, _UNKNOWN))] = -1
    table[list(map(ord, alphabet.upper()))] = range(len(alphabet))
    codes: np.ndarray = table[points]
    for row, site in np.argwhere(codes == -2)[:1]:
        raise DataError(
            f"row {row}, site {site}: unknown letter '{chr(points[row, site])}'; the alphabet is {alphabet}"
        )
    return codes


def decode(codes: np.ndarray, alphabet: str) -> list[str]:
    return ["".join(row) for row in np.array([*alphabet, "X"])[codes.reshape(len(codes), -1)]]
