"""Refusing work that cannot fit in memory, before any of it is allocated."""

import contextlib
import math
import os
import sys
from pathlib import Path

import torch

from energyql.errors import EnergyQLError

_UNCHECKED = 2**26


def _room(device: torch.device) -> float:
    """In bytes: the device's memory, or the least of the machine's, the container's and what the process may map."""
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    if sys.platform == "win32":
        return math.inf
    import resource

    page, cap = os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]
    limits = [page * os.sysconf("SC_PHYS_PAGES"), math.inf if cap == resource.RLIM_INFINITY else cap]
    with contextlib.suppress(OSError, ValueError):
        limits[1] -= page * int(Path("/proc/self/statm").read_text().split()[0])
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return float(min(limits))


def shortage(numbers: int, like: torch.Tensor) -> str | None:
    """If that many numbers do not fit, the end of a sentence that says so."""
    needed = numbers * like.element_size()
    if needed < _UNCHECKED or needed < (room := _room(like.device)):
        return None
    return f"would take {needed / 2**30:,.1f} GB, more than the limit of {room / 2**30:,.1f} GB that {like.device} has"


def check(what: str, numbers: int, like: torch.Tensor, fix: str) -> None:
    if found := shortage(numbers, like):
        raise EnergyQLError(f"{what} {found}; {fix}")
