"""The object that users hold."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from energyql import arguments, html, memory, queries
from energyql.energy.expressions import evaluate
from energyql.energy.state import State, repeat_rows
from energyql.energy.target import Target, conditioned
from energyql.errors import CheckpointError, DataError, EnergyQLError, TrainingError, suggest
from energyql.evaluation import exact
from energyql.evaluation.likelihood import Estimate, Evaluator
from energyql.evaluation.posterior import METHODS
from energyql.evaluation.trace import Trace
from energyql.io import scales
from energyql.io.alignments import Encoded
from energyql.io.binarising import binarised_batches, draws_a_row
from energyql.io.binding import bind, by_layer
from energyql.io.columns import order_in
from energyql.io.files import PathLike, absolute, protect_inputs
from energyql.io.readers import read_data
from energyql.io.results import Layers
from energyql.io.table import Table
from energyql.io.values import needs_float64
from energyql.io.writers import write_layers
from energyql.language.settings import SETTINGS, SettingError
from energyql.module import NEEDS_FLOAT64, EnergyModule
from energyql.sampling import draw
from energyql.sampling.annealing import Starts
from energyql.sampling.sweep import draw_children
from energyql.torch_modes import in_plain_mode
from energyql.training.fit import Run
from energyql.training.history import History


class Model(EnergyModule):
    """A compiled `.eqm` model. Make one with `compile`, `compile_string` or `load`."""

    def _repr_html_(self) -> str:
        return html.model_summary(self.spec, self.plan)

    @property
    def _width(self) -> int:
        return sum(layer.feature.size for layer in self.spec.layers.values())

    def _kept(self, prefix: str) -> dict[str, Tensor]:
        return self._training.kept(prefix, self._like)

    def _starts(self) -> Starts:
        return self._training.starts(self._like)

    def _evaluator(self, seconds: float | None) -> Evaluator:
        evaluator = Evaluator(self._generator(), self._starts(), self._kept("recognition"))
        return evaluator if seconds is None else evaluator.with_work(1e6 * arguments.positive("effort", seconds))

    @in_plain_mode
    def coupling(self, name: str) -> Tensor:
        """A coupling's weight as the energy uses it: symmetrised, tied or factorised."""
        if name not in self.spec.weights:
            raise EnergyQLError(f"the model has no coupling '{name}'{suggest(name, self.spec.weights)}")
        with torch.no_grad():
            return evaluate(self.spec.weights[name], self._base(False))[0].clone(memory_format=torch.contiguous_format)

    @in_plain_mode
    def energy(self, state: Any) -> Tensor:
        """E for each row of a state that holds every layer. Differentiable."""
        base = self._base(False)
        full, masks = bind(state, base, single=True).batch(base)
        for name in [*masks, *(name for name in self.spec.layers if name not in full)]:
            raise DataError(
                f"energy needs every cell of every layer, and '{name}' lacks some; free_energy sums those out"
            )
        return arguments.defined(Target(self._energy.structure.layout(())).potential(full), "the energy")

    @in_plain_mode
    def free_energy(self, data: Any) -> Tensor:
        """-log of exp(-E) summed exactly over all that the data leaves out, for each row. Differentiable."""
        base = self._base(False)
        return arguments.defined(queries.free_energy(base, bind(data, base)), "the free energy")

    @in_plain_mode
    def _posterior(
        self,
        base: State,
        data: Any,
        layers: Collection[str] | str | None,
        method: str | None,
        sampled: bool,
        cells: Any = None,
    ) -> Layers:
        file = absolute(data)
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
        for name in means.keys() & self.spec.layers.keys():
            if scales.has_two_scales(self.spec.layers[name]):
                scales.mark_as_result(means[name])
        result = Layers(
            means,
            self.spec,
            data if isinstance(data, Table) else functools.partial(queries.present_cells, rows),
            asked if cells is None else None,
            self._column_order,
            file,
        )
        result.alignment = data.alignment if isinstance(data, Encoded) and cells is None else None
        return result

    @in_plain_mode
    @torch.no_grad()
    def infer(
        self, data: Any, *, layers: Collection[str] | str | None = None, cells: Any = None, method: str | None = None
    ) -> Layers:
        """The posterior mean of each layer that the data leaves out, whole or in part.

        `layers` may also name lets, and stages of nets such as `f.2`.
        """
        method = method and arguments.choice("method", method, METHODS)
        return self._posterior(self._base(False), data, layers, method, True, cells)

    @in_plain_mode
    def forward(self, data: Any, layers: Collection[str] | str | None = None) -> Layers:
        """`infer` as a differentiable pass: exact where that is cheap, else upward (DBN) or mean field (DBM)."""
        return self._posterior(self._base(False), data, layers, None, False)

    @in_plain_mode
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
        file = absolute(given)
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
        drawn = {name: arguments.drawn(final[name], self.spec.layers[name]) for name in shown}
        return Layers(drawn, self.spec, order=self._column_order, source=file)

    def to_pyro(self, summed: Collection[str] | str = ()) -> Callable[..., dict[str, Tensor]]:
        """A Pyro model function with one site for each layer, but for those `summed` out. Keywords observe layers."""
        from energyql.probabilistic import PyroModel

        names = arguments.layer_names(summed, self.spec)
        layout = self._energy.structure.layout(names, ())
        if names and set(layout.summed) != set(names):
            raise EnergyQLError(f"{', '.join(names)} cannot be summed out together: {layout.blocks[-1].reason}")
        return PyroModel(self._base, names)

    def write_samples(self, path: PathLike, samples: Mapping[str, Tensor]) -> None:
        """Write every layer to a .npz, a table to a .csv or .parquet, or the largest layer to a .png or .fasta."""
        protect_inputs(path, self._source_files)
        write_layers(path, samples, self.spec)

    @in_plain_mode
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
        return Trace({name: arguments.drawn(values, self.spec.layers[name]) for name, values in trace.items()})

    @in_plain_mode
    @torch.no_grad()
    def log_partition(self, *, given: Any = None, temperature: float = 1.0, effort: float | None = None) -> Estimate:
        """log Z, for each row of the inputs in `given`. `effort` is about how many seconds an estimate may take."""
        state, masks = arguments.given_state(given, {}, self._base(), None, self._generator())
        return self._evaluator(effort).log_partition(state, arguments.positive("temperature", temperature), masks)

    @in_plain_mode
    @torch.no_grad()
    def log_likelihood(self, data: Any, *, method: str | None = None, effort: float | None = None) -> Estimate:
        """The mean of log p(row), in nats. `method="variational"` uses the mean-field or upward bound on log p*."""
        base, bound = self._base(), bool(method and arguments.choice("method", method, ("variational",)))
        rows = bind(data, base)
        draws = draws_a_row(rows)
        found = self._evaluator(effort).log_likelihood(binarised_batches(rows, base), draws * len(rows), bound)
        return replace(found, rows=found.rows.view(-1, draws).mean(1))

    @in_plain_mode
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
        held = [name for name, value in self.params.items() if self.spec.params[name].learn and not value.requires_grad]
        if held:
            settings["freeze"] = sorted({*settings.get("freeze", ()), *held})
        if checkpoint is not None:
            protect_inputs(checkpoint, [*self._source_files, data, valid], CheckpointError)
        with torch.enable_grad():
            base = self._base()
        if settings.get("method") != "denoising":
            settings = {k: v for k, v in settings.items() if k in asked or k not in ("noise", "levels")}
        chosen = [settings["noise"]] if "noise" in settings else []
        rows = bind(data := read_data(data, self.spec), base, optional=chosen, training=True)
        held_out = None if valid is None else bind(valid, base, optional=chosen, validating=rows)
        rows = rows if weights is None else rows.weighted(weights)
        if self.dtype == torch.float32 and any(map(needs_float64, rows.columns.values())):
            with torch.enable_grad():
                base = self.double()._base()
            self._energy.hints[NEEDS_FLOAT64] = torch.tensor(True)
        untouched, untrained = self._training.untouched(self.params, settings.get("freeze", ()))
        run = Run(base, rows, held_out, settings, untrained, self._generator())
        self._energy.hints |= rows.hints()
        self._column_order = order_in(data, self.spec) if isinstance(data, Table) else self._column_order
        calls = [functools.partial(call, self) for call in callbacks]
        return self._training.train(run, untouched, checkpoint, self.save, calls, progress)
