"""Repeating a step as a CUDA graph, which launches all its kernels at once."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Step = Callable[[], object]

_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_WAITING_NAMES = ("linalg", "cholesky", "multinomial", "lift_fresh")
# A process can capture only one graph at a time. It is held while a step is watched or recorded, so a step inside
# that one, such as a long run of sweeps inside an update, runs plainly and becomes part of the outer graph.
_RECORDER = threading.Lock()


def wanted(device: torch.device) -> bool:
    return device.type == "cuda"


class Waits(TorchDispatchMode):
    """Lists the operations on a device that make the host wait for it, or that may. A graph can hold none of them."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kind, self.found = device.type, list[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in torch.utils._pytree.tree_leaves((args, result)) if isinstance(x, Tensor)]
        if any(x.device.type == self.kind for x in tensors):
            waits = not _WAITING_TAGS.isdisjoint(func.tags) or any(name in func.name() for name in _WAITING_NAMES)
            if func.name().startswith(("aten::index.", "aten::index_put")):
                # Only a mask makes the size of an index depend on its values.
                waits = any(index is not None and index.dtype == torch.bool for index in args[1])
            if waits or any(x.device.type != self.kind for x in tensors):
                self.found.append(func.name())
        return result


def _captured(step: Step, generator: torch.Generator, stream: "torch.cuda.Stream") -> Step:
    graph = torch.cuda.CUDAGraph()
    graph.register_generator_state(generator)
    # A capture that fails does not put the stream back, so the outer block does.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    return graph.replay


def record(step: Step, generator: torch.Generator) -> Step | None:
    """Take the step once, and return what takes it again; or None if CUDA cannot capture it.

    Every tensor that the step reads must stay where it is.
    """
    with torch.cuda.device(generator.device):
        stream = torch.cuda.Stream()
        # Libraries set up their workspaces on a stream's first use, which a graph cannot hold.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        torch.cuda.current_stream().wait_stream(stream)
        try:
            return _captured(step, generator, stream)
        except RuntimeError:
            # The step has just run, so the fault lies in the capture. Generators refuse to draw until one has ended.
            _captured(lambda: torch.zeros(1, device=generator.device), generator, torch.cuda.Stream())
            return None


class Repeated:
    """A step that changes its tensors in place. It is watched once, and recorded only if it never waits."""

    def __init__(self, step: Step, generator: torch.Generator) -> None:
        self.step = step
        self.generator = generator
        # One entry is used up by each call. The first step sets things up, so it is the second that is watched.
        self.pending = [step, self._watch, self._record]

    def _watch(self) -> None:
        with Waits(self.generator.device) as waits:
            self.step()
        if waits.found:
            self.pending.clear()

    def _record(self) -> None:
        self.step = record(self.step, self.generator) or self.step

    def take(self, times: int) -> None:
        for _ in range(times):
            if self.pending and _RECORDER.acquire(blocking=False):
                try:
                    self.pending.pop(0)()
                finally:
                    _RECORDER.release()
            else:
                self.step()
