"""Scoring a model between cycles of training, and deciding what the next cycle changes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from energyql.energy.target import conditioned, without
from energyql.evaluation.likelihood import Evaluator
from energyql.io.checkpoint import under
from energyql.io.data import Dataset
from energyql.planning import families
from energyql.sampling.modes import Survey, imputed
from energyql.sampling.sweep import Sweep
from energyql.training import chains
from energyql.training.dropped import held_out_scores
from energyql.training.task import Knobs, Task

_FEWEST_ROWS, _MOST_ROWS, _COSTLY_WORK = 200, 2000, 2 * 10**9
_MOST_STEPS = 24
# For an error that has no bound. A checkpoint's JSON cannot hold infinity.
_UNKNOWN = 1e30
_CONFIDENCE = 0.95
# In nats. Chance can make a gap between training and held-out rows negative, though more rows always help a little.
_LEAST_GAP = 0.05


@dataclass(frozen=True)
class Score:
    """Mean log-likelihoods, or under `predict` minus the loss; and how far off the estimates may be."""

    train: float
    valid: float
    error: float
    # The standard error of train - valid, from the rows that happened to fall in each.
    chance: float
    # The gain over independent marginals that chance could explain, from comparing the held-out rows one by one.
    margin: float = 0.0


IMPROPER = Score(-1e30, -1e30, 0.0, 0.0)


def _some(data: Dataset, count: int) -> Dataset:
    return data if len(data) <= count else data.subset(torch.linspace(0, len(data) - 1, count).long())


def _margin(differences: Tensor) -> float:
    """What their mean must pass in a one-sided t-test. One or two rows can show anything."""
    from scipy.special import stdtrit

    count = len(differences)
    if count <= 2:
        return _UNKNOWN
    return float(stdtrit(count - 1, _CONFIDENCE)) * float(differences.std()) / math.sqrt(count)


def _likelihoods(task: Task, parts: list[Dataset], microseconds: float) -> Iterator[tuple[Tensor, float]]:
    """For each part: its rows' scores, and how far off their mean may be."""
    spec, generator, share = task.energy.spec, task.generator, task.generative if task.predict else 1.0
    starts = [found for found in (under("chains", task.store),) if found]
    whole = Evaluator(
        generator, starts, under("recognition", task.store), microseconds / 2, 0.1, math.log2(microseconds * 50)
    )
    half, log_z = replace(whole, microseconds=microseconds / 4), None
    # Probabilities are drawn alike every time, so that scores differ by the model and not by the data.
    draws = torch.Generator(task.like.device).manual_seed(0)
    for part in parts:
        state, masks = part.batch(task.base(), None, draws)
        found = [(1.0, half.log_marginal(state, masks, len(part), quick=True))]
        if task.predict:
            found.append((share - 1, half.log_marginal(*without(state, masks, task.predict), len(part), quick=True)))
        inputs = state.with_rows({name: state[name] for name in spec.named("input")}, state.rows)
        if share and (inputs or log_z is None):
            evaluator = replace(half if inputs else whole, starts=[*starts, dict(imputed(state, masks, generator))])
            log_z = evaluator.log_partition(inputs if inputs else inputs.with_rows({}, 1))
        found += [(-share, log_z)] if log_z else []
        values = torch.stack([factor * estimate.rows.expand(len(part)) for factor, estimate in found]).sum(0)
        yield values, sum(abs(factor) * (estimate.high - estimate.low) / 4 for factor, estimate in found)


