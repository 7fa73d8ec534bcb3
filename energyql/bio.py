"""Protein families: alignments, sequence weights, mutation scores and contacts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from energyql import ops
from energyql.energy.expressions import evaluate
from energyql.errors import DataError, EnergyQLError
from energyql.io import alignments
from energyql.io.files import PathLike, format_suffix, read_text
from energyql.io.readers import reading
from energyql.language.spec import Coupling, Layer
from energyql.model import Model
from energyql.torch_modes import in_plain_mode

ALPHABET = alignments.AMINO_ACIDS
_COMPARED = 2**24
# Sequences drawn to learn how much a hidden unit varies, and the sweeps that they get.
_DRAWS, _SWEEPS = 1000, 200


def read_fasta(path: PathLike, alphabet: str = ALPHABET) -> np.ndarray:
    """[sequences, sites]: each letter's position in the alphabet, and -1 for an unknown residue such as X.

    It reads A2M, A3M, Stockholm, Clustal and CCMpred's files too, and keeps their match columns.
    """
    with reading(path):
        return alignments.encode(
            alignments.read_alignment(read_text(Path(path)), format_suffix(path)).sequences, alphabet
        )


def sequences(msa: Any, alphabet: str = ALPHABET) -> list[str]:
    """The letters of each row."""
    return alignments.decode(_integers(msa), alphabet)


def _integers(msa: Any) -> np.ndarray:
    msa = np.ma.filled(msa.astype(int), -1) if isinstance(msa, np.ma.MaskedArray) and msa.dtype.kind in "iu" else msa
    array = np.asarray(msa.cpu() if isinstance(msa, Tensor) else msa)
    if array.ndim != 2 or array.dtype.kind not in "iu" or not array.size or array.min() < -1 or array.max() > 126:
        raise DataError("an alignment is an array of small integers, [sequences, sites], as read_fasta gives")
    return array


def weights(msa: Any, identity: float = 0.8) -> np.ndarray:
    """For each sequence, one over how many, itself included, agree with it at that share of the sites or more."""
    if not 0 <= identity <= 1:
        raise EnergyQLError(f"identity is a share from 0 to 1, not {identity!r}")
    codes = _integers(msa).astype(np.int8)
    most = codes.shape[1] - int(np.ceil(identity * codes.shape[1] - 1e-9))
    if ops.tuned(torch.device("cpu"), torch.float32):
        from energyql.ops.neighbours import count_within

        return np.divide(1, count_within(codes, most))  # type: ignore[no-any-return]
    rows = torch.from_numpy(codes).float()
    counts = [(torch.cdist(some, rows, 0) <= most).sum(1) for some in rows.split(max(1, _COMPARED // len(rows)))]
    return torch.cat(counts).double().reciprocal().numpy()


def _sites(model: Model) -> Layer:
    layers = [model.spec.layers[name] for name in model.spec.observed]
    if len(layers) != 1 or not layers[0].categorical or layers[0].role != "visible":
        raise EnergyQLError("this needs a model of an alignment: one visible layer, of categorical sites")
    return layers[0]


@in_plain_mode
@torch.no_grad()
def mutation_scores(model: Model, sequence: str | Sequence[int] | np.ndarray | Tensor) -> np.ndarray:
    """[sites, letters]: log p(mutant) - log p(sequence) for every single substitution. Higher is better tolerated."""
    layer = _sites(model)
    wild = alignments.encode([sequence], alignments.alphabet_of(layer)) if isinstance(sequence, str) else sequence
    wild = torch.as_tensor(wild).reshape(1, -1).cpu()
    if wild.shape[1] != layer.size:
        raise DataError(f"the sequence has {wild.shape[1]} sites, and the model {layer.size}")
    mutants, number = wild.repeat(layer.size * layer.width, 1), torch.arange(layer.size * layer.width)
    mutants[number, number // layer.width] = (number % layer.width).to(mutants.dtype)
    energies = model.free_energy(torch.cat([wild, mutants])).double().cpu().numpy()
    return (energies[0] - energies[1:]).reshape(layer.size, layer.width)  # type: ignore[no-any-return]


def _pair_weights(model: Model, layer: Layer) -> Tensor:
    """Between the layer's features. A hidden unit adds the product of its weights, times its variance."""
    base, parts, drawn = model._base(), [], None
    for term in model._energy.structure.terms:
        if isinstance(term, Coupling) and term.kind == "dense" and term.plain and layer.name in term.layers:
            weight = evaluate(term.weight, base)[0]
            if other := min(term.layers - {layer.name}, default=None):
                drawn = drawn or base.with_rows(
                    model.sample(_DRAWS, steps=_SWEEPS, init=_chain_starts(model, layer)), _DRAWS
                )
                spread = drawn.feature(other) - drawn.unit(other).feature(
                    model({layer.name: drawn[layer.name]}, other)[other]
                )
                weight = weight if term.ends[0] == layer.name else weight.T
                weight = weight * spread.flatten(1).square().mean(0) @ weight.T
            parts.append(weight)
    if not parts:
        raise EnergyQLError(f"contacts come from dense couplings of '{layer.name}', and the model has none")
    return torch.stack(parts).sum(0)


def _chain_starts(model: Model, layer: Layer) -> Tensor | None:
    known = next((start[layer.name] for start in model._starts() if layer.name in start), None)
    return None if known is None else known[torch.arange(_DRAWS) % len(known)]


@in_plain_mode
@torch.no_grad()
def contacts(model: Model) -> np.ndarray:
    """[sites, sites]: the strength of each pair's coupling, less the average product (Dunn, Wahl, Gloor 2008).

    The strength is the Frobenius norm in the zero-sum gauge, without the gap.
    """
    layer = _sites(model)
    pairs = _pair_weights(model, layer).double().view(layer.size, layer.width, layer.size, layer.width)
    pairs = pairs - pairs.mean(1, keepdim=True)
    pairs = pairs - pairs.mean(3, keepdim=True)
    gap = int(layer.labels[:1] == ("-",) or (not layer.labels and layer.width == len(ALPHABET)))
    norms = pairs[:, gap:, :, gap:].square().sum((1, 3)).sqrt().fill_diagonal_(0)
    product = norms.sum(0) * norms.sum(1, keepdim=True) / norms.sum().clamp(min=1e-300)
    return (norms - product).fill_diagonal_(0).cpu().numpy()
