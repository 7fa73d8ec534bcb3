"""The object that users hold."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from energyql import arguments, html, memory, queries
from energyql.energy.expressions import evaluate
from energyql.energy.graph import Energy
from energyql.energy.proper import Properness
from energyql.energy.state import State, repeat_rows
from energyql.energy.target import Target, conditioned
from energyql.errors import DataError, EnergyQLError, InfinitePartitionError, TrainingError, suggest
from energyql.evaluation import exact
from energyql.evaluation.likelihood import Estimate, Evaluator
from energyql.evaluation.posterior import METHODS
from energyql.evaluation.trace import Trace
from energyql.io import checkpoint as files
from energyql.io.checkpoint import prefixed, under
from energyql.io.columns import order_in
from energyql.io.data import bind, by_layer
from energyql.io.files import PathLike
from energyql.io.readers import read_data
from energyql.io.results import Layers
from energyql.io.table import Table
from energyql.io.writers import write_layers
from energyql.language.settings import SETTINGS, SettingError
from energyql.planning.plan import Plan
from energyql.sampling import draw
from energyql.sampling.annealing import Starts
from energyql.sampling.sweep import draw_children
from energyql.training.fit import Run
from energyql.training.history import History
from energyql.training.keeper import Keeper


class Model(nn.Module):
    """A compiled `.eqm` model. Make one with `compile`, `compile_string` or `load`."""

    _like: Tensor

    def __init__(self, energy: Energy, device: torch.device, dtype: torch.dtype, seed: int | None) -> None:
        super().__init__()
        self.spec, self.plan = energy.spec, Plan(energy.structure)
        self._energy, self._properness = energy, Properness(energy)
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device=device), persistent=False)
        self._random = torch.Generator(device)
        self.seed(seed)
        # torch allows no dot in a parameter's name, and a layer may be named like an attribute.
        self.weights = nn.ParameterDict()
        with torch.no_grad():
            for name, value in energy.initial_params(self._like, self._random).items():
                if self.spec.params[name].net in energy.plugins:
                    # A module's tensors move as `Module.to` would move them, and stay its own.
                    value.data = value.data.to(self._like)
                own = value if isinstance(value, nn.Parameter) else nn.Parameter(value, self.spec.params[name].learn)
                self.weights[_key(name)] = own
        self._training, self._column_order = Keeper(self.spec, self.params), list[str]()

    @property
    def history(self) -> History:
        return self._training.history

    @property
    def params(self) -> Mapping[str, nn.Parameter]:
        return MappingProxyType({name: self.weights[_key(name)] for name in self.spec.params})

    @property
    def device(self) -> torch.device:
        return self._like.device

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    def _repr_html_(self) -> str:
        return html.model_summary(self.spec, self.plan)

    def extra_repr(self) -> str:
        return "\n".join(f"{layer.role} {name}: {layer.units}" for name, layer in self.spec.layers.items())

    @property
    def _width(self) -> int:
        return sum(layer.feature.size for layer in self.spec.layers.values())

    def _generator(self) -> torch.Generator:
        if self._random.device != self.device:
            seed = int(torch.randint(2**62, (), generator=self._random, device=self._random.device))
            self._random = torch.Generator(self.device).manual_seed(seed)
        return self._random

    def _base(self, normalised: bool = True) -> State:
        """A state with the present parameters. Unless told otherwise, they must define a distribution."""
        base = self._energy.state(self.params, self._like)
        for name, value in base.params.items():
            if not math.isfinite(value.detach().sum()) and not value.isfinite().all():
                raise EnergyQLError(f"the parameter '{name}' holds NaN or infinity")
        if normalised and self._properness.at_risk and (found := self._properness.violation(base)):
            raise InfinitePartitionError(found[1])
        return base

    def _kept(self, prefix: str) -> dict[str, Tensor]:
        return self._training.kept(prefix, self._like)

    def _starts(self) -> Starts:
        return self._training.starts(self._like)

    def _evaluator(self, seconds: float | None) -> Evaluator:
        evaluator = Evaluator(self._generator(), self._starts(), self._kept("recognition"))
        return evaluator if seconds is None else evaluator.with_work(1e6 * arguments.positive("effort", seconds))

    def seed(self, seed: int | None = None) -> None:
        """Restart the model's own generator, from that seed or at random."""
        self._random.manual_seed(self._random.seed() if seed is None else arguments.count("seed", seed, 0) % 2**64)

    @torch.no_grad()
    def set_params(self, values: Mapping[str, Any]) -> None:
        """Set some parameters. If any name, shape or value is wrong, none is set."""
        for name, value in arguments.parameters(values, self.params).items():
            self.params[name].copy_(value)
            self._training.unset.pop(name, None)

    def coupling(self, name: str) -> Tensor:
        """A coupling's weight as the energy uses it: symmetrised, tied or factorised."""
        if name not in self.spec.weights:
            raise EnergyQLError(f"the model has no coupling '{name}'{suggest(name, self.spec.weights)}")
        with torch.no_grad():
            return evaluate(self.spec.weights[name], self._base(False))[0].clone(memory_format=torch.contiguous_format)

    def energy(self, state: Any) -> Tensor:
        """E for each row of a state that holds every layer. Differentiable."""
        base = self._base(False)
        full, masks = bind(state, base, single=True).batch(base)
        for name in [*masks, *(name for name in self.spec.layers if name not in full)]:
            raise DataError(
                f"energy needs every cell of every layer, and '{name}' lacks some; free_energy sums those out"
            )
        return arguments.defined(Target(self._energy.structure.layout(())).potential(full), "the energy")

    def free_energy(self, data: Any) -> Tensor:
        """-log of exp(-E) summed exactly over all that the data leaves out, for each row. Differentiable."""
        base = self._base(False)
        return arguments.defined(queries.free_energy(base, bind(data, base)), "the free energy")

    def _posterior(
        self,
        base: State,
        data: Any,
        layers: Collection[str] | str | None,
        method: str | None,
        sampled: bool,
        cells: Any = None,
    ) -> Layers:
        data = read_data(data, self.spec)
        rows = bind(data, base)
        posterior = queries.Posterior(
            base, rows, method, self._generator() if sampled else None, self._kept("recognition")
        )
        asked = [] if layers is None else arguments.layer_names(layers, self.spec, self.spec.readouts)
        if cells is None:
            means = posterior.whole(posterior.left_out if layers is None else asked)
        else:
            chosen = arguments.cell_index(cells, layers, self.spec, len(rows))
            means = posterior.at({name: (own.flatten(), units.flatten()) for name, (own, units) in chosen.items()})
            means = {name: mean.view(*chosen[name][0].shape, *mean.shape[1:]) for name, mean in means.items()}
        means = {name: arguments.defined(mean, f"the mean of '{name}'") for name, mean in means.items()}
        # Arrays go back into a frame only if the model says what their columns are.
        named = any(layer.columns or layer.labels for layer in self.spec.layers.values())
        source = functools.partial(queries.observed_cells, rows, base.like) if named else None
        return Layers(
            means,
            self.spec,
            data if isinstance(data, Table) else source,
            asked if cells is None else None,
            self._column_order,
        )

    @torch.no_grad()
    def infer(
        self, data: Any, *, layers: Collection[str] | str | None = None, cells: Any = None, method: str | None = None
    ) -> Layers:
        """The posterior mean of each layer that the data leaves out, whole or in part.

        `layers` may also name lets, and stages of nets such as `f.2`.
        """
        method = method and arguments.choice("method", method, METHODS)
        return self._posterior(self._base(False), data, layers, method, True, cells)

    def forward(self, data: Any, layers: Collection[str] | str | None = None) -> Layers:
        """`infer` as a differentiable pass: exact where that is cheap, else upward (DBN) or mean field (DBM)."""
        return self._posterior(self._base(False), data, layers, None, False)

    @torch.no_grad()
    def sample(
        self,
        n: int,
        *,
        given: Any = None,
        steps: int | None = None,
        init: Any = None,
        temperature: float = 1.0,
        schedule: Mapping[str, Any] | None = None,
        method: str | None = None,
    ) -> Layers:
        """The last states of n chains. Without `steps` they run until they have mixed, and warn if they have not."""
        n, steps = arguments.count("n", n), None if steps is None else arguments.count("steps", steps, 0)
        base, generator, given = self._base(), self._generator(), by_layer(given, self.spec)
        memory.check(f"{n:,} samples", 2 * n * self._width, self._like, "draw fewer at a time")
        levels = arguments.levels(schedule or arguments.noise_schedule(given, base), temperature, base, n)
        state, masks = arguments.given_state(given, levels[0][1], base, n, generator)
        start = arguments.initial_values(init, state, n, generator)
        if method is not None and (
            steps is not None or init is not None or len(levels) > 1 or schedule or state.rows > 1 or not temperature
        ):
            raise EnergyQLError(
                "tempering chooses its own steps and starts, and needs one row of given and a temperature above 0"
            )
        method = method and arguments.choice("method", method, ("pt", "ptt"))
        final = None
        if temperature and steps is None and not (method or start or schedule or levels[0][1] or self.spec.kernels):
            target, blank = conditioned(state, masks, temperature)
            final = exact.independent_draws(target, blank, n // state.rows, generator)
            final = final and draw_children(target, final, generator)
        if method == "ptt":
            final = draw.along_trajectory(
                state, masks, temperature, n, self._kept("frozen/params"), self._kept("frozen/reservoir"), generator
            )
        elif final is None:
            final = draw.final_states(state, masks, n, start, levels, steps, generator, self._starts(), method)
        masks = {name: repeat_rows(mask, n // len(mask)) for name, mask in masks.items()}
        final = final.replace(queries.restored(final, masks, lambda conditional: conditional.draw(generator)))
        arguments.check_defined(final)
        shown = [name for name in self.spec.layers if "." not in name]
        return Layers({name: arguments.drawn(final[name], name) for name in shown}, self.spec, order=self._column_order)

    def to_pyro(self, summed: Collection[str] | str = ()) -> Callable[..., dict[str, Tensor]]:
        """A Pyro model function with one site for each layer, but for those `summed` out. Keywords observe layers."""
        from energyql.probabilistic import pyro_model

        names = arguments.layer_names(summed, self.spec)
        layout = self._energy.structure.layout(names, ())
        if names and set(layout.summed) != set(names):
            raise EnergyQLError(f"{', '.join(names)} cannot be summed out together: {layout.blocks[-1].reason}")
        return pyro_model(self._base, names)

    def write_samples(self, path: PathLike, samples: Mapping[str, Tensor]) -> None:
        """Write every layer to a .npz, a table to a .csv or .parquet, or the largest layer to a .png or .fasta."""
        write_layers(path, samples, self.spec)

    @torch.no_grad()
    def mcmc(
        self,
        *,
        chains: int = 4,
        draws: int = 1000,
        warmup: int | None = None,
        given: Any = None,
        temperature: float = 1.0,
    ) -> Trace:
        """Every sweep of a few long chains, after a warm-up of as many. Continuous layers that need it get NUTS."""
        chains, draws = arguments.count("chains", chains), arguments.count("draws", draws)
        warmup = max(draws, 200) if warmup is None else arguments.count("warmup", warmup, 0)
        memory.check("the trace", chains * (draws + 4) * self._width, self._like, "ask for fewer chains or draws")
        state, masks = arguments.given_state(given, {}, self._base(), chains, self._generator())
        target, state = conditioned(state, masks, arguments.positive("temperature", temperature))
        times = chains // state.rows
        trace = draw.long_chains(
            target.repeat(times), state.repeat(times), draws, warmup, self._generator(), self._starts()
        )
        arguments.check_defined(state.repeat(times).replace({name: values[:, -1] for name, values in trace.items()}))
        return Trace({name: arguments.drawn(values, name) for name, values in trace.items()})

    @torch.no_grad()
    def log_partition(self, *, given: Any = None, temperature: float = 1.0, effort: float | None = None) -> Estimate:
        """log Z, for each row of the inputs in `given`. `effort` is about how many seconds an estimate may take."""
        state, masks = arguments.given_state(given, {}, self._base(), None, self._generator())
        return self._evaluator(effort).log_partition(state, arguments.positive("temperature", temperature), masks)

    @torch.no_grad()
    def log_likelihood(self, data: Any, *, method: str | None = None, effort: float | None = None) -> Estimate:
        """The mean of log p(row), in nats. `method="variational"` uses the mean-field or upward bound on log p*."""
        base, bound = self._base(), bool(method and arguments.choice("method", method, ("variational",)))
        rows = bind(data, base)
        # Probabilities are drawn alike in every call, so that two models are scored on the same rows.
        batches = rows.batches(base, torch.Generator(self.device).manual_seed(0))
        return self._evaluator(effort).log_likelihood(batches, len(rows), bound)

    def fit(
        self,
        data: Any,
        *,
        valid: Any = None,
        weights: Any = None,
        epochs: int | None = None,
        seconds: float | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        method: str | None = None,
        steps: int | None = None,
        chains: int | None = None,
        optimizer: str | None = None,
        pretrain: str | Sequence[str] | None = None,
        posterior: str | None = None,
        predict: str | Sequence[str] | None = None,
        generative: float | None = None,
        buffer: int | None = None,
        restart: float | None = None,
        smoothing: float | None = None,
        noise: str | None = None,
        levels: Sequence[float] | float | None = None,
        freeze: str | Iterable[str] = (),
        checkpoint: PathLike | None = None,
        callbacks: Sequence[Callable[["Model", dict[str, Any]], Any]] = (),
        progress: bool | None = None,
    ) -> History:
        """Train by maximum likelihood. What is left as None is chosen, and adapted, for you."""
        asked = {
            key: value
            for key, value in locals().items()
            if key in SETTINGS and value is not None and not (key == "freeze" and not value)
        }
        try:
            settings = self.spec.train | {key: SETTINGS[key](value, self.spec) for key, value in asked.items()}
        except SettingError as error:
            raise TrainingError(str(error)) from None
        with torch.enable_grad():
            base = self._base()
        if settings.get("method") != "denoising":
            settings = {k: v for k, v in settings.items() if k in asked or k not in ("noise", "levels")}
        chosen = [settings["noise"]] if "noise" in settings else []
        rows = bind(data := read_data(data, self.spec), base, optional=chosen, complete=True)
        held_out = None if valid is None else bind(valid, base, optional=chosen, complete=True)
        untouched, untrained = self._training.untouched(self.params, settings.get("freeze", ()))
        rows = rows if weights is None else rows.weighted(weights)
        run = Run(base, rows, held_out, settings, untrained, self._generator())
        self._column_order = order_in(data, self.spec) if isinstance(data, Table) else self._column_order
        calls = [functools.partial(call, self) for call in callbacks]
        return self._training.train(run, untouched, checkpoint, self.save, calls, progress)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically: the source, consts, parameters and training state."""
        details, tensors = self._training.saved()
        tensors |= prefixed("consts", {name: torch.tensor(value) for name, value in self.spec.consts.items()})
        tensors |= prefixed("params", dict(self.params)) | prefixed("hints", self._energy.hints)
        tensors[f"generator/{self._random.device.type}"] = self._random.get_state()
        details |= {"dtype": str(self.dtype).removeprefix("torch."), "columns": self._column_order}
        files.write(path, files.Checkpoint(self.spec.source, tensors, details))

    def restore(self, checkpoint: files.Checkpoint) -> None:
        """Take on a checkpoint's parameters and training state."""
        tensors = {name: value.to(self.device) for name, value in checkpoint.tensors.items()}
        if missing := set(self.params).difference(under("params", tensors)):
            raise EnergyQLError(f"the parameter '{min(missing)}' is missing")
        self.set_params(under("params", tensors))
        self._training.restore(checkpoint.details, tensors)
        self._column_order = checkpoint.details.get("columns", [])
        self._energy.hints |= under("hints", tensors)
        if (state := checkpoint.tensors.get(f"generator/{self.device.type}")) is not None:
            self._random.set_state(state)


def _key(name: str) -> str:
    return f"/{name.replace('.', '/')}"
