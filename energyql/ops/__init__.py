"""The few hot primitives, in Numba for the CPU. The samplers and the trainer in plain torch are their reference."""

import functools
import importlib.util
import os
import sys
import time

import torch
from torch import Tensor

BACKEND_VARIABLE = "ENERGYQL_BACKEND"

# OpenMP's threads do not survive a fork, and a child that waited for them would hang.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


@functools.cache
def _has_numba() -> bool:
    return importlib.util.find_spec("numba") is not None


def tuned(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the tuned primitives serve such tensors."""
    wanted = os.environ.get(BACKEND_VARIABLE) != "torch"
    return wanted and device.type == "cpu" and dtype == torch.float32 and _has_numba()


def clock() -> float:
    """Seconds, less those that went on compiling and loading kernels, which no budget should count."""
    threads = sys.modules.get("energyql.ops.threads")
    return time.perf_counter() - (threads.compiling_seconds() if threads else 0.0)


def new_key(generator: torch.Generator) -> int:
    return int(torch.randint(2**63 - 1, (), generator=generator, device=generator.device))


def _draws_tuned(logits: Tensor) -> bool:
    # Below this size torch's own draw is as quick, and needs nothing compiled.
    return logits.numel() >= 2048 and tuned(logits.device, logits.dtype)


def uniform(like: Tensor, generator: torch.Generator) -> Tensor:
    if _draws_tuned(like):
        from energyql.ops import draws

        return draws.uniform(like.shape, new_key(generator))
    return torch.rand(like.shape, generator=generator, device=like.device, dtype=like.dtype)


def draw_logistic(field: Tensor, low: float, generator: torch.Generator) -> Tensor:
    """Draw x from {low, 1} with probability proportional to exp(field x)."""
    if _draws_tuned(field):
        from energyql.ops import draws

        return draws.logistic(field, low, new_key(generator))
    high = (uniform(field, generator) < torch.sigmoid(field * (1 - low))).to(field.dtype)
    return high * (1 - low) + low if low else high


def draw_softmax(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Draw an index along the last axis."""
    if _draws_tuned(logits):
        from energyql.ops import draws

        return draws.softmax(logits, new_key(generator))
    cumulative = torch.softmax(logits, -1).cumsum(-1)
    return (cumulative[..., :-1] <= uniform(logits[..., :1], generator) * cumulative[..., -1:]).sum(-1)
