"""Training on several processes, as `torchrun` starts them. Alone, every operation here does nothing."""

import atexit
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as distributed
from torch import Tensor

from energyql.errors import TrainingError

# Set to 0 where each process trains a model of its own.
SHARING_VARIABLE = "ENERGYQL_DISTRIBUTED"


class LostProcessError(TrainingError):
    """Another process stopped in the middle of an update."""


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 - immutable

    def _collective(self, operation: Callable[..., object], flat: Tensor, *args: object) -> Tensor:
        try:
            operation(flat, *args)
        except RuntimeError as error:
            raise LostProcessError(f"another process of the job stopped ({str(error)[:120]}); resume it") from None
        return flat

    def share(self, rows: Tensor) -> Tensor:
        """This process's part of a batch."""
        return rows if self.size == 1 else rows.tensor_split(self.size)[self.rank]

    def average(self, parts: Mapping[str, Tensor], mass: Tensor) -> dict[str, Tensor]:
        """Over the processes, each counting by its mass. All go in one buffer, and so in one message."""
        if self.size == 1:
            return dict(parts)
        flat = torch.cat([*(part.reshape(-1) for part in parts.values()), mass.new_ones(1)]).mul_(mass)
        flat = self._collective(distributed.all_reduce, flat)
        pieces = flat[:-1].div_(flat[-1]).split([part.numel() for part in parts.values()])
        return {name: piece.view_as(part) for (name, part), piece in zip(parts.items(), pieces, strict=True)}

    @torch.no_grad()
    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite them with the first process's."""
        for tensor in tensors if self.size > 1 else ():
            tensor.copy_(self._collective(distributed.broadcast, tensor.to(self.device).contiguous(), 0))

    def first(self, *values: float) -> list[float]:
        self.follow([found := torch.tensor(values, dtype=torch.float64)])
        return list(found.tolist())

    def most(self, value: float) -> float:
        """Decisions that follow a clock or a draw must come out alike everywhere."""
        if self.size == 1:
            return value
        flat = torch.tensor([value], dtype=torch.float64, device=self.device)
        return float(self._collective(distributed.all_reduce, flat, distributed.ReduceOp.MAX))


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def is_shared() -> bool:
    started = distributed.is_available() and (distributed.is_initialized() or "MASTER_ADDR" in os.environ)
    many = started and (distributed.is_initialized() or int(os.environ.get("WORLD_SIZE", "1")) > 1)
    return many and os.environ.get(SHARING_VARIABLE) != "0"


def join(device: torch.device) -> Group:
    if not is_shared():
        return Group()
    if not distributed.is_initialized():
        from torch._C._distributed_c10d import PrefixStore
        from torch.distributed.rendezvous import rendezvous

        # After a restart by torchrun, its store still holds the addresses of the processes that died.
        store, rank, size = next(rendezvous("env://"))
        store = PrefixStore(f"energyql/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size
        )
        atexit.register(_leave)
    return Group(distributed.get_rank(), distributed.get_world_size(), device)
