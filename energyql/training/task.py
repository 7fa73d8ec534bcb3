"""What one stage of training works on."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from energyql.energy.graph import Energy
from energyql.energy.state import State
from energyql.io.data import Dataset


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
    data: Dataset
    generator: torch.Generator
    # Names of the parameters that learn.
    learning: list[str]
    positive: str
    optimizer: str
    batch_size: int
    chains: int
    predict: list[str] = field(default_factory=list)
    generative: float = 1.0
    # Everything else that training carries from one update to the next, so that one dict saves or restores it:
    # `first/` and `second/` moments, `centre/`, `chains/`, `rows/`, `aux/`, `recognition/`, `ladder/` and `frozen/`.
    store: dict[str, Tensor] = field(default_factory=dict)

    def base(self) -> State:
        return self.energy.state(self.params, self.like)

    def decayed(self, name: str) -> bool:
        return self.energy.spec.params[name].layer is None
