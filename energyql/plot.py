"""Pictures of models, samples and training. Each function returns a matplotlib Figure, which a notebook shows."""

import functools
import io
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import numpy as np
import torch
from torch import Tensor

from energyql import bio
from energyql.energy.state import align
from energyql.errors import EnergyQLError
from energyql.evaluation.trace import Trace
from energyql.extras import require
from energyql.io import pictures
from energyql.io.binding import bind
from energyql.io.columns import column_names
from energyql.io.results import Layers
from energyql.io.scales import as_states, drawn_as_states
from energyql.language.spec import Coupling, Layer
from energyql.model import Model
from energyql.planning.depth import depths
from energyql.torch_modes import in_plain_mode

matplotlib, _figures = require("matplotlib", "a plot"), require("matplotlib.figure", "a plot")
Arguments = ParamSpec("Arguments")

# A dollar sign in a column's name must not start a formula.
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
_BLUE, _ORANGE = "#3b6ea5", "#d9822b"
_ROLES = {"visible": "#cfe0f3", "hidden": "#fbe3c8", "input": "#e4e4e4"}
_MOST_ROWS, _MOST_FEATURES, _MOST_POINTS, _MOST_PANELS = 20_000, 2000, 20_000, 12


class Figure(_figures.Figure):  # type: ignore[name-defined,misc]
    def _repr_png_(self) -> bytes:
        self.savefig(stream := io.BytesIO(), format="png", dpi=110)
        return stream.getvalue()


