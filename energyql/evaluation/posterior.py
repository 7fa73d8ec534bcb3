"""Posterior means of all that the data leaves out."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from energyql.energy.state import State
from energyql.energy.target import Conditional, Target, conditioned
from energyql.errors import EnergyQLError
from energyql.evaluation import exact, quadrature, variational
from energyql.evaluation.exact import Masks
from energyql.planning.depth import is_belief_network
from energyql.sampling.annealing import Annealer
from energyql.sampling.equilibrium import mixing_sweeps, warn_unmixed
from energyql.sampling.sweep import Sweep, draw_children, draw_factorised, from_parents

METHODS = ("exact", "sampled", "mean_field")
Means = dict[str, Tensor]

_WORK = 1e7
_FEWEST_DRAWS, _MOST_DRAWS = 64, 16384
# log2 of the work for one row, up to which a forward pass sums over the top of a belief network.
_CHEAP_TOP = 22


def _top_given_parents(state: State, full: State, masks: Masks) -> State:
    """A belief network's undirected top, given the means of the layers that have children. It is exact if cheap."""
    parents = {name for names in state.energy.structure.parents.values() for name in names}
    fixed = [name for name in full if name in parents or name in state]
    target, top = conditioned(full.with_rows({name: full[name] for name in fixed}, full.rows), {})
    # Listing states repeats rows, and a row can hold the means of any units but categories.
    soft = any(full.unit(name).layer.categorical and (name not in state or name in masks) for name in fixed)
    if not soft and (plan := exact.affordable(target, 1, _CHEAP_TOP)):
        return full.probe(exact.summed_out(target, top, plan, target.layout.free)[1])
    return variational.mean_field(target, full)[0]


def approximate(state: State, masks: Masks, wanted: Collection[str], corrections: Mapping[str, Tensor]) -> Means:
    """Upward for a belief network, else mean field. Both are differentiable."""
    target, full = conditioned(state, masks)
    # Visible layers that the data leaves out and that are no one's child, such as a label at the top.
    labels = [name for name in state.energy.spec.named("visible") if name in target.layout.free and name not in state]
    complete = conditioned(state.replace({name: full[name] for name in labels}), {})[0]
    if is_belief_network(complete.layout):
        # Missing cells go up as their own marginals, and are then filled in from the layers above.
        unknown = {
            name: Conditional(full, name, full.unit(name).start(), masks.get(name)) for name in (*masks, *labels)
        }
        full = full.probe({name: conditional.mean() for name, conditional in unknown.items()})
        full = variational.upward(complete, full, corrections)[0]
        full = _top_given_parents(state, full, masks) if labels else full
        full = full.probe({name: target.conditional(full, name).mean() for name in masks})
    else:
        full = variational.mean_field(target, full)[0]
    for name in target.layout.barren:
        full = full.probe({name: from_parents(full, name).mean()})
    return {name: full.feature(name) for name in wanted}


def _sampled(state: State, masks: Masks, wanted: Collection[str], generator: torch.Generator, work: float) -> Means:
    target, blank = conditioned(state, masks)
    sweep = Sweep(target, blank, generator)
    steps, mixed = mixing_sweeps(target, blank, sweep) if target.layout.free else (0, True)
    thin, (features, products) = min(8, max(1, steps // 16)), target.layout.size
    each = thin * sweep.cost(target, 1024) / 1024 + features / 500 + products / 100_000
    draws = int(min(_MOST_DRAWS, max(_FEWEST_DRAWS, work / each / state.rows)))
    chains = max(4, draws // (64 if mixed else 16))
    parts = []
    for rows in torch.arange(state.rows, device=state.like.device).split(max(1, 2**22 // (chains * features))):
        own, part = target.select(rows), blank.select(rows)
        if mixed:
            many = own.repeat(chains)
            start = draw_factorised(many, part.repeat(chains), generator)
            start = sweep.run(many, sweep.run(replace(many, adapt=True), start, steps // 2), steps // 2)
        else:
            annealer = Annealer(own, part, generator, chains)
            annealer.prepare(thin=1)
            result = annealer.run(0.05, work * len(rows) / state.rows)
            start = result.resampled(chains, generator)
            if (1 / result.forward.softmax(1).square().sum(1)).mean() < chains / 5:
                warn_unmixed("annealing did not reach the posterior's modes evenly")
        parts.append(_averaged(own.repeat(chains), start, sweep, wanted, draws // chains, thin, chains))
    return {name: torch.cat([part[name] for part in parts]) for name in wanted}


def _averaged(
    target: Target, state: State, sweep: Sweep, wanted: Collection[str], count: int, thin: int, chains: int
) -> Means:
    """Averages of conditional means where they are known, which vary less than the draws."""
    totals: Means = {}
    for _ in range(count):
        state = draw_children(target, sweep.run(target, state, thin), sweep.generator)
        for name in wanted:
            if name in target.layout.barren:
                mean = from_parents(state, name).mean()
            else:
                mean = target.conditional(state, name).mean() if target.layout.summable(name) else state.feature(name)
            totals[name] = totals.get(name, 0) + mean.unflatten(0, (-1, chains)).mean(1) / count
    return totals


def posterior_means(
    state: State,
    masks: Masks,
    wanted: Collection[str],
    method: str | None,
    total_rows: int,
    generator: torch.Generator | None,
    corrections: Mapping[str, Tensor],
) -> Means:
    """In the units of x. Where no exact sum is affordable, sampled if there is a generator and else approximated."""
    order, parts, left = [], [], []
    for rows, part, missing in exact.by_pattern(state, masks):
        target, full = conditioned(part, missing, keep=wanted)
        plan = exact.affordable(target, total_rows, exact.AFFORDABLE + (4 if method == "exact" else -2))
        means = None
        if plan and method in (None, "exact"):
            # Strongly correlated Gaussians need the precision.
            means = exact.summed_out(target, exact.in_double(full) if plan.gaussian else full, plan, wanted)[1]
        # Mean field, which a forward pass would fall back on, is wrong for such layers.
        if means is None and method is None:
            found = quadrature.integral(target, full, _WORK * len(rows) / total_rows, wanted)
            means = found and found.means
        if means is not None:
            order.append(rows)
            parts.append({name: means[name].to(part.like) if name in means else full.feature(name) for name in wanted})
        elif method == "exact":
            raise EnergyQLError(f"the posterior cannot be computed exactly: {exact.why_not_exact(part, missing)}")
        else:
            left.append(rows)
    if left:
        order.append(torch.cat(left))
        part, missing = state.select(order[-1]), {name: mask[order[-1]] for name, mask in masks.items()}
        if generator is None or method == "mean_field":
            parts.append(approximate(part, missing, wanted, corrections))
        else:
            parts.append(_sampled(part, missing, wanted, generator, _WORK * part.rows / total_rows))
    back, result = torch.cat(order).argsort(), {}
    for name in wanted:
        pieces = [part[name].expand(len(rows), *part[name].shape[1:]) for rows, part in zip(order, parts, strict=True)]
        mean = state.unit(name).value(pieces[0] if not masks else torch.cat(pieces)[back])
        observed = name in masks and not state.unit(name).layer.categorical
        result[name] = torch.where(masks[name], mean, state[name]) if observed else mean
    return result
