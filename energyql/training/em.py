"""Updates by expectation-maximisation: a model's weights to a mixture's probabilities, and back."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from energyql.energy.expressions import evaluate
from energyql.energy.state import align
from energyql.planning.families import Mixture
from energyql.training import mixtures
from energyql.training.initial import moments_of
from energyql.training.mixtures import Fit, Rows, Sums
from energyql.training.task import Knobs, Task

# Cross-validation reads that many rows at least and at most, and between them about that many cells.
_FEWEST_ROWS, _MOST_ROWS, _SELECTION_CELLS = 1000, 6000, 60_000
# EM has converged when an update changes the log-likelihood by less than this for each cell of the emptiest column.
_LEAST_GAIN = 1e-4
# Numbers in the arrays of one step on one run of rows, and in the rows that are kept ready from step to step.
_CHUNK_NUMBERS = 2**20
_KEPT_NUMBERS = 2**25
# In the store, once it has.
CONVERGED = "converged"


class Em:
    """An update is one accelerated step on all the rows."""

    def __init__(self, task: Task, parts: Mixture) -> None:
        self.task, self.parts, spec = task, parts, task.energy.spec
        self.discrete = [spec.layers[name] for name in parts.weights if spec.layers[name].kind.discrete]
        self.none = task.like.new_zeros(0, dtype=torch.float64)
        widths = torch.tensor([layer.states for layer in self.discrete for _ in range(layer.size)], dtype=torch.long)
        self.owners = torch.arange(len(widths)).repeat_interleave(widths).to(task.like.device)
        self.centre = self.scale = self.none
        if parts.gaussian:
            with torch.no_grad():
                fitted = (
                    task.base()
                    .unit(parts.gaussian.name)
                    .fitted(moments_of(task.base(), task.whole, parts.gaussian.name))
                )
            self.centre, self.scale = fitted["mean"].flatten(), fitted["log_scale"].exp().flatten()
        self._kept: list[Rows] = []

    def cost(self, knobs: Knobs) -> float:
        return 1000 + self.task.batch_size * self.parts.hidden.width * (len(self.centre) + len(self.owners) / 20) / 50

    def _rows(self, positions: Tensor) -> Rows:
        task, nothing = self.task, self.none.view(len(positions), 0)
        # Probabilities stay as they are, which is what the average over their draws would come to.
        state, masks = task.data.batch(task.base().with_rows({}, 1), positions)
        weights = torch.ones(len(positions)) if task.data.weights is None else task.data.weights[positions]
        gaps = {name: masks.get(name, torch.zeros_like(state[name], dtype=torch.bool)) for name in state}
        numbers, missing, marks = nothing, nothing.bool(), [nothing]
        if layer := self.parts.gaussian:
            missing = gaps[layer.name].flatten(1)
            numbers = (state[layer.name].flatten(1) - self.centre) / self.scale * ~missing
        for layer in self.discrete:
            value = state[layer.name]
            hot = functional.one_hot(value, layer.width) if layer.categorical else torch.stack([1 - value, value], -1)
            marks.append((hot * ~align(gaps[layer.name], hot)).flatten(1).double())
        return Rows(numbers, missing, torch.cat(marks, 1), weights.to(numbers), self.owners)

    def _weight(self, name: str) -> Tensor:
        """[categories, features], as a view of the parameter."""
        term = self.parts.weights[name]
        return self.task.params[term.name].T if term.ends[0] == name else self.task.params[term.name]

    def _read(self) -> Fit:
        params, hidden = self.task.params, self.parts.hidden
        log_prior, nothing = params[f"{hidden.name}.bias"][0].double(), self.none.view(hidden.width, 0)
        means, precision, logits = nothing, self.none.view(0, 0), [nothing]
        if layer := self.parts.gaussian:
            own = params[f"{layer.name}.log_scale"].flatten().double().exp() / self.scale
            inner, fields = torch.eye(layer.size).to(own), self._weight(layer.name).double()
            if self.parts.lateral:
                inner = inner - evaluate(self.task.energy.spec.weights[self.parts.lateral], self.task.base())[0]
            shifts = torch.linalg.solve(inner, fields.T).T
            means = (params[f"{layer.name}.mean"].flatten() - self.centre) / self.scale + shifts * own
            precision, log_prior = inner / own / own[:, None], log_prior + (shifts * fields).sum(1) / 2
        for layer in self.discrete:
            field = (self._weight(layer.name) + params[f"{layer.name}.bias"].flatten()).double()
            field = field.view(len(field), layer.size, -1)
            field = field if layer.categorical else functional.pad(field, (1, 0))
            log_prior = log_prior + field.logsumexp(2).sum(1)
            logits.append(field.log_softmax(2).flatten(1))
        return Fit(log_prior.log_softmax(0), means, precision, torch.cat(logits, 1))

    def _write(self, fit: Fit) -> None:
        params, bias = self.task.params, fit.log_prior
        if layer := self.parts.gaussian:
            own = fit.precision.diagonal().rsqrt()
            inner, shifts = fit.precision * own * own[:, None], fit.means / own
            params[f"{layer.name}.mean"].view(-1).copy_(self.centre)
            params[f"{layer.name}.log_scale"].view(-1).copy_((own * self.scale).log())
            if self.parts.lateral:
                params[self.parts.lateral].copy_(-inner).fill_diagonal_(0)
            self._weight(layer.name).copy_(shifts @ inner)
            bias = bias - (shifts @ inner * shifts).sum(1) / 2
        sizes = [layer.size * (layer.states or 0) for layer in self.discrete]
        for layer, logits in zip(self.discrete, fit.log_shares.split(sizes, 1) if sizes else (), strict=True):
            if not layer.categorical:
                logits, bias = logits[:, 1::2] - logits[:, ::2], bias + logits[:, ::2].sum(1)
            self._weight(layer.name).copy_(logits)
            params[f"{layer.name}.bias"].zero_()
        params[f"{self.parts.hidden.name}.bias"][0].copy_(bias)

    def _select(self) -> None:
        task, data = self.task, self.task.data
        count = max(_FEWEST_ROWS, min(_MOST_ROWS, _SELECTION_CELLS // (len(self.centre) + 1)))
        some = torch.randperm(len(data), generator=task.generator, device=task.like.device)[:count].cpu()
        fit, ridge = mixtures.select(self._rows(some), self.parts.hidden.width, task.generator)
        task.store["mixture/ridge"] = torch.tensor(ridge * len(some) / len(data), dtype=torch.float64)
        self._write(fit)
        task.group.follow([*task.params.values(), task.store["mixture/ridge"]])

    def _chunks(self) -> Iterator[Rows]:
        """This process's share of the rows, a run at a time."""
        if self._kept:
            yield from self._kept
            return
        positions = self.task.group.share(torch.arange(len(self.task.data)))
        numbers, marks = len(self.centre), len(self.owners)
        size = max(64, _CHUNK_NUMBERS // ((numbers + 1) * self.parts.hidden.width + marks))
        chunks = map(self._rows, positions.split(size))
        if len(positions) * (numbers + marks) < _KEPT_NUMBERS:
            self._kept = list(chunks)
        yield from self._kept or chunks

    def _step(self, fit: Fit, ridge: float) -> tuple[float, Fit]:
        totals: dict[str, Tensor] = {}
        for rows in self._chunks():
            scores, sums = mixtures.expect(fit, rows)
            weight = rows.weights.sum()
            parts = {name: weight * value for name, value in sums._asdict().items()}
            parts |= {"score": scores @ rows.weights, "weight": weight}
            totals = {name: value + totals.get(name, 0) for name, value in parts.items()}
        weight = totals.pop("weight")
        means = self.task.group.average({name: value / weight for name, value in totals.items()}, weight)
        score = float(means.pop("score"))
        return score, mixtures.maximise(Sums(**means), self.owners, len(self.task.data), ridge)

    @functools.cached_property
    def _least_gain(self) -> float:
        present = torch.cat([mixtures.cells_present(rows)[None] for rows in self._chunks()]).sum(0)
        present = self.task.group.average({"cells": present}, present.new_ones(()))["cells"] * self.task.group.size
        return _LEAST_GAIN * mixtures.fewest(present) / len(self.task.data)

    @torch.no_grad()
    def advance(self, knobs: Knobs, batches: Tensor, rates: list[float], first: int) -> None:
        task = self.task
        if task.untrained and not first:
            self._select()
        ridge = float(task.store.get("mixture/ridge", 1 / len(task.data)))
        fit = self._read()
        # Categories that are not in use stay out of the sums, which would cost as much for them as for the rest.
        used = fit.log_prior > mixtures.UNUSED / 2
        fit, gain = mixtures.accelerated(fit.of(used), functools.partial(self._step, ridge=ridge), self.owners)
        self._write(fit.padded(len(used)))
        if gain < self._least_gain:
            task.store[CONVERGED] = torch.tensor(True)
