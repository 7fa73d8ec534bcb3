"""Which columns of a table fill which layers."""

import numpy as np

from energyql.errors import DataError, suggest
from energyql.io.scales import unit_ends
from energyql.io.table import Table
from energyql.language.spec import Layer, Spec


def column_names(layer: Layer) -> tuple[str, ...]:
    if layer.columns or layer.size == 1:
        return layer.columns or (layer.name,)
    return tuple(f"{layer.name}_{unit}" for unit in range(layer.size))


def places(table: Table, spec: Spec, complete: bool) -> dict[str, list[int | None]]:
    """For each layer that the table holds, each unit's column. Unless it must be `complete`, some may be absent."""
    layers = [spec.layers[name] for name in spec.observed]
    found = {layer.name: [table.find(name) for name in column_names(layer)] for layer in layers}
    found = {name: own for name, own in found.items() if any(place is not None for place in own)}
    # A layer that names no columns takes those that are left, if they are as many as its units.
    unnamed = [layer for layer in layers if layer.name not in found and not layer.columns]
    taken = {place for own in found.values() for place in own}
    left: list[int | None] = [place for place in table.own if place not in taken and table.names[place]]
    fitting = [layer for layer in unnamed if layer.size == len(left) and (layer.size > 1 or len(layers) == 1)]
    if len(fitting) == 1:
        found[fitting[0].name] = left
    for layer in layers:
        own = found.get(layer.name, [None])
        if None in own and (not found or (complete and (layer.name in found or layer.role == "visible"))):
            name = column_names(layer)[own.index(None)]
            if layer.size > 1 and not layer.columns:
                fix = f"the table has {len(left)} to spare; name them with columns=[...]"
                raise DataError(f"layer '{layer.name}' needs {layer.size} columns, and {fix}")
            raise DataError(f"the table has no column '{name}' for layer '{layer.name}'{suggest(name, table.names)}")
    return found


def cells_of(table: Table, place: int | None, layer: Layer) -> np.ndarray:
    if place is None:
        return np.full(len(table), np.nan)
    if layer.labels:
        return table.codes(place, layer.labels)
    two_state = layer.unit in ("binary", "spin")
    return table.numbers(place, (layer.range or unit_ends(layer)) if two_state else None)


def from_table(table: Table, spec: Spec, complete: bool) -> dict[str, np.ndarray]:
    return {
        name: np.stack([cells_of(table, place, spec.layers[name]) for place in own], 1)
        for name, own in places(table, spec, complete).items()
    }


def order_in(table: Table, spec: Spec) -> list[str]:
    """The model's columns, in the order of the table's."""
    found = places(table, spec, False).items()
    pairs = [pair for name, own in found for pair in zip(own, column_names(spec.layers[name]), strict=True)]
    return [name for place, name in sorted(pairs, key=lambda pair: pair[0] or 0) if place is not None]
