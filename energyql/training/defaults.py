"""Where the learning rate and the number of sweeps start, read from the model and the data."""

import math

import torch

from energyql.language.spec import Coupling, Spec, Term
from energyql.planning import families
from energyql.planning.plan import Stage
from energyql.training.dropped import cells_a_row
from energyql.training.task import Knobs, Task


def _fan_in(term: Term, spec: Spec) -> int:
    """About how many weights meet at one unit. Adam moves them all alike, so their field moves that much faster."""
    if isinstance(term, Coupling) and term.kind != "dense":
        return term.weight.size // min(term.weight.shape[:2]) if term.kind == "conv" else 1
    return max((spec.layers[name].size for name in term.layers), default=1)


@torch.no_grad()
def _largest_variance(task: Task) -> float:
    """Of the data along any direction, with spins counted as bits. It limits the rate at which SGD is stable."""
    state = task.data.batch(task.base(), torch.linspace(0, len(task.data) - 1, min(len(task.data), 512)).long())[0]
    rows = torch.cat([state.feature(n).flatten(1) / (1 + (state.unit(n).layer.unit == "spin")) for n in state], 1)
    rows = rows - rows.mean(0)
    gram = rows @ rows.T / len(rows)
    vector = gram[gram.diagonal().argmax()]
    for _ in range(16):
        vector = gram @ torch.nn.functional.normalize(vector, dim=0)
    return float(vector.norm())


def default_knobs(task: Task, stage: Stage, pretrained: bool) -> Knobs:
    spec, terms = task.energy.spec, task.energy.structure.terms
    layout = task.energy.structure.layout(spec.modelled)
    weights = [spec.params[name].shape for name in task.learning if spec.params[name].net]
    if stage.method == "em":
        return Knobs(stage.method, 1.0, 1)
    if parts := families.bipartite(spec):
        return Knobs(stage.method, min(0.03, 0.05 / cells_a_row(task, parts) ** 0.5), 1)
    if weights:
        lr = min(0.005, 0.04 / max(math.prod(shape[1:]) for shape in weights) ** 0.5)
    elif task.optimizer == "adam":
        lr = min(0.03, 0.15 / max((_fan_in(term, spec) for term in terms), default=1) ** 0.5)
    elif all(layer.switch for layer in spec.layers.values()):
        # A step in a weight moves the energy four times as far for each end that is a spin.
        spins = max((sum(spec.layers[name].unit == "spin" for name in term.layers) for term in terms), default=0)
        lr = 0.35 / max(1, _largest_variance(task)) ** 0.5 / 4**spins
    else:
        lr = 0.01
    if pretrained and task.optimizer == "adam":
        # Adam's steps do not shrink as the gradient does, and would undo what pretraining learned.
        lr /= 20 if stage.positive == "up_down" else 10
    elif stage.method == "ptt":
        # Each frozen copy inherits the errors of the last, so the trajectory should be short.
        lr /= 4
    if layout.neural:
        return Knobs(stage.method, lr, 10 if layout.narrow else 20)
    within = [
        term.ends[0] for term in terms if isinstance(term, Coupling) and term.kind == "dense" and len(term.layers) == 1
    ]
    if any(spec.layers[name].categorical for name in within):
        # A Potts model's chains are slow to enter a mode of rare letters, which grows unchecked until they do.
        return Knobs(stage.method, lr / 2, 8)
    return Knobs(stage.method, lr, 1 if stage.method == "cd" and stage.shallow else 3)
