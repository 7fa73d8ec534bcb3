"""Repeating a step as a CUDA graph, which launches all its kernels at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Step = Callable[[], None]

_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_WAITING_NAMES = ("linalg", "cholesky", "multinomial", "lift_fresh")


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


def record(step: Step, generator: torch.Generator) -> Step:
    """Take the step twice, and return what takes it again. Every tensor that it reads must stay where it is."""
    with torch.cuda.device(generator.device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        # Libraries set up their workspaces on a stream's first use, which a graph cannot hold.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        torch.cuda.current_stream().wait_stream(stream)
        graph.register_generator_state(generator)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
        graph.replay()
    return graph.replay


class Repeated:
    """A step that changes its tensors in place. It is watched once, and recorded only if it never waits."""

    def __init__(self, step: Step, generator: torch.Generator) -> None:
        self.step, self.generator, self.calls = step, generator, 0
        self.recordable = False

    def take(self, times: int) -> None:
        while times:
            self.calls, taken = self.calls + 1, 1
            if self.calls == 2:
                with Waits(self.generator.device) as waits:
                    self.step()
                self.recordable = not waits.found
            elif self.recordable and times > 1:
                self.step, self.recordable, taken = record(self.step, self.generator), False, 2
            else:
                self.step()
            times -= taken
