"""log Z and likelihood: exact where that is affordable, else estimated with an interval."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from energyql.energy.state import State
from energyql.energy.target import Target, conditioned
from energyql.errors import EnergyQLError
from energyql.evaluation import exact, quadrature, variational
from energyql.evaluation.exact import Masks
from energyql.planning.depth import is_belief_network, not_multilinear
from energyql.sampling.annealing import Annealer, Starts, interval, log_mean_exp
from energyql.sampling.modes import Mixture, imputed
from energyql.sampling.sweep import Sweep


@dataclass(frozen=True)
class Estimate:
    """The mean over rows, in nats. The interval covers the estimator's error, not the data's."""

    value: float
    low: float
    high: float
    method: str
    rows: Tensor = field(repr=False, compare=False)

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        spread = "" if self.method == "exact" else f" [{self.low:.3f}, {self.high:.3f}]"
        return f"{self.value:.3f}{spread} ({self.method})"

    def to_dict(self) -> dict[str, float | str]:
        return {"value": self.value, "low": self.low, "high": self.high, "method": self.method}


def _estimate(rows: Tensor, method: str, below: float = 0.0, above: float = 0.0) -> Estimate:
    if not rows.isfinite().all():
        row = int((~rows.isfinite()).byte().argmax())
        raise EnergyQLError(
            f"the sum over states is {float(rows[row])} in row {row}: the energy overflows or is undefined"
        )
    value = float(rows.mean())
    return Estimate(value, value - below, value + above, method, rows)


def _pooled(parts: list[tuple[Tensor, Estimate]]) -> Estimate:
    """One estimate from those of disjoint sets of rows."""
    index = torch.cat([rows for rows, _ in parts])
    values = torch.cat([part.rows for _, part in parts])[index.argsort()]
    methods = sorted({part.method for _, part in parts} - {"exact"}) or ["exact"]
    below = sum((part.value - part.low) * len(rows) for rows, part in parts) / len(index)
    above = sum((part.high - part.value) * len(rows) for rows, part in parts) / len(index)
    return _estimate(values, "+".join(methods), below, above)


@dataclass(frozen=True)
class Evaluator:
    generator: torch.Generator
    # States near the model's modes, for annealing to start from.
    starts: Starts = ()
    corrections: Mapping[str, Tensor] = field(default_factory=dict)
    # About how much work an estimate may take, and the width of interval at which it may stop sooner.
    microseconds: float = 2e7
    width: float = 0.15
    # log2 of the work allowed for an exact sum.
    exactly: float = exact.AFFORDABLE

    def with_work(self, microseconds: float) -> "Evaluator":
        """More work than the default asks for a narrower interval too."""
        return replace(self, microseconds=microseconds, width=self.width * min(1, self.microseconds / microseconds))

    def _exact(self, state: State, masks: Masks, temperature: float, rows: int) -> Estimate | None:
        target, full = conditioned(state, masks, temperature)
        plan = exact.affordable(target, rows, self.exactly)
        if plan is None:
            found = quadrature.integral(target, full, self.microseconds)
            return found and _estimate(found.log_sum, "quadrature", *[float(found.error.mean())] * 2)
        target, full = conditioned(exact.in_double(state), masks, temperature)
        return _estimate(exact.summed_out(target, full, plan)[0].double(), "exact")

    def _chunks(self, target: Target, state: State, chains: int) -> tuple[Tensor, ...]:
        room = max(2, 2**22 // (chains * target.layout.size[0]))
        return torch.arange(state.rows, device=state.like.device).tensor_split(max(1, state.rows // room))

    def _annealed(self, target: Target, state: State, method: str, factorised: bool = False) -> Estimate:
        each = Sweep(target, state, self.generator).cost(target, 1024) / 1024
        wanted = 16384 if state.rows == 1 else 512
        least = 4 if state.rows > 1 else int(max(8, min(64, self.microseconds / each / 512)))
        chains = int(min(512, max(least, self.microseconds / each / wanted / state.rows / 4)))
        found = []
        for rows in self._chunks(target, state, chains):
            own, part = target.select(rows), state.select(rows)
            annealer = Annealer(own, part, self.generator, chains)
            if factorised and len(rows) > 1:
                naturals = variational.mean_field(own, part, 20)[1]
                annealer.mixture = Mixture(
                    {n: tuple(e.expand(len(rows), *e.shape[1:]) for e in v) for n, v in naturals.items()}
                )
            else:
                annealer.prepare(self.starts if state.rows == 1 else (), 4 if state.rows == 1 else 1)
            found.append(annealer.run(self.width, self.microseconds * len(rows) / state.rows).estimates())
        values, variances = (torch.cat(column, 1) for column in zip(*found, strict=True))
        rows, below, above = interval(values, variances, posterior=method != "ais")
        return _estimate(rows, method, below, above)

    def log_partition(self, inputs: State, temperature: float = 1.0, masks: Masks | None = None) -> Estimate:
        """For each row of inputs. Rows that are alike are summed once."""
        back = torch.arange(inputs.rows, device=inputs.like.device)
        if not masks and inputs.rows > 1:
            table = torch.cat([inputs.like.new_zeros(inputs.rows, 1), *(v.flatten(1) for v in inputs.values())], 1)
            distinct, back = table.unique(dim=0, return_inverse=True)
            inputs = inputs.select(
                back.new_empty(len(distinct)).scatter_(0, back, torch.arange(len(back), device=back.device))
            )
        found = self._exact(inputs, masks or {}, temperature, inputs.rows)
        found = found or self._annealed(*conditioned(inputs, masks or {}, temperature), "ais")
        return _estimate(found.rows[back], found.method, found.value - found.low, found.high - found.value)

    def _sampled(self, target: Target, state: State, bound: bool) -> Estimate:
        """From independent draws of a factorised posterior: their mean log weight, or their log mean weight."""
        features, products = target.layout.size
        draws = int(
            min(32 if bound else 2048, max(2, self.microseconds / state.rows / (features / 400 + products / 100_000)))
        )
        corrections = self.corrections if is_belief_network(target.layout) else None
        parts = [
            variational.log_weights(target.select(rows), state.select(rows), corrections, draws, self.generator)
            for rows in self._chunks(target, state, draws)
        ]
        weights = torch.cat(parts)
        rows, variance = (weights.mean(1), weights.var(1) / draws) if bound else log_mean_exp(weights)
        error = 2.5 * float(variance.sum().sqrt()) / len(rows)
        # Both lie below the truth. What doubling the draws gained hints at what more would.
        gain = 0.0 if bound else float((rows - log_mean_exp(weights[:, : max(1, draws // 2)])[0]).mean())
        return _estimate(rows, "variational" if bound else "importance", error, error + 2 * max(gain, 0))

    def log_marginal(
        self, state: State, masks: Masks, total_rows: int, bound: bool = False, quick: bool = False
    ) -> Estimate:
        """log p*(data), summed over all that it leaves out. `quick` prefers independent draws to annealing."""
        parts = []
        for rows, part, missing in exact.by_pattern(state, masks):
            share = replace(self, microseconds=self.microseconds * len(rows) / total_rows, starts=())
            target, full = conditioned(part, missing)
            found = None if bound else self._exact(part, missing, 1.0, total_rows)
            factorised = not missing and not not_multilinear(target.layout)
            if found is None and (
                bound or (quick and factorised) or (is_belief_network(target.layout) and not missing)
            ):
                found = share._sampled(target, full, bound)
            parts.append((rows, found or share._annealed(target, full, "annealed_posterior", factorised)))
        return _pooled(parts)

    def log_likelihood(self, batches: Iterable[tuple[State, Masks]], total_rows: int, bound: bool = False) -> Estimate:
        parts, inputs, done, starts = [], [], 0, list(self.starts)
        for state, masks in batches:
            spec = state.energy.spec
            rows = torch.arange(done, done + state.rows, device=state.like.device)
            parts.append((rows, self.log_marginal(state, masks, total_rows, bound)))
            inputs.append({name: state[name] for name in spec.named("input")})
            if not done and not inputs[0]:
                starts.append(dict(imputed(state, masks, self.generator)))
            done += state.rows
        given = {name: torch.cat([part[name] for part in inputs]) for name in inputs[0]}
        above = _pooled(parts)
        below = replace(self, starts=starts).log_partition(state.with_rows(given, done if given else 1))
        methods = [method for method in dict.fromkeys([above.method, below.method]) if method != "exact"]
        method = "bound" if methods == ["variational"] else "+".join(methods) or "exact"
        errors = above.value - above.low + below.high - below.value, above.high - above.value + below.value - below.low
        return _estimate(above.rows - below.rows, method, *errors)
