"""Aligned sequences: FASTA, A2M, A3M, Stockholm, Clustal, and one sequence a line as CCMpred takes them."""

import collections
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from energyql.errors import DataError
from energyql.extras import require
from energyql.language.spec import Layer

FASTA_SUFFIXES = (".fasta", ".fa", ".faa", ".fna", ".fas", ".afa", ".a2m", ".a3m", ".mfa")
SUFFIXES = (*FASTA_SUFFIXES, ".sto", ".sth", ".stk", ".stockholm", ".aln", ".psicov")
AMINO_ACIDS = "-ACDEFGHIKLMNPQRSTVWY"
# Letters that are missing cells unless the alphabet has them: unknown and ambiguous residues, the rare
# selenocysteine and pyrrolysine, and a stop; and IUPAC's codes for one of several bases.
_OTHER_RESIDUES = "XBZJUO*?"
_OTHER_BASES = "NRYSWKMBDHVX?"
# An alignment is of nucleotides if this share of its letters are bases, and all the rest are ambiguous ones.
_SHARE_OF_BASES = 0.9
# HH-suite keeps structure and confidence in records of these names.
_ANNOTATION = re.compile(r"(ss|sa|aa)_(pred|conf|dssp|cit)\b")
_OPENINGS = re.compile(r"\s*(# STOCKHOLM|CLUSTAL|MUSCLE |PROBCONS |([#;].*\s+)*>.*[\r\n]+[-.A-Za-z]+\s)")

# A sequence's name and its letters.
Record = tuple[str, str]


class Alignment(NamedTuple):
    names: list[str]
    # In upper case and of one length.
    sequences: list[str]


class Encoded(dict[str, np.ndarray]):
    """An alignment as one layer's data. It keeps what the codes leave out, to be written back."""

    def __init__(self, layer: Layer, alignment: Alignment) -> None:
        super().__init__({layer.name: encode(alignment.sequences, alphabet_of(layer))})
        self.alignment = alignment


def alphabet_of(layer: Layer) -> str:
    """The layer's labels if each is one letter, or else the amino acids."""
    if layer.labels and all(len(label) == 1 for label in layer.labels):
        return "".join(layer.labels)
    if not layer.categorical or layer.labels or layer.width != len(AMINO_ACIDS):
        kinds = 'categorical(21), or have letters as labels, as in categorical("-", "A", "C", "G", "U")'
        raise DataError(f"to hold sequences, layer '{layer.name}' must be {kinds}")
    return AMINO_ACIDS


def alphabet_for(sequences: Sequence[str]) -> str:
    """That of DNA, RNA or proteins."""
    counts = collections.Counter("".join(sequences).replace("-", "").replace("N", ""))
    bases = sum(counts[base] for base in "ACGTU")
    if bases < _SHARE_OF_BASES * counts.total() or not counts.keys() <= {*"ACGTU", *_OTHER_BASES}:
        return AMINO_ACIDS
    return "-ACGU" if counts["U"] > counts["T"] else "-ACGT"


def is_alignment(text: str) -> bool:
    """By its opening, for a file whose suffix does not say."""
    return bool(_OPENINGS.match(text[:100_000]))


def _fasta_records(text: str) -> list[Record]:
    parser = require("Bio.SeqIO.FastaIO", "reading an alignment").SimpleFastaParser
    lines = io.StringIO(re.sub(r"(?m)^[ \t]+|^[;#].*", "", text))
    return [(name, "".join(letters.split())) for name, letters in parser(lines) if not _ANNOTATION.match(name)]


def _block_records(text: str, kind: str) -> list[Record]:
    """From Stockholm or Clustal, with only the match columns where the file marks them."""
    reader = require("Bio.AlignIO", "reading an alignment")
    first_line, _, rest = text.partition("\n")
    try:
        # Biopython turns the dots that pad insertions into gaps, but leaves a tilde alone.
        alignment = reader.read(io.StringIO(f"{first_line}\n{rest.replace('.', '~')}"), kind)
    except (ValueError, AssertionError) as error:
        raise DataError(f"it is not one alignment in the {kind.title()} format: {error}") from None
    records = [(record.id.replace("~", "."), str(record.seq).replace("~", ".")) for record in alignment]
    if reference := alignment.column_annotations.get("reference_annotation"):
        matches = [site for site, mark in enumerate(reference) if mark not in "~-_"]
        return [(name, "".join(letters[site] for site in matches).upper()) for name, letters in records]
    return records