@torch.no_grad()
def score(
    task: Task, train: Dataset, valid: Dataset | None, microseconds: float, most_rows: int, rival: Tensor | None
) -> tuple[Score, Tensor]:
    """The score, and each held-out row's. `rival` has those of independent marginals."""
    spec, sparse = task.energy.spec, families.bipartite(task.energy.spec)
    layout = task.energy.structure.layout(spec.modelled)
    costly = not sparse and (spec.named("input") or task.positive != "exact" or task.data.has_missing)
    # The same rows every time: fewer of them where each needs an estimate of its own.
    affordable = 0 if layout.sliding else _COSTLY_WORK // (200 * layout.size[0] + layout.size[1])
    rows = max(_FEWEST_ROWS, min(_MOST_ROWS, affordable)) if costly else _MOST_ROWS
    parts = [_some(data, min(rows, most_rows)) for data in (train, valid) if data is not None]
    if sparse:
        found = [(held_out_scores(task, sparse, part), 0.0) for part in parts]
    else:
        found = list(_likelihoods(task, parts, microseconds))
    means = [
        float((values if part.weights is None else values * part.weights.to(values.device)).mean())
        for part, (values, _) in zip(parts, found, strict=True)
    ]
    chance = sum(float(values.var(correction=0)) / len(values) for values, _ in found) ** 0.5
    held_out = found[-1][0]
    margin = 0.0 if rival is None or rival.shape != held_out.shape else _margin(held_out - rival)
    return Score(means[0], means[-1], max(error for _, error in found), chance, margin), held_out


@torch.no_grad()
def has_separated_modes(task: Task, in_trouble: bool) -> bool:
    """Whether chains started at the data stay in a few separate modes, whose weights they then cannot learn."""
    if task.energy.spec.named("input"):
        return False
    target, blank = conditioned(task.base().with_rows({}, 128), {})
    sweep = Sweep(target, blank, task.generator)
    # Tempering a large model costs so much that it waits for plain chains to fail.
    if sweep.cost(target, 128) > (150 if sweep.compiled and not in_trouble else 3000):
        return False
    state = sweep.run(replace(target, adapt=True), chains.at_data(task, target, blank), 16)
    groups = Survey(target, state, sweep, 32 if sweep.compiled else 4).clusters(torch.arange(128))
    return 1 < len(groups) <= (24 if in_trouble else 8) and len(groups[1]) > 3


def is_better(now: Score, best: Score | None) -> bool:
    """A tie goes to the later model, but one that is hard to score is not given the benefit of the doubt."""
    return best is None or now.valid - now.error > best.valid - 2 * best.error - 1e-4 * abs(best.valid)


def beats(score: Score, independent: Score, on_trial: bool) -> bool:
    """Whether a model is to be preferred to independent marginals.

    One that is `on_trial` must gain more than chance could explain. Any other must only not lose that much. An
    estimate's own error counts for the model, as it says nothing of what was learned.
    """
    gain = score.valid - independent.valid + 2 * (score.error + independent.error)
    return gain > (score.margin if on_trial else -score.margin)


def with_more_rows(score: Score, share: float) -> Score:
    """What a small model would score if it were also given that share of all rows, which it has not seen.

    Its held-out loss exceeds the least possible by half its gap to the training rows, and that falls as one over the
    rows (Akaike).
    """
    return replace(score, valid=score.valid + share * max(_LEAST_GAP, score.train - score.valid) / 2)


@torch.no_grad()
def evidence_decay(task: Task, now: Score, offset: float) -> float:
    """An l2 penalty from how much better training rows score than held-out ones.

    That gap times the rows counts the parameters in effective use (Akaike), and MacKay's evidence rule sets the
    penalty to that count over twice the squared weights. Held-out scores peak at about 1.5 times that.
    """
    size = sum(float(task.params[name].square().sum()) for name in task.learning if task.decayed(name))
    # An untrained model's scores may scatter far more widely than these, and its offset with them.
    offset = max(-2 * now.chance, min(2 * now.chance, offset))
    # With the offset taken out, the rows' own difficulty leaves less than half of the gap's error.
    gap = now.train - now.valid - offset - 0.4 * now.chance
    return 0.75 * max(0.0, gap) / size if size else 0.0


def gentler(knobs: Knobs, failures: int) -> Knobs:
    """For when chains could not keep up with the weights. Later failures may be noise, so count for less."""
    factor = 1.4 if failures else 2.5
    more = min(_MOST_STEPS, math.ceil(knobs.steps * min(2, factor)))
    return replace(knobs, lr=knobs.lr / factor, steps=max(knobs.steps, more))
