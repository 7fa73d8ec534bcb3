"""A whole run of `fit`: its settings, its stages in turn, and what is needed to resume it."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from energyql import ops
from energyql.energy.graph import Energy
from energyql.energy.state import State
from energyql.energy.target import conditioned
from energyql.errors import DataError, TrainingError
from energyql.evaluation import exact
from energyql.io.checkpoint import prefixed, under
from energyql.io.data import Dataset
from energyql.planning import plan
from energyql.planning.layout import Structure
from energyql.planning.plan import Stage
from energyql.planning.pretraining import Shallow, deep_kind
from energyql.training import pretrain
from energyql.training.defaults import default_knobs
from energyql.training.initial import starting_values
from energyql.training.loop import Budget, Loop, Position
from energyql.training.task import Task

_BATCH = 100
_GENERATIVE = 0.01
# log2 of the work that an exact gradient may take for each update.
_EXACT_WORK = 28
# Rows are set aside only where a tenth of them is at least the first number, and never more than the second.
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 10, 2000
# What outlives a finished run: states to start sampling from, and the upward pass.
_LASTING = ("chains/", "recognition/", "frozen/")


class History(list[dict[str, Any]]):
    """One record for each cycle of training, and for each rollback."""

    def __str__(self) -> str:
        lines = [f"{'stage':>5} {'update':>8} {'epoch':>8} {'seconds':>8}  {'method':<6} {'lr':>8} {'steps':>5} {'decay':>8} {'train':>10} {'valid':>10}"]
        for r in self:
            scores = " ".join(" " * 10 if r.get(key) is None else f"{r[key]:>10.3f}" for key in ("train", "valid"))
            note = r.get("event") or ("" if r.get("kept", True) else "worse, undone")
            knobs = f"{r['method']:<6} {r['lr']:>8.2g} {r['steps']:>5} {r['decay']:>8.2g}"
            lines.append(f"{r['stage']:>5} {r['update']:>8} {r['epoch']:>8.1f} {r['seconds']:>8.1f}  {knobs} {scores}  {note}".rstrip())
        return "\n".join(lines)


class Run:
    """Checks its settings when it is made, and changes nothing until `go`."""

    def __init__(
        self, base: State, data: Dataset, valid: Dataset | None, settings: Mapping[str, Any], fresh: bool, generator: torch.Generator
    ) -> None:
        self.base, self.energy, self.generator, self.settings = base, base.energy, generator, dict(settings)
        self.data, self.valid, spec = data, valid, base.energy.spec
        for part in (data, valid):
            for name, layer in spec.layers.items():
                if part and (name in part.columns) == (layer.role == "hidden"):
                    raise DataError(f"layer '{name}' is {layer.role}, so the data must {'not ' * (name in part.columns)}hold it")
        if settings.get("method") == "pseudolikelihood" and data.has_missing:
            raise TrainingError("pseudolikelihood needs complete rows; with missing cells use method=pcd")
        if settings.get("method") in ("pt", "ptt") and spec.named("input"):
            raise TrainingError("tempering needs chains that all rows share, and a model with inputs has none; use method=pcd")
        if settings.get("method") == "exact":
            inputs = base.with_rows(dict(data.without(spec.modelled).batch(base, torch.arange(1))[0]), 1)
            if not exact.affordable(conditioned(inputs, {})[0], _BATCH if inputs else 1, _EXACT_WORK):
                raise TrainingError(f"method=exact cannot sum over this model: {exact.why_not_exact(inputs, {})}")
        if settings.get("pretrain", ["none"]) != ["none"] and not deep_kind(self.energy.structure):
            raise TrainingError("pretraining needs a stack or tree of hidden layers, each joined by a weight of its own")
        self.frozen = set(settings.get("freeze", ())) | {name for name, param in spec.params.items() if not param.learn}
        if self.frozen.issuperset(spec.params):
            raise TrainingError("the model has no parameter to learn")
        self.fresh, self.watched = fresh, valid is not None or not {"method", "steps", "epochs"} <= settings.keys()
        # What a checkpoint holds, beside the tensors. `shape` tells whether a later call asks for the same run.
        shape = {"settings": self.settings, "rows": len(data), "valid": valid and len(valid)}
        self.details: dict[str, Any] = {"shape": shape, "stage": 0, "position": None, "history": [], "pretrain": fresh}
        self.tensors: dict[str, Tensor] = {}
        self.loop: Loop | None = None

    @property
    def stages(self) -> list[Stage]:
        skip = not self.details["pretrain"] and "pretrain" not in self.settings
        return plan.stages(self.energy.structure, self.settings | ({"pretrain": ["none"]} if skip else {}))

    @property
    def history(self) -> History:
        present = [{"stage": self.details["stage"] + 1, **record} for record in self.loop.at.records] if self.loop else []
        return History(self.details["history"] + present)

    def resume(self, details: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.details, self.tensors = details, tensors

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The run as it stands."""
        if not self.loop:
            return self.details, self.tensors
        task, stage = self.loop.task, self.details["stage"]
        tensors = {key: value for key, value in self.tensors.items() if key.startswith("stage/")}
        tensors |= prefixed("store", task.store) | prefixed("best", self.loop.best)
        tensors |= prefixed(f"stage/{stage}", task.params) if task.energy is not self.energy else {}
        return self.details | {"position": asdict(self.loop.at)}, tensors

    def _split(self, whole: Dataset) -> tuple[Dataset, Dataset | None]:
        count = min(len(whole) // 10, _MOST_HELD_OUT)
        if count < _FEWEST_HELD_OUT:
            return whole, None
        order = torch.randperm(len(whole), generator=torch.Generator().manual_seed(self.details["seed"]))
        return whole.subset(order[count:].sort()[0]), whole.subset(order[:count])

    def _shallow_params(self, number: int, shallow: Shallow, energy: Energy, data: Dataset) -> dict[str, Tensor]:
        params = under(f"stage/{number}", self.tensors)
        if not params:
            params = energy.initial_params(self.base.like, self.generator)
            for name, value in starting_values(energy.state(params, self.base.like), data, list(params)).items():
                params[name].copy_(value)
            params |= {name: self.base.params[name].detach().clone() for name in params if name in self.frozen}
        return {name: value.requires_grad_() for name, value in params.items()}

    def _start(self, stage: Stage, energy: Energy, params: dict[str, Tensor], whole: Dataset, valid: Dataset | None) -> Loop:
        settings, deep = self.settings, stage.shallow is None
        # A stage with replicas models no real data, so its likelihood says little; pseudolikelihood is for doing without it.
        watched = self.watched and not (stage.shallow and stage.method == "cd")
        watched = watched and (stage.method != "pseudolikelihood" or valid is not None)
        data, valid = self._split(whole) if watched and valid is None else (whole, valid)
        batch = min(settings.get("batch_size", _BATCH), len(whole))
        task = Task(
            *(energy, params, self.base.like, data, self.generator),
            learning=[name for name in params if name.replace("'", "") not in self.frozen],
            positive=stage.positive,
            optimizer=settings.get("optimizer") or plan.default_optimizer(energy.structure, deep and "predict" in settings),
            batch_size=batch,
            chains=settings.get("chains", settings.get("batch_size", _BATCH)),
            predict=settings.get("predict", []) if deep else [],
            generative=settings.get("generative", _GENERATIVE),
            store=under("store", self.tensors),
        )
        given = {key: settings[key] for key in ("lr", "steps", "method") if key in settings and (deep or key != "method")}
        knobs = replace(default_knobs(task, stage, deep and len(self.stages) > 1), **given)
        position = Position.from_dict(self.details["position"]) if self.details["position"] else Position(knobs, knobs, self.details["seed"])
        updates = math.ceil(settings["epochs"] * len(whole) / batch) if "epochs" in settings else None
        later = sum(later.share for later in self.stages[self.details["stage"] :])
        seconds = (settings["seconds"] - self.details.get("spent", 0)) * stage.share / later if "seconds" in settings else None
        spec = energy.spec
        own_penalty = spec.penalties or any(param.l1 or param.l2 for param in spec.params.values())
        fixed = {*given, *["decay"] * bool(own_penalty or valid is None), *["method"] * (not deep or "method" in settings)}
        loop = Loop(task, position, Budget(updates, seconds and max(seconds, 1e-3), stage.share), fixed, watched, valid, whole)
        loop.best = under("best", self.tensors)
        return loop

    def go(self, learned: dict[str, Tensor], open_names: list[str], after_chunk: Callable[[], bool], per_epoch: bool) -> bool:
        """Train until done or stopped, and say which. `learned` is what the model keeps from one run to the next."""
        like, params = self.base.like, dict(self.base.params)
        if "seed" not in self.details:
            self.details["seed"] = ops.new_key(self.generator)
            self.tensors = prefixed("store", learned)
            with torch.no_grad():
                for name, value in starting_values(self.base, self.data, open_names).items():
                    params[name].copy_(value)
        data, valid = self.data, self.valid
        stages, trained = self.stages, []
        for number, stage in enumerate(stages):
            energy, own, parts, began = self.energy, params, [data, valid], time.perf_counter()
            if shallow := stage.shallow:
                energy = Energy(Structure(shallow.spec), self.energy.plugins)
                parts = [part and pretrain.stage_data(shallow, part) for part in parts]
                own = self._shallow_params(number, shallow, energy, pretrain.stage_data(shallow, data))
                self.tensors = {k: v for k, v in self.tensors.items() if self.details["position"] or k.startswith("stage/")}
            elif trained:
                parts = [part and part.without(energy.spec.named("hidden")) for part in parts]
            if number >= self.details["stage"]:
                self.loop = self._start(stage, energy, own, parts[0] or data, parts[1])
                self.loop.run(after_chunk, len(data) if per_epoch else None)
                if not shallow:
                    learned.clear()
                    learned |= {key: value for key, value in self.loop.task.store.items() if key.startswith(_LASTING)}
                if not self.loop.at.done:
                    return False
                self.tensors = {key: value for key, value in self.saved()[1].items() if key.startswith("stage/")}
                spent = self.details.get("spent", 0) + self.loop.at.seconds
                self.details |= {"history": list(self.history), "stage": number + 1, "position": None, "spent": spent}
                self.loop = None
            if shallow:
                trained.append((shallow, own))
                began = time.perf_counter()
                if any(later.shallow for later in stages[number + 1 :]):
                    base, generator = energy.state(own, like), torch.Generator(like.device).manual_seed(self.details["seed"])
                    data = pretrain.with_posterior(shallow, base, data, generator)
                    valid = valid and pretrain.with_posterior(shallow, base, valid, generator)
                elif not self.details["position"]:
                    self._assemble(trained, learned)
                self.details["spent"] += 0 if self.details["position"] else time.perf_counter() - began
        return True

    @torch.no_grad()
    def _assemble(self, trained: list[tuple[Shallow, dict[str, Tensor]]], learned: dict[str, Tensor]) -> None:
        corrected = any(scale != 1 for shallow, _ in trained for scale in shallow.scales.values())
        params, upward = pretrain.assembled(trained, deep_kind(self.energy.structure) or "", corrected)
        for name, value in params.items():
            if name not in self.frozen:
                self.base.params[name].copy_(value)
        learned.clear()
        learned |= prefixed("recognition", upward)
        self.tensors |= prefixed("store", learned)