def _styled(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    @functools.wraps(draw)
    def styled(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Figure:
        with matplotlib.rc_context(_STYLE), torch.no_grad():
            return draw(*args, **kwargs)

    return in_plain_mode(styled)


def _panels(count: int, width: float = 3.6, height: float = 3.2, across: int = 4) -> tuple[Figure, Any]:
    across, down = min(across, count), -(-count // across)
    figure = Figure((width * across, height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, number + 1) for number in range(count)]


def _image(pixels: np.ndarray, colours: str) -> Figure:
    figure, (axes,) = _panels(1, 7, 7 * min(1.5, len(pixels) / pixels.shape[1]))
    axes.imshow(pixels, colours, vmin=0, vmax=255, interpolation="nearest", aspect="auto")
    axes.set_axis_off()
    return figure


@_styled
def graph(model: Model) -> Figure:
    """Layers from the data up. A line is a coupling, an arrow a directed one, and a square an energy term."""
    spec, names = model.spec, [name for name in model.spec.layers if "." not in name]
    depth = depths(spec.terms, spec.observed or names[:1], names)
    rows: dict[int, list[str]] = {}
    for name in names:
        rows.setdefault(depth.get(name, 1), []).append(name)
    at = {n: np.array([k - (len(row) - 1) / 2, level]) for level, row in rows.items() for k, n in enumerate(row)}
    widest, top = max(map(len, rows.values())), max(rows)
    figure, (axes,) = _panels(1, max(3.5, 1.6 * widest), 1.3 * (top + 1.3))
    boxes = {
        name: axes.text(
            *at[name],
            f"{name}\n{spec.layers[name].units}",
            ha="center",
            va="center",
            bbox={"boxstyle": "round,pad=0.5", "fc": _ROLES[spec.layers[name].role], "ec": "#555"},
        )
        for name in names
    }
    for term in spec.terms:
        ends = sorted(term.layers, key=lambda name: name == getattr(term, "child", None))
        middle = np.mean([at[name] for name in ends], 0)
        if isinstance(term, Coupling) and len(ends) == 2:
            arrow = {
                "arrowstyle": "-|>" if term.child else "-",
                "color": "#555",
                "patchB": boxes[ends[1]].get_bbox_patch(),
            }
            bend = {"connectionstyle": f"arc3,rad={0.4 * (at[ends[0]][1] == at[ends[1]][1])}"}
            axes.annotate("", at[ends[1]], at[ends[0]], arrowprops=arrow | bend, zorder=4 if term.child else 1)
            continue
        middle[1] -= 0.45 * (len({at[name][1] for name in ends}) == 1)
        for name in ends:
            axes.plot(*np.stack([middle, at[name]]).T, color="#555", linewidth=1, zorder=1)
        axes.plot(*middle, "o" if isinstance(term, Coupling) else "s", color="#555", markerfacecolor="white")
    axes.set(xlim=(-widest / 2, widest / 2), ylim=(-0.7, top + 0.5))
    axes.set_axis_off()
    return figure


@_styled
def filters(model: Model, coupling: str | None = None, most: int = 64) -> Figure:
    """The strongest units' weights on the visible layer: as pictures if it is one, else as a table of colours."""
    spec, shown = model.spec, pictures.pictured(model.spec)
    terms = [t for t in spec.terms if isinstance(t, Coupling) and t.kind != "edges" and t.name == (coupling or t.name)]
    term = min(terms, key=lambda t: (shown.name not in t.layers, len(t.layers) == 1), default=None)
    stages = [
        name for name, param in spec.params.items() if param.net and len(param.shape) > 1 and name.endswith("weight")
    ]
    if term is None and (coupling or not stages):
        raise EnergyQLError(f"the model has no dense or convolutional weights{f' named {coupling!r}' * bool(coupling)}")
    weight = model.params[stages[0]].detach() if term is None else model.coupling(term.name)
    layer = shown if term is None or shown.name in term.layers else spec.layers[term.ends[0]]
    weight = weight.T if term and term.kind == "dense" and term.ends[0] == layer.name else weight
    order = weight.flatten(1).norm(dim=1).argsort(descending=True)[:most]
    lateral = term is not None and len(term.layers) == 1
    values = (weight if lateral else weight[order]).cpu().numpy()
    reach = float(np.abs(values).max()) or 1.0
    if values.ndim == 4:
        layer = Layer("", "visible", "real", layer.kind, values.shape[2:], layer.place)
        values = values[:, 0]
    if pictures.picture_shape(layer) and values[0].size == layer.size and not lateral:
        return _image(pictures.grid(values, layer, (-reach, reach)), "RdBu_r")
    figure, (axes,) = _panels(1, 6, 4.5)
    figure.colorbar(axes.imshow(values.reshape(len(values), -1), "RdBu_r", vmin=-reach, vmax=reach, aspect="auto"))
    axes.set(xlabel=f"features of {layer.name}", title=term.name if term else stages[0])
    if layer.columns and values[0].size == layer.size <= 40:
        axes.set_xticks(range(layer.size), layer.columns, rotation=45, ha="right")
    return figure


def _observed(model: Model, data: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    base = model._base(False)
    rows = bind(data, base)
    state, masks = rows.batch(base, torch.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS)).long())
    return dict(state), masks


@_styled
def samples(model: Model, drawn: Mapping[str, Tensor] | None = None, data: Any = None) -> Figure:
    """A grid of pictures, a scatter of two numbers, or histograms of the columns; beside the data if that is given."""
    spec, layer = model.spec, pictures.pictured(model.spec)
    found = Layers(model.sample(64 if pictures.picture_shape(layer) else 1000) if drawn is None else drawn, spec)
    layers = [spec.layers[name] for name in spec.named("visible") or spec.modelled if name in found]
    if pictures.picture_shape(layer) and layer.size > 16:
        return _image(pictures.grid(found.states(layer.name)[:100].astype(float), layer), "gray")
    seen, masks = ({}, {}) if data is None else _observed(model, data)
    seen |= {name: seen[name].double().masked_fill(mask, math.nan) for name, mask in masks.items()}
    real = {name: values.flatten(1).double().cpu().numpy() for name, values in seen.items()}
    if len(layers) == 1 and layer.size == 2 and not layer.kind.discrete:
        figure, (axes,) = _panels(1, 4.5, 4.5)
        for points, label, colour in (
            (real.get(layer.name), "data", _BLUE),
            (found.states(layer.name), "model", _ORANGE),
        ):
            axes.scatter(
                *(points if points is not None else np.empty((0, 2)))[:2000].T, 4, colour, alpha=0.5, label=label
            )
        axes.legend()
        return figure
    units = sorted(((unit, own) for own in layers for unit in range(own.size)), key=lambda pair: pair[0] // 6)[
        :_MOST_PANELS
    ]
    figure, panels = _panels(len(units), 2.6, 2.1)
    for axes, (unit, own) in zip(panels, units, strict=True):
        sets = [values[:, unit] for values in (real.get(own.name), found.states(own.name)) if values is not None]
        sets = [values[~np.isnan(values)] for values in sets]
        bins = np.arange(own.width + 1) - 0.5 if own.categorical else np.histogram_bin_edges(np.concatenate(sets), 15)
        shares = [np.full(len(values), 1 / max(1, len(values))) for values in sets]
        axes.hist(
            sets, bins, weights=shares, color=[_BLUE, _ORANGE][-len(sets) :], label=["data", "model"][-len(sets) :]
        )
        axes.set_title(column_names(own)[unit][:32])
        if 0 < len(own.labels) <= 8:
            axes.set_xticks(range(own.width), [label[:10] for label in own.labels])
    panels[0].legend()
    return figure


@_styled
def density(model: Model, data: Any) -> Figure:
    """The density of two real numbers, over the region that the data covers."""
    layer = pictures.pictured(model.spec)
    if layer.size != 2 or layer.kind.discrete or len(model.spec.observed) > 1:
        raise EnergyQLError("a density can be drawn for one visible layer of two continuous units")
    points = _observed(model, data)[0][layer.name].flatten(1).cpu().numpy()
    margin, bounds = np.ptp(points, 0) / 8, layer.bounds or (0 if layer.unit == "rectified" else -np.inf, np.inf)
    x, y = np.meshgrid(*np.linspace(points.min(0) - margin, points.max(0) + margin, 150).clip(*bounds).T)
    heights = model.log_likelihood(as_states(np.stack([x, y], -1).reshape(-1, 2)), effort=3).rows.exp().cpu().numpy()
    figure, (axes,) = _panels(1, 5.2, 4.5)
    figure.colorbar(axes.pcolormesh(x, y, heights.reshape(x.shape), cmap="Blues"), label="density")
    axes.scatter(*points[:500].T, 2, _ORANGE, alpha=0.5)
    return figure


@_styled
def learning(history: Model | Sequence[Mapping[str, Any]]) -> Figure:
    """The scores after each cycle of training."""
    records = [r for r in (history.history if isinstance(history, Model) else history) if r.get("train", -1e30) > -1e29]
    if not records:
        raise EnergyQLError("this training was not scored, so it has no learning curve")
    stages = sorted({record["stage"] for record in records})
    figure, panels = _panels(len(stages), 4.4)
    for axes, stage in zip(panels, stages, strict=True):
        for key, label, colour in (("train", "training rows", _BLUE), ("valid", "held-out rows", _ORANGE)):
            points = [(r["epoch"], r[key]) for r in records if r["stage"] == stage and r.get(key) is not None]
            axes.plot(*zip(*points, strict=True), "o-", color=colour, label=label) if points else None
        axes.set(xlabel="epoch", ylabel="log-likelihood, nats a row", title=f"stage {stage}" * (len(stages) > 1))
    panels[0].legend()
    return figure


@_styled
def mixing(trace: Trace) -> Figure:
    """The chains along the direction in which they vary most, and how long they remember it."""
    draws = torch.cat([values.flatten(2).double() for values in trace.values()], 2).cpu()
    centred = (draws - draws.mean((0, 1))) / draws.std((0, 1)).clamp(min=1e-12)
    flat, direction = centred.flatten(0, 1), torch.ones(centred.shape[2], dtype=torch.float64)
    for _ in range(20):
        direction = torch.nn.functional.normalize(flat.T @ (flat @ direction), dim=0)
    series, steps = centred @ direction, draws.shape[1]
    memory = torch.fft.irfft(torch.fft.rfft(series, 2 * steps).abs().square().mean(0))[: max(1, steps // 2)]
    figure, (left, right) = _panels(2, 4.2)
    left.plot(series[:8].T, linewidth=0.7)
    left.set(xlabel="sweep", ylabel="first principal component")
    right.plot(memory / memory[0].clamp(min=1e-300), color=_BLUE)
    right.set(xlabel="sweeps apart", ylabel="autocorrelation", ylim=(-0.3, 1.05))
    return figure


def _moments(model: Model, values: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """The means of the visible features, and the covariances of those of different units, over the cells present."""
    base, features, present, owners = model._base(False), [], [], list[Tensor]()
    for name in (name for name in model.spec.named("visible") if name in values):
        unit, count = base.with_rows(values, len(values[name])).unit(name), sum(map(len, owners))
        feature = unit.feature(values[name])
        features.append(feature.flatten(1))
        present.append(
            (align(~masks[name], feature).expand_as(feature) if name in masks else torch.ones_like(feature)).flatten(1)
        )
        owners.append(count + torch.arange(unit.layer.feature.size) // unit.layer.width)
    kept = torch.linspace(0, sum(map(len, owners)) - 1, min(_MOST_FEATURES, sum(map(len, owners)))).long()
    x, there, owner = (
        torch.cat(features, 1)[:, kept].cpu(),
        torch.cat(present, 1)[:, kept].cpu().to(base.like.dtype),
        torch.cat(owners)[kept],
    )
    mean = (x * there).sum(0) / there.sum(0).clamp(min=1)
    x = (x - mean) * there
    return mean.numpy(), (x.T @ x / (there.T @ there).clamp(min=1))[owner[:, None] < owner].numpy()


@_styled
def moments(model: Model, data: Any, drawn: Mapping[str, Tensor] | None = None) -> Figure:
    """Means and covariances of the visible features, in the data against in samples. A good fit is on the diagonal."""
    seen, masks = _observed(model, data)
    if drawn is None:
        inputs = {name: seen[name][:2000] for name in model.spec.named("input") if name in model.spec.observed}
        drawn = model.sample(len(next(iter(inputs.values()))) if inputs else 2000, given=as_states(inputs))
    figure, panels = _panels(2)
    states = {name: drawn_as_states(drawn[name], model.spec.layers[name]) for name in seen if name in drawn}
    ours = _moments(model, seen | states, {})
    for axes, title, x, y in zip(panels, ("means", "covariances"), _moments(model, seen, masks), ours, strict=True):
        # Of too many points, those far from zero are the ones that show.
        some = np.argsort(-np.abs(x) - np.abs(y))[:_MOST_POINTS]
        axes.scatter(x[some], y[some], 6, _BLUE, alpha=0.5, rasterized=True)
        axes.axline((0, 0), slope=1, color="#888", linewidth=0.8)
        agreement = f", r = {np.corrcoef(x, y)[0, 1]:.3f}" if len(x) > 2 and x.std() and y.std() else ""
        axes.set(xlabel="data", ylabel="model", title=title + agreement)
    return figure


@_styled
def contacts(model: Model) -> Figure:
    """The contact map of `eq.bio.contacts`."""
    scores, (figure, (axes,)) = bio.contacts(model), _panels(1, 5.2, 4.4)
    figure.colorbar(axes.imshow(scores, "Blues", vmin=0), label="coupling strength")
    axes.set(xlabel="site", ylabel="site")
    return figure
