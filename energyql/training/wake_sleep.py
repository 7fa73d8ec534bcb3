"""The sleep half of up-down training (Hinton, Osindero, Teh 2006)."""

import torch

from energyql.energy.state import State
from energyql.energy.target import conditioned
from energyql.evaluation import variational
from energyql.language.spec import Coupling
from energyql.planning.depth import recognised
from energyql.planning.layout import Layout
from energyql.training.optimiser import Optimiser, Rate
from energyql.training.task import Task


def corrected(layout: Layout) -> list[str]:
    """The parameters that the upward pass reads, and learns corrections to."""
    order = recognised(layout)
    couplings = [term for name in order for term in layout.touching[name] if isinstance(term, Coupling)]
    weights = {name for term in couplings if term.layers.isdisjoint(layout.summed) for name in term.weight.params}
    return [name for name, param in layout.spec.params.items() if param.layer in order or name in weights]


def sleep(task: Task, optimiser: Optimiser, dream: State, rate: Rate) -> None:
    """Teach the upward pass to recover the hidden layers behind the model's own samples."""
    spec = task.energy.spec
    with torch.no_grad():
        known = set(spec.named("visible", "input"))
        base = task.base()
        target = conditioned(base.with_rows({name: dream[name] for name in known}, dream.rows), {})[0]
        dream = base.with_rows(dict(dream), dream.rows)
    order = recognised(target.layout)
    corrections = {
        name: task.stored(f"recognition/{name}", base.params[name]).detach().requires_grad_()
        for name in corrected(target.layout)
    }
    reader, total = variational.recognising(dream, corrections), base.like.new_zeros(())
    for name in order:
        total = total + variational.log_probability(variational.recognition(target, reader, name, known), reader).mean()
        known.add(name)
    if total.requires_grad:
        gradients = torch.autograd.grad(total, list(corrections.values()), materialize_grads=True)
        named = {f"recognition/{name}": gradient for name, gradient in zip(corrections, gradients, strict=True)}
        for name, step in optimiser.steps(task.group.average(named, base.like.new_ones(())), rate).items():
            task.store[name].add_(step)
