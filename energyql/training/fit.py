"""A whole run of `fit`: its stages in turn, and what is needed to resume it."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from energyql import memory, ops
from energyql.energy.graph import Energy
from energyql.energy.state import State
from energyql.energy.target import conditioned
from energyql.errors import DataError, TrainingError
from energyql.evaluation import exact
from energyql.io.checkpoint import prefixed, under
from energyql.io.data import Dataset
from energyql.language.settings import CHAINLESS
from energyql.planning import families, plan
from energyql.planning.layout import Structure
from energyql.planning.plan import Stage
from energyql.planning.pretraining import Shallow, deep_kind
from energyql.training import continuous, pretrain, processes
from energyql.training.defaults import default_knobs
from energyql.training.history import History
from energyql.training.initial import starting_values
from energyql.training.judge import Watch
from energyql.training.loop import Loop
from energyql.training.phases import EXACT_WORK
from energyql.training.schedule import Budget, Position
from energyql.training.spectral import factored_start
from energyql.training.task import Task

_BATCH = 100
# Expectation-maximisation runs until it converges, but for no more updates than this. Each reads every row.
_MOST_EM_UPDATES = 300
# Nets run sixteen chains at a time. A replay buffer's size, and the share of its chains that restart.
_NEURAL_BATCH, _WIDE_BATCH, _BUFFER, _RESTART = 128, 64, 1000, 0.03
_GENERATIVE = 0.01
# Of the parameters, at least: their gradient, the optimiser's moments, and the states to go back to.
_COPIES = 6
# A tenth of the rows is held out, up to the first number. Small data give a quarter, up to the second, as a verdict
# from a handful of rows is mostly chance.
_MOST_HELD_OUT = 2000
_ENOUGH_HELD_OUT = 50
# What outlives a finished run: states to start sampling from, and the upward pass.
_LASTING = ("chains/", "replay/", "recognition/", "frozen/", "mixture/")

Saved = tuple[dict[str, Any], dict[str, Tensor]]


@dataclass
class Progress:
    """The part of a run that is not tensors."""

    pretrain: bool
    # How many rows are set aside, if the run is scored and was given no others.
    held_out: int
    seed: int | None = None
    stage: int = 0
    seconds: float = 0.0
    # Within the present stage, as `Position` has it.
    position: dict[str, Any] | None = None
    history: list[dict[str, Any]] = field(default_factory=list)


def _held_out_count(data: Dataset) -> int:
    rows = 0 if data.is_distribution else len(data)
    return min(_MOST_HELD_OUT, max(rows // 10, min(_ENOUGH_HELD_OUT, (rows + 2) // 4)))


def _check(base: State, data: Dataset, valid: Dataset | None, settings: Mapping[str, Any]) -> None:
    spec, method = base.energy.spec, settings.get("method")
    for part in filter(None, (data, valid)):
        for name, layer in spec.layers.items():
            if (name in part.columns) == (layer.role == "hidden") and name != settings.get("noise"):
                must = "must not" if layer.role == "hidden" else "must"
                raise DataError(f"layer '{name}' is {layer.role}, so the data {must} hold it")
    if method in CHAINLESS and data.has_missing:
        raise TrainingError(f"{method} needs complete rows; with missing cells use method=pcd")
    if method in ("pt", "ptt") and spec.named("input"):
        raise TrainingError("tempering needs chains that all rows share, and inputs allow none; use method=pcd")
    if method == "exact":
        inputs = data.without(spec.modelled).batch(base, torch.arange(1))[0]
        if not exact.affordable(conditioned(inputs, {})[0], _BATCH if inputs else 1, EXACT_WORK):
            raise TrainingError(f"method=exact cannot sum over this model: {exact.why_not_exact(inputs, {})}")
    if settings.get("pretrain", ["none"]) != ["none"] and not deep_kind(base.energy.structure):
        raise TrainingError("pretraining needs a stack or tree of hidden layers, each joined by a weight of its own")


class Run:
    """Checks its settings when it is made, and changes nothing until `go`."""

    def __init__(
        self,
        base: State,
        data: Dataset,
        valid: Dataset | None,
        settings: Mapping[str, Any],
        untrained: bool,
        generator: torch.Generator,
    ) -> None:
        plan.check_settings(base.energy.structure, settings)
        _check(base, data, valid, settings)
        self.base, self.settings, self.generator = base, dict(settings), generator
        params, self.layout = base.energy.spec.params, base.energy.structure.layout(base.energy.spec.modelled)
        self.frozen = {*settings.get("freeze", ()), *(name for name, param in params.items() if not param.learn)}
        if self.frozen.issuperset(params):
            raise TrainingError("the model has no parameter to learn")
        self.group = processes.join(base.like.device)
        if self.group.most(len(data)) != -self.group.most(-len(data)):
            raise TrainingError("the processes have different data; give each all of it, and fit will share it out")
        if min(len(data), settings.get("batch_size", math.inf)) < self.group.size:
            raise TrainingError(f"a batch needs a row for each of the {self.group.size} processes")
        numbers = _COPIES * sum(value.numel() for value in base.params.values())
        numbers += 4 * (settings.get("chains", 0) + min(len(data), settings.get("batch_size", 0))) * self.layout.size[0]
        memory.check(
            "training", numbers + settings.get("buffer", 0) * self.layout.size[0], base.like, "use smaller sizes"
        )
        self.data, self.valid = data.resident(base.like), valid and valid.resident(base.like)
        self.progress = Progress(untrained or "pretrain" in settings, _held_out_count(data))
        self.from_data: list[str] = []
        # `stage/N/` has a shallow stage's parameters; `store/`, `best/` and `good/` belong to the present stage.
        self.tensors: dict[str, Tensor] = {}
        self.loop: Loop | None = None
        self.extras: dict[str, Any] = {}

    @property
    def stages(self) -> list[Stage]:
        skipped = {} if self.progress.pretrain else {"pretrain": ["none"]}
        return plan.stages(self.base.energy.structure, self.settings | skipped)

    @property
    def done(self) -> bool:
        return self.progress.stage == len(self.stages)

    @property
    def history(self) -> History:
        present = self.loop.at.records if self.loop else []
        return History(self.progress.history + [{"stage": self.progress.stage + 1, **record} for record in present])

    @functools.cached_property
    def request(self) -> dict[str, Any]:
        """What was asked. A later call resumes the run only if it asks for the same."""
        digests = [part.digest() for part in (self.data, self.valid) if part]
        sizes = {"rows": len(self.data), "valid": self.valid and len(self.valid)}
        return {"settings": self.settings, "dtype": str(self.base.like.dtype), "digests": digests, **sizes}

    def is_same(self, request: Mapping[str, Any]) -> bool:
        own = dict(self.request)
        if "sampled_digest" in request:
            own["sampled_digest"] = self.data.sampled_digest()
        return all(own[key] == value for key, value in request.items())

    def resume_if_same(self, progress: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        if self.is_same(progress["request"]):
            self.progress = Progress(**{key: value for key, value in progress.items() if key != "request"})
            self.tensors = {key: value.to(self.base.like.device, copy=True) for key, value in tensors.items()}

    def saved(self) -> Saved:
        if not self.loop:
            return asdict(self.progress) | {"request": self.request}, self.tensors
        progress = replace(self.progress, position=asdict(self.loop.at))
        return asdict(progress) | {"request": self.request}, self._stage_params() | self.loop.kept()

    def _stage_params(self) -> dict[str, Tensor]:
        return prefixed("stage", under("stage", self.tensors))

    def _pretrained(self, stage: Stage) -> bool:
        return not stage.shallow and len(self.stages) > 1

    def _watch(self, stage: Stage, whole: Dataset, valid: Dataset | None, fixed: set[str]) -> Watch | None:
        settings = self.settings
        spelled_out = {"method", "steps", "epochs"} <= settings.keys() or stage.method in (*CHAINLESS, "em")
        # No estimate of a wide net's likelihood is good enough to steer by.
        if self.layout.neural and not self.layout.narrow:
            return None
        # A stage with replicas models no real data, so its likelihood says little.
        if (spelled_out and valid is None) or (stage.shallow and stage.method == "cd"):
            return None
        count, part = self.progress.held_out, whole
        if valid is None and count:
            order = torch.randperm(len(whole), generator=torch.Generator().manual_seed(self.progress.seed or 0))
            part, valid = whole.subset(order[count:].sort()[0]), whole.subset(order[:count])
        spec = self.base.energy.spec
        if valid is None or spec.penalties or any(param.l1 or param.l2 for param in spec.params.values()):
            fixed = fixed | {"decay"}
        fixed = fixed | {"method"} if stage.shallow else fixed
        return Watch(part, valid, fixed, self._pretrained(stage), final=not stage.shallow)

    def _budget(self, stage: Stage, rows: int, batch: int) -> Budget:
        settings, seconds = self.settings, None
        if "seconds" in settings:
            share = stage.share / sum(later.share for later in self.stages[self.progress.stage :])
            seconds = max(1e-3, (settings["seconds"] - self.progress.seconds) * share)
        updates = math.ceil(settings["epochs"] * rows / batch) if "epochs" in settings else None
        if stage.method == "em" and updates is None:
            updates = _MOST_EM_UPDATES
        return Budget(updates, seconds, stage.share, self.layout.neural)

    @property
    def _batch_size(self) -> int:
        return _BATCH if not self.layout.neural else _NEURAL_BATCH if self.layout.narrow else _WIDE_BATCH

    @torch.no_grad()
    def _continuous(self, untouched: Collection[str]) -> dict[str, Any]:
        """The settings that depend on continuous data. It also sets the hints, and standardises untouched nets."""
        settings, layout, energy = self.settings, self.layout, self.base.energy
        visible = [name for name in energy.spec.named("visible") if not energy.spec.layers[name].kind.discrete]
        if not (visible or energy.spec.nets):
            return {}
        (rows, masks), noise = (
            continuous.some_rows(energy.state(self.base.params, self.base.like), self.data),
            settings.get("noise"),
        )
        found: dict[str, Any] = {"noise": noise}
        if settings.get("method") == "denoising":
            spread = continuous.deviations(rows, masks, [n for n in visible if n not in settings.get("predict", ())])
            given = settings.get("levels")
            found["levels"] = rows.like.new_tensor(given) if given else continuous.default_levels(spread, bool(noise))
        elif layout.neural or "smoothing" in settings:
            found["smoothing"] = continuous.smoothing(rows, masks, visible, settings.get("smoothing"))
        if layout.sliding and ("buffer" in settings or "restart" in settings or (layout.neural and not layout.narrow)):
            found |= {"buffer": settings.get("buffer", _BUFFER), "restart": settings.get("restart", _RESTART)}
        generator = torch.Generator(rows.like.device).manual_seed(0)
        rows = continuous.smoothed(rows, found.get("smoothing", {}), generator)
        energy.hints |= continuous.spreads(rows, masks) | ({f"levels/{noise}": found["levels"]} if noise else {})
        rows = continuous.at_levels(rows, noise, generator) if noise else rows
        self._set(continuous.standardised_nets(rows.with_params(rows.params), masks, untouched, generator))
        return found

    def _loop(self, stage: Stage, base: State, data: Dataset, valid: Dataset | None) -> Loop:
        settings, batch = self.settings, self.settings.get("batch_size", self._batch_size)
        batch = len(data) if stage.method == "em" else batch
        predict = [] if stage.shallow else settings.get("predict", [])
        task = Task(
            energy=base.energy,
            params=dict(base.params),
            like=base.like,
            data=data,
            whole=data,
            generator=self.generator,
            learning=[name for name in base.params if pretrain.original(name) not in self.frozen],
            positive=stage.positive,
            optimizer=settings.get("optimizer") or plan.default_optimizer(base.energy.structure, bool(predict)),
            batch_size=min(batch, len(data)),
            chains=-(-settings.get("chains", batch) // self.group.size),
            group=self.group,
            predict=predict,
            untrained=self.progress.pretrain,
            from_data=[] if stage.shallow else self.from_data,
            generative=settings.get("generative", _GENERATIVE),
            store=under("store", self.tensors),
            **({} if stage.shallow else self.extras),
        )
        given = {key: settings[key] for key in ("lr", "steps", *["method"] * (not stage.shallow)) if key in settings}
        if self.progress.position:
            position = Position.from_dict(self.progress.position)
        else:
            knobs = replace(default_knobs(task, stage, self._pretrained(stage)), **given)
            position = Position(knobs, knobs, self.progress.seed or 0)
        budget, watch = self._budget(stage, len(data), task.batch_size), self._watch(stage, data, valid, set(given))
        return Loop(task, position, budget, watch, "lr" in given, self.tensors)

    def _shallow_base(self, number: int, shallow: Shallow, data: Dataset) -> State:
        energy, like = Energy(Structure(shallow.spec), self.base.energy.plugins), self.base.like
        params = under(f"stage/{number}", self.tensors)
        if not params:
            params = energy.initial_params(like, self.generator)
            unset = [name for name, param in shallow.spec.params.items() if param.init is None]
            for name, value in starting_values(energy.state(params, like), data, unset).items():
                params[name].copy_(value)
            for name in params:
                if pretrain.original(name) in self.frozen:
                    params[name] = self.base.params[pretrain.original(name)].detach().clone()
            self.tensors = self._stage_params() | prefixed(f"stage/{number}", params)
        return energy.state({name: value.requires_grad_() for name, value in params.items()}, like)

    def _train(self, loop: Loop, after_chunk: Callable[[], bool], per_epoch: bool, learned: dict[str, Tensor]) -> bool:
        self.loop = loop
        stopped = loop.run(after_chunk, per_epoch)
        if loop.task.energy is self.base.energy:
            learned.clear()
            learned |= {key: value for key, value in loop.task.store.items() if key.startswith(_LASTING)}
        if loop.at.done:
            done = self.progress
            self.progress = replace(done, stage=done.stage + 1, position=None, history=list(self.history))
            self.progress.seconds += loop.at.seconds
            self.loop, self.tensors = None, self._stage_params()
        return loop.at.done and not stopped

    def _starting_values(self, untouched: list[str]) -> dict[str, Tensor]:
        if not (parts := families.bipartite(self.base.energy.spec)):
            return starting_values(self.base, self.data, untouched)
        # This start learns enough that it must not see the rows that will judge it.
        watch = self._watch(self.stages[-1], self.data, self.valid, set())
        return factored_start(self.base, watch.train if watch else self.data, parts, untouched)

    @torch.enable_grad()
    def go(
        self, learned: dict[str, Tensor], untouched: list[str], after_chunk: Callable[[], bool], per_epoch: bool
    ) -> None:
        """Train until done or stopped. `learned` is what the model keeps from one run to the next."""
        if self.progress.seed is None:
            self.group.follow([key := torch.tensor(ops.new_key(self.generator))])
            self.progress.seed = int(key)
            self.tensors = {key: value.clone() for key, value in prefixed("store", learned).items()}
            self._set(self._starting_values(untouched))
            self.from_data = untouched
        if self.group.size > 1:
            # One stream for each process, all from the first's, which is the one that checkpoints hold.
            self.group.follow([key := torch.tensor(ops.new_key(self.generator)), *self.base.params.values()])
            self.generator.manual_seed(int(key) + self.group.rank)
        self.extras = self._continuous(untouched)
        stages, data, valid = self.stages, self.data, self.valid
        shallows = [stage.shallow for stage in stages if stage.shallow]
        if shallows and not stages[-1].shallow and (watch := self._watch(stages[-1], data, valid, set())):
            # The rows that will judge the deep model must be as new to its parts.
            data, valid = watch.train, watch.valid
        trained: list[tuple[Shallow, dict[str, Tensor]]] = []
        for number, shallow in enumerate(shallows):
            own, held_out = pretrain.stage_data(shallow, data), valid and pretrain.stage_data(shallow, valid)
            base = self._shallow_base(number, shallow, own)
            if number >= self.progress.stage:
                loop = self._loop(stages[number], base, own, held_out)
                if not self._train(loop, after_chunk, per_epoch, learned):
                    return
            trained.append((shallow, dict(base.params)))
            if number < len(shallows) - 1:
                began, generator = ops.clock(), torch.Generator(base.like.device).manual_seed(number)
                data = pretrain.with_posterior(shallow, base, data, generator)
                valid = valid and pretrain.with_posterior(shallow, base, valid, generator)
                self.progress.seconds += 0 if self.progress.position else self.group.most(ops.clock() - began)
        if trained and not self.progress.position and self.progress.stage == len(trained):
            params, upward = pretrain.assembled(trained, deep_kind(self.base.energy.structure) == "dbn")
            self._set({name: value for name, value in params.items() if name not in self.frozen})
            learned.clear()
            learned |= prefixed("recognition", upward)
            self.tensors |= {key: value.clone() for key, value in prefixed("store", learned).items()}
        if self.progress.stage < len(stages):
            self._train(self._loop(stages[-1], self.base, self.data, self.valid), after_chunk, per_epoch, learned)

    @torch.no_grad()
    def _set(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self.base.params[name].copy_(value)
