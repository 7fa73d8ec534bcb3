"""One self-contained HTML page about a trained model."""

import base64
import warnings
from collections.abc import Callable
from html import escape
from typing import Any

from energyql import html, plot
from energyql.errors import EnergyQLError
from energyql.io.binding import bind
from energyql.io.readers import read_data
from energyql.io.scales import as_states
from energyql.model import Model
from energyql.torch_modes import in_plain_mode

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ddd } img { max-width: 100% } .note { color: #8a5a00 }
pre { background: #f6f6f4; padding: 0.8rem; font-size: 0.85em; white-space: pre-wrap } div.wide { overflow-x: auto }
table { border-collapse: collapse; margin: 0.8rem 0; font-size: 0.9em }
td, th { padding: 0.2rem 0.9rem 0.2rem 0; border-bottom: 1px solid #e8e8e8; vertical-align: top }
"""
# Rows drawn, for small models and for ones of more features than the second number.
_DRAWS, _LARGE, _FEWER_DRAWS = 2000, 500, 400
_SWEEPS = 300


def _picture(figure: plot.Figure, about: str) -> str:
    return f'<img alt="{escape(about)}" src="data:image/png;base64,{base64.b64encode(figure._repr_png_()).decode()}">'


def _section(title: str, make: Callable[[], str], optional: bool = False) -> str:
    """What does not apply to the model is left out if it is `optional`, and else explained."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            body = make()
        except EnergyQLError as error:
            if optional:
                return ""
            body = f'<p class="note">{escape(str(error))}</p>'
    notes = dict.fromkeys(str(found.message) for found in caught if found.category.__module__.startswith("energyql"))
    return f"<h2>{escape(title)}</h2>{body}" + "".join(f'<p class="note">{escape(note)}</p>' for note in notes)


@in_plain_mode
def report(model: Model, data: Any, title: str = "EnergyQL report") -> str:
    spec, data = model.spec, read_data(data, model.spec)
    rows, drawn = bind(data, model._base()), dict[str, Any]()
    count = _DRAWS if sum(layer.feature.size for layer in spec.layers.values()) < _LARGE else _FEWER_DRAWS
    seen = plot._observed(model, data)[0]
    given = {name: seen[name][:count] for name in spec.named("input") if name in spec.observed}

    def likelihood() -> str:
        found = model.log_likelihood(data, effort=8)
        return f"<p><strong>{escape(str(found))}</strong> nats a row, over {len(rows):,} rows.</p>"

    def samples() -> str:
        drawn["all"] = model.sample(min(count, len(rows)) if given else count, given=as_states(given))
        body = _picture(plot.samples(model, drawn["all"], data), "samples of the model")
        if any(layer.columns or layer.labels for layer in spec.layers.values()):
            frame = drawn["all"].to_frame().head(8).iloc[:, :24]
            cells = [[f"{c:.5g}" if isinstance(c, float) else c for c in row] for row in frame.itertuples(index=False)]
            body += f'<div class="wide">{html.table(list(frame), cells)}</div>'
        return body

    def mixing() -> str:
        trace = model.mcmc(draws=_SWEEPS, given=as_states({name: value[:1] for name, value in given.items()}))
        return _picture(plot.mixing(trace), "four chains") + f"<pre>{escape(str(trace.summary()))}</pre>"

    def training() -> str:
        scored = any("train" in record for record in model.history)
        curve = _picture(plot.learning(model), "learning curves") if scored else ""
        return f"{curve}<pre>{escape(str(model.history)) if model.history else 'This model was not trained.'}</pre>"

    long = any(spec.layers[name].categorical and spec.layers[name].size > 4 for name in spec.observed)
    sections = [
        _section("Log-likelihood", likelihood),
        _section("Model", lambda: _picture(plot.graph(model), "the layers") + f"<pre>{escape(spec.source)}</pre>"),
        _section("Plan", model.plan._repr_html_),
        _section("Training", training),
        _section("Samples", samples),
        _section("Data against model", lambda: _picture(plot.moments(model, data, drawn.get("all")), "moments")),
        _section("Weights", lambda: _picture(plot.filters(model), "weights"), optional=True),
        _section("Contacts", lambda: _picture(plot.contacts(model), "contact map"), optional=True) if long else "",
        # NUTS on a large net would take far longer than all the rest.
        "" if model._energy.structure.layout(spec.modelled).neural else _section("Mixing", mixing),
    ]
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{escape(title)}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_STYLE}</style></head>'
        f"<body><h1>{escape(title)}</h1>\n" + "\n".join(sections) + "\n</body></html>\n"
    )
