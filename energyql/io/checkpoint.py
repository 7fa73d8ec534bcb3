"""The checkpoint: one safetensors file of tensors and JSON, which never runs code."""

import json
import os
from dataclasses import dataclass
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from energyql.errors import CheckpointError
from energyql.io.files import PathLike, write_atomically

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    source: str
    # Named `consts/...`, `params/...`, `learned/...`, `run/...` and `generator/DEVICE`.
    tensors: dict[str, Tensor]
    details: dict[str, Any]


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": value for name, value in tensors.items()}


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name[len(prefix) + 1 :]: value for name, value in tensors.items() if name.startswith(f"{prefix}/")}


def write(path: PathLike, checkpoint: Checkpoint) -> None:
    metadata = {
        "format": "energyql",
        "format_version": str(FORMAT_VERSION),
        "source": checkpoint.source,
        "details": json.dumps(checkpoint.details),
    }
    tensors = {
        name: value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, value in checkpoint.tensors.items()
    }
    write_atomically(path, lambda stream: stream.write(safetensors.torch.save(tensors, metadata)), CheckpointError)


def _from_version_1(details: dict[str, Any]) -> dict[str, Any]:
    """Only the record of a run differs, and an unfinished one goes on with the rows that it had set aside."""
    run = details.get("run")
    for request in filter(None, (details.get("finished"), run and run["request"])):
        if "data" in request:
            request["sampled_digest"] = request.pop("data")
    if run:
        tenth = min(run["request"]["rows"] // 10, 2000)
        run["held_out"] = tenth if tenth >= 10 else 0
        if position := run["position"]:
            position |= {"independent": None, "good_update": position["update"], "good_work": position["work"]}
    return details


def read(path: PathLike) -> Checkpoint:
    if not os.path.isfile(path):
        raise CheckpointError(f"cannot read '{path}': there is no such file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "energyql":
                raise CheckpointError(f"'{path}' is a safetensors file, but not an EnergyQL checkpoint")
            if (version := int(metadata["format_version"])) > FORMAT_VERSION:
                raise CheckpointError(
                    f"'{path}' has format version {version}, newer than this EnergyQL reads; upgrade it"
                )
            # Cloned, as the file is mapped into memory and may be replaced.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            details = json.loads(metadata["details"])
            return Checkpoint(metadata["source"], tensors, _from_version_1(details) if version == 1 else details)
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot read '{path}': {error.strerror or error}") from None
    except (safetensors.SafetensorError, KeyError, ValueError):
        hint = "; it looks like a model file, so train it first" if os.fspath(path).endswith(".eqm") else ""
        raise CheckpointError(f"'{path}' is not a checkpoint, or is truncated or damaged{hint}") from None
