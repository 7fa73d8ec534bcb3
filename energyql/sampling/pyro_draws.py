"""Making Pyro's NUTS draw from a model's own generator, where it would use torch's global one."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, distributions

# Pyro's stack of handlers is one for the whole process, and they must leave it in the order that they came.
_STACK = threading.RLock()


def _draw(distribution: Any, generator: torch.Generator) -> Tensor:
    if isinstance(distribution, distributions.Normal):
        return torch.normal(distribution.loc, distribution.scale, generator=generator)
    if isinstance(distribution, distributions.Bernoulli):
        return torch.bernoulli(distribution.probs, generator=generator)
    if isinstance(distribution, distributions.Uniform):
        share = torch.empty_like(distribution.low).uniform_(generator=generator)
        return distribution.low.lerp(distribution.high, share)
    # The slice variable, which is exponential.
    return torch.empty_like(distribution.rate).exponential_(generator=generator).div(distribution.rate)


class _OwnDraws(Messenger):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator
        self.thread = threading.get_ident()

    def _pyro_sample(self, site: Any) -> None:
        if threading.get_ident() == self.thread:
            site["value"] = _draw(site["fn"], self.generator)
            # A Pyro program that calls `mcmc` must not see the sampler's draws as sites of its own.
            site["done"] = site["stop"] = True


@contextlib.contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    with _STACK, _OwnDraws(generator):
        yield
