"""What a model keeps of its training from one call of `fit` to the next, and in a checkpoint."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from energyql.errors import CheckpointError
from energyql.io.checkpoint import prefixed, under
from energyql.io.files import PathLike, check_writable, remove_drafts
from energyql.language.expr import Expr
from energyql.language.spec import Spec
from energyql.sampling.annealing import Starts
from energyql.training.fit import Run, Saved
from energyql.training.history import History
from energyql.training.reporting import Reporter

# A checkpoint of an unfinished run holds the parameters, their moments, and two earlier states of both.
_COPIES = 6


def _fingerprint(value: Tensor) -> int:
    """A sum of bit patterns, which is the same in float32 and float64, and on any device."""
    return int(value.detach().float().view(torch.int32).sum())


def _converted(tensors: Mapping[str, Tensor], like: Tensor) -> dict[str, Tensor]:
    """The model may have moved to another device or dtype since they were kept."""
    return {name: value.to(like if value.is_floating_point() else like.device) for name, value in tensors.items()}


class Keeper:
    def __init__(self, spec: Spec, params: Mapping[str, Tensor]) -> None:
        self.spec, self.history = spec, History()
        # Parameters that the user gave no value, each with a fingerprint that shows a later edit in place.
        self.unset = {
            n: _fingerprint(params[n]) for n, param in spec.params.items() if not isinstance(param.init, Expr)
        }
        self.learned: dict[str, Tensor] = {}
        self.running: Run | None = None
        self.unfinished: Saved | None = None
        # What the last run that finished was asked, and whether asking the same again should do nothing.
        self.finished: dict[str, Any] | None = None
        self.only_resume = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy that a callback makes holds the run as a checkpoint would."""
        return vars(self) | {"running": None, "unfinished": self.running.saved() if self.running else self.unfinished}

    def kept(self, prefix: str, like: Tensor) -> dict[str, Tensor]:
        return _converted(under(prefix, self.learned), like)

    def starts(self, like: Tensor) -> Starts:
        """Where training's chains were."""
        buffer = self.kept("replay", like)
        buffer = {name: value[buffer["'used"]] for name, value in buffer.items() if name in self.spec.layers}
        found = self.kept("frozen/reservoir", like) or self.kept("chains", like) or buffer
        return [found] if found else []

    def untouched(self, params: Mapping[str, Tensor], frozen: Collection[str]) -> tuple[list[str], bool]:
        """The parameters that a first fit may set from the data, and whether the whole model is as it was compiled."""
        declared = self.spec.params
        unset = {name for name, mark in self.unset.items() if mark == _fingerprint(params[name])}
        # Rescaling a net's argument would change what the weights that the user set or froze compute.
        nets = {p.net for name, p in declared.items() if p.net and (name in frozen or (p.init and name not in unset))}
        names = [name for name in unset if declared[name].init is None and declared[name].net not in nets]
        untrained = all(name in unset or isinstance(param.init, Expr) for name, param in declared.items())
        return sorted(set(names).difference(frozen)), untrained

    def train(
        self,
        run: Run,
        untouched: list[str],
        checkpoint: PathLike | None,
        write: Callable[[PathLike], None],
        callbacks: Sequence[Callable[[dict[str, Any]], Any]],
        progress: bool | None,
    ) -> History:
        if self.finished and self.only_resume and run.is_same(self.finished):
            warnings.warn("this run has finished; to train on, change the epochs or leave out the seed", stacklevel=3)
            return self.history
        if self.unfinished:
            run.resume_if_same(*self.unfinished)
        path = checkpoint if run.group.rank == 0 else None
        if path is not None:
            check_writable(path, _COPIES * sum(value.nbytes for value in run.base.params.values()), CheckpointError)
            remove_drafts(path)
        report = Reporter(run, None if path is None else lambda: write(path), callbacks, progress)
        self.running, self.unset, self.unfinished, self.finished = run, {}, None, None
        self.learned = _converted(self.learned, run.base.like)
        # Any other error may leave an update half done, so the last checkpoint is then left as it is.
        try:
            with report.deferring_interrupts():
                run.go(self.learned, untouched, report, bool(callbacks))
        finally:
            self.running, self.history = None, run.history
        interrupted = run.group.most(report.interrupted)
        self.unfinished = run.saved() if interrupted and not run.done else None
        self.finished = run.request if run.done and checkpoint is not None else None
        if path is not None:
            write(path)
        # No process goes on before the checkpoint is there.
        if run.group.most(interrupted):
            raise KeyboardInterrupt
        return self.history

    def saved(self) -> Saved:
        details, run = self.running.saved() if self.running else self.unfinished or (None, {})
        tensors = prefixed("learned", self.learned) | prefixed("run", run)
        return {"history": self.history, "run": details, "finished": self.finished}, tensors

    def restore(self, details: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
        self.learned, self.history = under("learned", tensors), History(details["history"])
        self.unfinished = details["run"] and (details["run"], under("run", tensors))
        self.finished = details.get("finished")
