"""Compiling entry points, and sharing the cores with torch."""

import functools
import hashlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

import numba
import numpy as np
import torch
from numba.core import event
from numpy.typing import NDArray

from energyql.ops.simd import Kernel

# Work, in vector operations, below which waking other threads costs more than it saves.
_WORTH_SHARING = 20_000
# Threads that got less than that share of their cores, over that long, are fewer for that many times as long.
_CROWDED_BELOW, _WATCHED_SECONDS, _GIVING_WAY = 0.8, 0.05, 20
_OWNER = os.getpid()
_POOL = threading.Lock()
_COMPILING = event.TimingListener()
event.register("numba:compiler_lock", _COMPILING)


def compiling_seconds() -> float:
    return float(_COMPILING.duration) if _COMPILING.done else 0.0


@functools.cache
def _source_digest() -> str:
    """Of this folder, which holds all that goes into a kernel."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


def entry(function: Kernel) -> Kernel:
    """Compile a function that Python calls, cached on disk where anything is writable.

    Take lengths before branching: Numba's parallel pass reuses one taken in either branch in the other, unset.
    """
    # Numba names its cache files after the function, and notices changes only in the function's own file. With the
    # digest in the name, an upgrade or an edit of any helper compiles afresh.
    stem = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"
    function.__qualname__ += f"_{_source_digest()}"
    compiled = numba.njit(nogil=True, parallel=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError, OSError):
        compiled.enable_caching()
        for cached in Path(compiled.stats.cache_path).glob(f"{stem}[-_]*.nb[ic]"):
            if _source_digest() not in cached.name:
                cached.unlink()
    return cast(Kernel, compiled)


def pieces(work: float) -> int:
    """How many pieces to cut that much work into."""
    return 1 if work < _WORTH_SHARING else int(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))


class _Crowding:
    """Threads that meet every few microseconds stall when another process takes a core from one of them."""

    def __init__(self) -> None:
        self.offered, self.used, self.most, self.until = 0.0, 0.0, 1, 0.0

    def threads(self, wanted: int) -> int:
        return min(wanted, self.most) if time.perf_counter() < self.until else wanted

    def note(self, threads: int, seconds: float, used: float) -> None:
        self.offered, self.used = self.offered + threads * seconds, self.used + used
        if self.offered > threads * _WATCHED_SECONDS:
            if self.used < _CROWDED_BELOW * self.offered:
                self.most = max(1, int(threads * self.used / self.offered))
                self.until = time.perf_counter() + _GIVING_WAY * self.offered / threads
            self.offered = self.used = 0.0


_CROWDING = _Crowding()


@contextmanager
def pool(wanted: int, often: bool = False) -> Iterator[bool]:
    """Whether this call may use Numba's threads. A forked child or a second caller would die in them.

    Threads that meet `often` give way on a crowded machine. The pieces, and so the results, stay the same.
    """
    count, wanted = torch.get_num_threads(), _CROWDING.threads(wanted) if often else wanted
    shared = wanted > 1 and os.getpid() == _OWNER and sys.platform != "darwin" and _POOL.acquire(blocking=False)
    try:
        if shared:
            numba.set_num_threads(wanted)
        began, used, compiled = time.perf_counter(), time.process_time(), compiling_seconds()
        yield shared
        if shared and often and compiled == compiling_seconds():
            _CROWDING.note(wanted, time.perf_counter() - began, time.process_time() - used)
    finally:
        if shared:
            _POOL.release()
        # Numba's OpenMP layer resets the count that torch reads.
        if torch.get_num_threads() != count:
            torch.set_num_threads(count)


def zeros(*shape: int) -> NDArray[np.float32]:
    """A float32 array that starts on a cache line, as torch's do and NumPy's need not."""
    return torch.zeros(shape, dtype=torch.float32, device="cpu").numpy()


def empty(*shape: int) -> NDArray[np.float32]:
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()
