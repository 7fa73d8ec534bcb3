"""SGD with momentum and Adam, on the centred gradient (Melchior, Fischer, Wiskott 2016)."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from energyql.language.spec import Coupling
from energyql.planning.terms import Bias
from energyql.training.initial import from_marginals
from energyql.training.task import Task

MOMENTUM = {"sgd": 0.5, "adam": 0.9}
SECOND_MOMENTUM, EPSILON = 0.999, 1e-6
CENTRE_RATE = 0.01
# A unit's scale stays above exp(-this) times that of its column.
_LOG_NARROWEST = 5

# A tensor, where a graph reads it from the device.
Rate = float | Tensor


class Matrix(NamedTuple):
    """A dense coupling whose weight is one parameter as it stands, read as [features of a, features of b]."""

    name: str
    a: str
    b: str


def plain_matrix(term: object) -> Matrix | None:
    if not (isinstance(term, Coupling) and term.kind == "dense" and term.plain and not term.child):
        return None
    weight, (a, b) = term.weight, term.ends
    if weight.op == "permute" and a != b:
        weight, a, b = weight.args[0], b, a
    elif weight.op in ("reshape", "symmetric"):
        weight = weight.args[0]
    return Matrix(weight.data, a, b) if weight.op == "param" else None


def unit_biases(task: Task) -> dict[str, str]:
    """For each layer whose features each have a learned bias, that parameter, be it the layer's own or hand-written."""
    spec = task.energy.spec
    found: dict[str, str] = {}
    for term in task.energy.structure.terms:
        if isinstance(term, Bias):
            field = term.field.args[0] if term.field.op == "reshape" else term.field
            found |= {term.layer: field.data} if field.op == "param" else {}
    for name, layer in spec.layers.items():
        if layer.kind.discrete and layer.bias == "unit" and f"{name}.bias" in spec.params:
            found[name] = f"{name}.bias"
    shared = [name for name in found.values() if list(found.values()).count(name) > 1]
    return {layer: name for layer, name in found.items() if name in task.learning and name not in shared}


def effective_rates(task: Task, first: int, rates: list[float]) -> list[tuple[float, float]]:
    """For updates first, first + 1, ...: the learning rate with Adam's bias correction, and the centres' rate."""
    counts = range(first + 1, first + 1 + len(rates))
    if task.optimizer == "adam":
        rates = [
            r * math.sqrt(1 - SECOND_MOMENTUM**t) / (1 - MOMENTUM["adam"] ** t)
            for r, t in zip(rates, counts, strict=True)
        ]
    return [(rate, max(CENTRE_RATE, 1 / count)) for rate, count in zip(rates, counts, strict=True)]


class Optimiser:
    def __init__(self, task: Task) -> None:
        self.task, self.biases = task, unit_biases(task)
        matrices = filter(None, map(plain_matrix, task.energy.structure.terms))
        self.centred = [m for m in matrices if m.name in task.learning and m.a in self.biases and m.b in self.biases]
        self.centred_layers = sorted({layer for matrix in self.centred for layer in (matrix.a, matrix.b)})
        # A column that is constant, or takes a few values, would otherwise shrink its scale without end.
        scales = [name for name in task.learning if name.endswith((".log_scale", ".log_gain"))]
        self.limits = {
            name: ("min", (value - _LOG_NARROWEST).to(task.like))
            if name.endswith("scale")
            else ("max", (value + 2 * _LOG_NARROWEST).to(task.like))
            for name, value in from_marginals(task.base(), task.whole, scales).items()
        }

    def _scales(self) -> dict[str, Tensor]:
        found, base = {}, self.task.base()
        for layer in base.energy.spec.layers.values():
            for short, scale in (
                {} if layer.kind.discrete or layer.unit == "real" else base.unit(layer.name).natural_scales()
            ).items():
                if (name := f"{layer.name}.{short}") in base.params:
                    found[name] = scale.reshape(*base.params[name].shape, -1)[..., 0]
        return found

    def steps(self, gradients: Mapping[str, Tensor], rate: Rate) -> dict[str, Tensor]:
        """Each operation takes all the tensors in one call."""
        each = list(gradients.values())
        first = [self.task.stored(f"first/{name}", gradient) for name, gradient in gradients.items()]
        if self.task.optimizer == "sgd":
            torch._foreach_mul_(first, MOMENTUM["sgd"])
            torch._foreach_add_(first, each)
            return dict(zip(gradients, torch._foreach_mul(first, rate), strict=True))
        second = [self.task.stored(f"second/{name}", gradient) for name, gradient in gradients.items()]
        torch._foreach_mul_(second, SECOND_MOMENTUM)
        torch._foreach_addcmul_(second, each, each, 1 - SECOND_MOMENTUM)
        torch._foreach_lerp_(first, each, 1 - MOMENTUM["adam"])
        roots = torch._foreach_sqrt(second)
        torch._foreach_add_(roots, EPSILON)
        steps = torch._foreach_div(first, roots)
        torch._foreach_mul_(steps, rate)
        return dict(zip(gradients, steps, strict=True))

    @torch.no_grad()
    def step(
        self, ascent: dict[str, Tensor], means: Mapping[str, Tensor], rate: Rate, centre_rate: Rate, decay: float
    ) -> None:
        """Go up the gradient of the likelihood, which this may overwrite. `means` are the batch's mean features."""
        task = self.task
        centre = {
            n: self.task.stored(f"centre/{n}", means[n]).lerp_(means[n], centre_rate).view(-1)
            for n in self.centred_layers
        }
        for name, a, b in self.centred:
            gradient, share = ascent[name].view(len(centre[a]), -1), -0.5 if a == b else -1
            gradient.addr_(centre[a], ascent[self.biases[b]].view(-1), alpha=share)
            gradient.addr_(ascent[self.biases[a]].view(-1), centre[b], alpha=share)
            if a == b:
                units, width = task.energy.spec.layers[a].size, task.energy.spec.layers[a].width
                gradient.view(units, width, units, width).diagonal(0, 0, 2).zero_()
        scales = self._scales()
        for name, gradient in ascent.items():
            param, value = task.energy.spec.params[name], task.params[name]
            if l2 := param.l2 + decay * task.decayed(name):
                gradient.add_(value, alpha=-2 * l2)
            if param.l1:
                gradient.add_(value.sign(), alpha=-param.l1)
        steps = self.steps({name: g * scales[name] if name in scales else g for name, g in ascent.items()}, rate)
        steps |= {name: steps[name] * scale for name, scale in scales.items() if name in steps}
        torch._foreach_add_([task.params[name] for name in steps], list(steps.values()))
        for name, (side, limit) in self.limits.items():
            task.params[name].clamp_(**{side: limit})
        for name, a, b in self.centred:
            step = steps[name].view(len(centre[a]), -1)
            task.params[self.biases[a]].view(-1).addmv_(step, centre[b], alpha=-1)
            if a != b:
                task.params[self.biases[b]].view(-1).addmv_(step.T, centre[a], alpha=-1)
