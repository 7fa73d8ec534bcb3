"""Models and plans as HTML, for notebooks and reports. All that a user wrote goes through `escape`."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from energyql.language.spec import Spec


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return (
            "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(str(cell))}</{tag}>' for cell in cells) + "</tr>"
        )

    return (
        f"<table><thead>{line('th', header)}</thead><tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"
    )


def plan_tables(plan: Mapping[str, Any]) -> str:
    blocks = [(", ".join(block["layers"]), block["kernel"], block["reason"]) for block in plan["blocks"]]
    stages = [(", ".join(stage["layers"]), stage["method"], stage["reason"]) for stage in plan["stages"]]
    tables = table(("sampling", "kernel", "why"), blocks) + table(("training", "method", "why"), stages)
    return f"{tables}<p>log Z: {escape(plan['log_partition'])}</p>"


def model_summary(spec: Spec, plan: Any) -> str:
    layers = [
        (layer.name, layer.role, layer.units, ", ".join(layer.columns[:12]) + " ..." * (len(layer.columns) > 12))
        for layer in spec.layers.values()
        if "." not in layer.name
    ]
    return table(("layer", "role", "units", "columns"), layers) + plan_tables(plan.to_dict())
