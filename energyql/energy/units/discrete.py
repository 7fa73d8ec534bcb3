"""Binary, spin, categorical and count units."""

import math

import torch
from torch import Tensor

from energyql import ops
from energyql.energy.expressions import softplus
from energyql.energy.state import align, row_sum
from energyql.energy.units.base import Moments, Natural, Unit


class Discrete(Unit):
    def from_index(self, index: Tensor) -> Tensor:
        """The values numbered 0, 1, ... in order."""
        return index.to(self.like.dtype)

    def fitted(self, moments: Moments) -> dict[str, Tensor]:
        return {"bias": self.matching(moments)[0]}


def _smoothed(share: Tensor, count: Tensor, states: int) -> Tensor:
    """A share, with one more observation spread over the states."""
    return (share.clamp(0, 1) * count + 1 / states) / (count + 1)


def _logit(share: Tensor, count: Tensor) -> Tensor:
    return _smoothed(share, count, 2).log() - _smoothed(1 - share, count, 2).log()


class Binary(Discrete):
    low = 0.0

    def from_index(self, index: Tensor) -> Tensor:
        return super().from_index(index) * (1 - self.low) + self.low

    def log_normaliser(self, natural: Natural) -> Tensor:
        return softplus(natural[0])

    def mean(self, natural: Natural) -> Tensor:
        return natural[0].sigmoid()

    def draw(self, natural: Natural, generator: torch.Generator) -> Tensor:
        return ops.draw_logistic(natural[0], self.low, generator)

    def mode(self, natural: Natural, value: Tensor) -> Tensor:
        return torch.where(natural[0] == 0, value, self.from_index(natural[0] > 0))

    def blank(self) -> Tensor:
        return self.like.new_full((1, *self.layer.shape), self.low)

    def matching(self, moments: Moments) -> Natural:
        return (_logit((moments.mean - self.low) / (1 - self.low), moments.rows) / (1 - self.low),)


class Spin(Binary):
    low = -1.0

    def log_normaliser(self, natural: Natural) -> Tensor:
        return softplus(2 * natural[0]) - natural[0]

    def mean(self, natural: Natural) -> Tensor:
        return natural[0].tanh()


class Categorical(Discrete):
    def feature(self, value: Tensor) -> Tensor:
        return self.like.new_zeros(*value.shape, self.layer.width).scatter_(-1, value[..., None], 1.0)

    def from_index(self, index: Tensor) -> Tensor:
        return index

    def log_weight(self, natural: Natural, feature: Tensor, counting: bool = True) -> Tensor:
        return (natural[0] * feature).sum(-1)

    def log_normaliser(self, natural: Natural) -> Tensor:
        return natural[0].logsumexp(-1)

    def mean(self, natural: Natural) -> Tensor:
        return natural[0].softmax(-1)

    def draw(self, natural: Natural, generator: torch.Generator) -> Tensor:
        return ops.draw_softmax(natural[0], generator)

    def mode(self, natural: Natural, value: Tensor) -> Tensor:
        best, index = natural[0].max(-1)
        return torch.where(natural[0].gather(-1, value[..., None])[..., 0] == best, value, index)

    def blank(self) -> Tensor:
        return self.like.new_zeros(1, *self.layer.shape, dtype=torch.long)

    def matching(self, moments: Moments) -> Natural:
        logits = _smoothed(moments.mean, moments.rows, self.layer.width).log()
        return (logits - logits.mean(-1, keepdim=True),)


class Binomial(Discrete):
    @property
    def trials(self) -> int:
        return (self.layer.states or 1) - 1

    def log_base(self, feature: Tensor) -> Tensor:
        return math.lgamma(self.trials + 1) - (feature + 1).lgamma() - (self.trials - feature + 1).lgamma()

    def log_normaliser(self, natural: Natural) -> Tensor:
        return self.trials * softplus(natural[0])

    def mean(self, natural: Natural) -> Tensor:
        return self.trials * natural[0].sigmoid()

    def draw(self, natural: Natural, generator: torch.Generator) -> Tensor:
        return torch.binomial(torch.full_like(natural[0], self.trials), natural[0].sigmoid(), generator)

    def mode(self, natural: Natural, value: Tensor) -> Tensor:
        return ((self.trials + 1) * natural[0].sigmoid()).floor().clamp(max=self.trials)

    def matching(self, moments: Moments) -> Natural:
        return (_logit(moments.mean / self.trials, moments.rows * self.trials),)