def _records(text: str, suffix: str) -> list[Record]:
    # MMseqs2 ends each alignment with a null.
    text = re.sub(r"\r\n?", "\n", text.replace("\0", "")).lstrip()
    if text.startswith(("# STOCKHOLM", "CLUSTAL", "MUSCLE ", "PROBCONS ")):
        return _block_records(text, "stockholm" if text.startswith("#") else "clustal")
    if suffix in FASTA_SUFFIXES or re.search(r"(?m)^\s*>", text):
        return _fasta_records(text)
    return [(f"line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _are_aligned(sequences: Sequence[str]) -> bool:
    return len(set(map(len, sequences))) == 1 and bool(sequences[0])


def _match_columns(sequences: list[str], suffix: str) -> list[str]:
    """Without insertions, which are in lower case, and which dots pad in the other rows or nothing does."""
    text = "".join(sequences)
    if suffix in (".a2m", ".a3m") or not _are_aligned(sequences):
        matches = [re.sub(r"[a-z.]+", "", letters) for letters in sequences]
        # In a file that is all in lower case, only gaps would be left.
        return matches if _are_aligned(matches) and any(letters.strip("-") for letters in matches) else sequences
    # Elsewhere lower case alone may only mask repeats, and dots alone may be gaps.
    if text in (text.upper(), text.lower()) or "." not in text:
        return sequences
    points = np.array(sequences).view(np.uint32).reshape(len(sequences), -1)
    inserted = ((points == ord(".")) | ((points >= ord("a")) & (points <= ord("z")))).all(0)
    return [row.tobytes().decode("utf-32-le") for row in points[:, ~inserted].astype("<u4")]


def read_alignment(text: str, suffix: str) -> Alignment:
    records = _records(text, suffix)
    if not records:
        raise DataError("it holds no sequences; in FASTA each follows a line that starts with '>'")
    sequences = _match_columns([letters for _, letters in records], suffix)
    # A star after a sequence only ends it. One that has a column of its own beside residues is a stop.
    unstarred = _match_columns([letters.removesuffix("*") for _, letters in records], suffix)
    sequences = unstarred if _are_aligned(unstarred) else sequences
    usual = collections.Counter(map(len, sequences)).most_common(1)[0][0]
    for row, letters in enumerate(sequences):
        if len(letters) != usual or not usual:
            cause = f"row {row} ('{records[row][0].lstrip('>')}') has {len(letters)} sites, and most have {usual}"
            raise DataError(f"it is not aligned: {cause}")
    sequences = [letters.upper().replace(".", "-").replace("~", "-") for letters in sequences]
    return Alignment([name for name, _ in records], sequences)


def encode(sequences: Sequence[str], alphabet: str) -> np.ndarray:
    """[sequences, sites]: positions in the alphabet, and -1 where the residue is unknown."""
    letters = alphabet.upper()
    known = dict.fromkeys(_OTHER_RESIDUES + "N", -1)
    if set("ACG") < set(letters) <= set("-ACGTUN"):
        # RNA's U and DNA's T are the same base.
        known = dict.fromkeys(_OTHER_BASES, -1) | dict.fromkeys("TU", max(letters.find("T"), letters.find("U")))
    known |= {letter: code for code, letter in enumerate(letters)}
    points = np.frombuffer("".join(sequences).upper().encode("utf-32-le"), np.uint32).reshape(len(sequences), -1)
    table = np.full(max(points.max(), *map(ord, known)) + 1, -2)
    table[list(map(ord, known))] = list(known.values())
    codes: np.ndarray = table[points]
    for row, site in np.argwhere(codes == -2)[:1]:
        raise DataError(
            f"row {row}, site {site}: unknown letter '{chr(points[row, site])}'; the alphabet is {alphabet}"
        )
    return codes


def decode(codes: np.ndarray, alphabet: str) -> list[str]:
    return ["".join(row) for row in np.array([*alphabet, "X"])[codes.reshape(len(codes), -1)]]


def as_fasta(sequences: list[str], source: Alignment | None) -> str:
    """Sequences that fill in a `source` take its names, and its letters wherever those were not unknown."""
    names = source.names if source else list(map(str, range(len(sequences))))
    if source:
        unknown = re.compile(f"[{_OTHER_BASES}]" if alphabet_for(source.sequences) != AMINO_ACIDS else "[XBZJ?]")
        pairs = zip(source.sequences, sequences, strict=True)
        sequences = [unknown.sub(lambda site, new=new: new[site.start()], old) for old, new in pairs]  # type: ignore[misc]
    return "".join(f">{name}\n{letters}\n" for name, letters in zip(names, sequences, strict=True))
