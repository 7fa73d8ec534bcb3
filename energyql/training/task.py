"""What one stage of training works on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from energyql import ops
from energyql.energy.graph import Energy
from energyql.energy.state import State
from energyql.io.data import Dataset
from energyql.sampling.kernel import Aux
from energyql.sampling.sweep import Sweep
from energyql.training.processes import Group


@dataclass
class Knobs:
    """The settings that the loop may change between cycles, where the user left them open."""

    method: str
    lr: float
    steps: int
    # An l2 penalty on the weights, added when held-out rows show overfitting.
    decay: float = 0.0


@dataclass
class Task:
    energy: Energy
    params: dict[str, Tensor]
    like: Tensor
    # The rows of the present cycle, and all that the stage has. What is worked out once must come from the latter, or
    # it would depend on the cycle in which a run was resumed.
    data: Dataset
    whole: Dataset
    generator: torch.Generator
    # Names of the parameters that learn.
    learning: list[str]
    positive: str
    optimizer: str
    batch_size: int
    chains: int
    predict: list[str] = field(default_factory=list)
    generative: float = 1.0
    # Whether no parameter was trained or set before.
    untrained: bool = False
    # The parameters that this run started from the data's marginals.
    from_data: list[str] = field(default_factory=list)
    # The replay buffer's size, or 0 for none, and the share of its chains that restart from noise.
    buffer: int = 0
    restart: float = 0.0
    # The deviation of the noise that is added to some layers of the data.
    smoothing: dict[str, Tensor] = field(default_factory=dict)
    # Denoising's input layer for the level, and its levels: several that all units share, or one for each unit.
    noise: str | None = None
    levels: Tensor | dict[str, Tensor] = field(default_factory=dict)
    # Everything else that training carries from one update to the next, so that one dict saves or restores it:
    # `first/` and `second/` moments, `centre/`, `chains/`, `replay/`, `rows/`, `aux/`, `recognition/`, `ladder/` and
    # `frozen/`.
    store: dict[str, Tensor] = field(default_factory=dict)
    group: Group = field(default_factory=Group)
    # The update being taken, and the samplers made so far, each with what it had adapted when it was new.
    update: int = 0
    sweeps: dict[Any, tuple[Sweep, list[Aux]]] = field(default_factory=dict)
    # The tables of `rows/` in which every row is known to have a chain, which saves asking the device.
    settled: dict[str, Tensor] = field(default_factory=dict)

    def base(self) -> State:
        return self.energy.state(self.params, self.like)

    @torch.no_grad()
    def set_params(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self.params[name].copy_(value)

    @property
    def key(self) -> int:
        """With an update's number it fixes a compiled kernel's draws, however updates fall into calls."""
        if "key" not in self.store:
            self.store["key"] = torch.tensor(ops.new_key(self.generator))
        return int(self.store["key"])

    def rows_swept(self, knobs: Knobs) -> int:
        """About how many times an update passes one row through the model."""
        return 3 * self.batch_size + (2 + knobs.steps * (8 if knobs.method == "pt" else 1)) * self.chains

    def decayed(self, name: str) -> bool:
        return self.energy.spec.params[name].layer is None

    def stored(self, key: str, like: Tensor) -> Tensor:
        """That entry of the store, which starts at zero."""
        if key not in self.store:
            self.store[key] = torch.zeros_like(like)
        return self.store[key]

    @property
    def weighs_batches(self) -> bool:
        """A batch that holds every row weighs them. Smaller ones draw rows by weight, which keeps steps even."""
        return self.batch_size >= len(self.whole)

    def batch_weights(self, rows: Tensor) -> Tensor:
        """They average 1 along the last axis."""
        if self.data.weights is None or not self.weighs_batches:
            return self.like.new_ones(rows.shape)
        weights = self.data.weights_at(rows)
        return (weights / weights.mean(-1, keepdim=True)).to(self.like)
