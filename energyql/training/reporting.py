"""What happens between chunks of updates: the progress bar, checkpoints and the user's callbacks."""

import contextlib
import functools
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from energyql.training.fit import Run

_CHECKPOINT_SECONDS = 10


@functools.cache
def _bar_type() -> Any:
    """tqdm's own lock is shared with forked children, and one killed while it held that would hang every later fit."""
    from tqdm.auto import tqdm

    own: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    own.set_lock(threading.RLock())
    return own


class Reporter:
    def __init__(
        self,
        run: Run,
        save: Callable[[], None] | None,
        callbacks: Sequence[Callable[[dict[str, Any]], Any]],
        progress: bool | None,
    ) -> None:
        self.run, self.save, self.callbacks = run, save, callbacks
        self.interrupted, progress = False, progress if run.group.rank == 0 else False
        self.saved_at, self.epoch = time.monotonic(), (0, 0)
        self.shares = [stage.share for stage in run.stages]
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        # With `progress` left open, the bar shows only on a terminal or in a notebook.
        self.bar = _bar_type()(
            total=1.0,
            bar_format=layout,
            disable=None if progress is None else not progress,
            mininterval=0.2 if sys.stderr.isatty() else 5,
        )

    @contextlib.contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Ctrl-C stops the run between chunks, where its state is whole. A second one stops it at once."""

        def note(*_: object) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        main = threading.current_thread() is threading.main_thread()
        if ours := main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            self.bar.close()
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def __call__(self) -> bool:
        try:
            return self._report() or self.interrupted
        except KeyboardInterrupt:
            self.interrupted = True
            return True

    def _report(self) -> bool:
        loop, stage = self.run.loop, self.run.progress.stage
        assert loop
        epoch = int(loop.epoch)
        if not self.bar.disable:
            score = f", best score {loop.at.best.valid:.2f}" if loop.at.best else ""
            self.bar.set_description_str(f"stage {stage + 1}/{len(self.shares)} {loop.at.knobs.method}", refresh=False)
            self.bar.set_postfix_str(f"epoch {epoch}{score}", refresh=False)
            done = sum(self.shares[:stage]) + self.shares[stage] * loop.budget.fraction(loop.at)
            self.bar.update(min(1.0, done) - self.bar.n)
        if self.save and time.monotonic() - self.saved_at > _CHECKPOINT_SECONDS:
            self.saved_at = time.monotonic()
            self.save()
        # Each epoch is reported once, though a run may be resumed in it, and a rollback goes over some again.
        if not self.callbacks or epoch <= loop.epochs_before or (stage, epoch) <= self.epoch:
            return False
        self.epoch = stage, epoch
        record = {"stage": stage + 1, "epoch": epoch, "update": loop.at.update, "seconds": loop.at.seconds}
        return any([callback(record) is True for callback in self.callbacks])  # noqa: C419 - every callback runs