class Poisson(Discrete):
    def log_base(self, feature: Tensor) -> Tensor:
        return -(feature + 1).lgamma()

    def log_normaliser(self, natural: Natural) -> Tensor:
        return natural[0].exp()

    def mean(self, natural: Natural) -> Tensor:
        return natural[0].exp()

    def draw(self, natural: Natural, generator: torch.Generator) -> Tensor:
        # torch's sampler overflows int64 in silence; an infinite count is caught like any other divergence.
        rate = natural[0].exp()
        return torch.where(rate < 1e18, torch.poisson(rate.nan_to_num(0).clamp(max=1e18), generator), math.inf)

    def mode(self, natural: Natural, value: Tensor) -> Tensor:
        return natural[0].exp().floor()

    def matching(self, moments: Moments) -> Natural:
        return (((moments.mean * moments.rows + 0.5) / (moments.rows + 1)).log(),)


class Multinomial(Poisson):
    """Counts that share one total across the whole layer."""

    def _totals(self, natural: Natural) -> Tensor:
        assert self.total is not None
        return self.total.reshape(-1).expand(len(natural[0]))

    def restrict(self, natural: Natural, free: Tensor, value: Tensor) -> tuple[Unit, Natural]:
        left = self._totals(natural) - row_sum(value * ~free)
        return Multinomial(self.layer, self.params, self.like, left), (natural[0].masked_fill(~free, -1e30),)

    def log_normaliser(self, natural: Natural) -> Tensor:
        """The layer's normaliser, shared out among the free cells."""
        total, free = self._totals(natural), natural[0] > -1e29
        whole = total * natural[0].flatten(1).logsumexp(1) - (total + 1).lgamma()
        return align(whole / row_sum(free).clamp(min=1), free) * free

    def mean(self, natural: Natural) -> Tensor:
        return (self._totals(natural)[:, None] * natural[0].flatten(1).softmax(1)).view_as(natural[0])

    def draw(self, natural: Natural, generator: torch.Generator) -> Tensor:
        # Halve the cells again and again, splitting each count by a binomial: exact for any total.
        cells = natural[0][0].numel()
        mass = [torch.nn.functional.pad(natural[0].flatten(1).softmax(1), (0, 2 ** (cells - 1).bit_length() - cells))]
        while mass[-1].shape[1] > 1:
            mass.append(mass[-1][:, ::2] + mass[-1][:, 1::2])
        counts = self._totals(natural)[:, None].contiguous()
        for parent, children in zip(mass[:0:-1], mass[-2::-1], strict=True):
            left = torch.binomial(counts, (children[:, ::2] / parent).nan_to_num(0), generator)
            counts = torch.stack([left, counts - left], -1).flatten(1)
        return counts[:, :cells].reshape(natural[0].shape)

    def mode(self, natural: Natural, value: Tensor) -> Tensor:
        # The mode lies above the rounded-down mean; each remaining count goes where it gains most.
        counts = self.mean(natural).floor().flatten(1)
        for _ in range(int((self._totals(natural) - counts.sum(1)).max())):
            best = (natural[0].flatten(1) - (counts + 1).log()).argmax(1, keepdim=True)
            counts = counts.scatter_add(1, best, (counts.sum(1) < self._totals(natural)).to(counts.dtype)[:, None])
        return counts.view_as(natural[0])

    def matching(self, moments: Moments) -> Natural:
        (logits,) = super().matching(moments)
        return (logits - align(logits.flatten(1).mean(1), logits),)
