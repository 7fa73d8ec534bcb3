"""Refusing work that cannot fit in memory, before any of it is allocated."""

import contextlib
import math
import os
import sys
from pathlib import Path, PurePosixPath

import torch

from energyql.errors import EnergyQLError

_UNCHECKED = 2**26


def cgroup_limit(root: Path = Path("/")) -> float:
    """In bytes: the least limit on the process's control group and on those above it, in cgroup v1 or v2.

    Containers, Slurm and systemd all set one, and often on a parent of the group that the process is in.
    """
    limits = [math.inf]
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 2 has one tree, which names no controller.
        tree = root / "sys/fs/cgroup" / controllers
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = PurePosixPath(group.lstrip("/"))
        for level in (own, *own.parents):
            # A container may see only the lowest levels, and a level with no limit says "max".
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((tree / level / name).read_text()))
    return min(limits)


def _room(device: torch.device) -> float:
    """In bytes: the device's memory, or the least of the machine's, the container's and what the process may map."""
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    if sys.platform == "win32":
        return math.inf
    import resource

    page = os.sysconf("SC_PAGE_SIZE")
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    mappable = math.inf if cap == resource.RLIM_INFINITY else cap
    with contextlib.suppress(OSError):
        mappable -= page * int(Path("/proc/self/statm").read_text().split()[0])
    return float(min(page * os.sysconf("SC_PHYS_PAGES"), mappable, cgroup_limit()))


def shortage(numbers: int, like: torch.Tensor) -> str | None:
    """If that many numbers do not fit, the end of a sentence that says so."""
    needed = numbers * like.element_size()
    if needed < _UNCHECKED or needed < (room := _room(like.device)):
        return None
    return f"would take {needed / 2**30:,.1f} GB, more than the limit of {room / 2**30:,.1f} GB that {like.device} has"


def check(what: str, numbers: int, like: torch.Tensor, fix: str) -> None:
    if found := shortage(numbers, like):
        raise EnergyQLError(f"{what} {found}; {fix}")
