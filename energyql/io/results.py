"""What `sample` and `infer` return, and turning it back into the user's table."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from energyql.errors import EnergyQLError
from energyql.extras import require
from energyql.io import columns, scales
from energyql.io.alignments import Alignment
from energyql.io.filling import Gaps, in_data_scale, typed_labels, with_guesses
from energyql.io.table import Table
from energyql.language.spec import Spec


class Layers(dict[str, Tensor]):
    """Layer name to tensor."""

    def __init__(
        self,
        values: Mapping[str, Tensor],
        spec: Spec,
        data: Any = None,
        asked: Collection[str] | None = (),
        order: Sequence[str] = (),
        source: object = None,
    ) -> None:
        """`data` is what was inferred from: a table, or a function that gives the cells of each layer.

        `asked` has the layers that were named, and is None if only some cells were. `order` has the columns as the
        training data had them. `source` is the file that the data came from, which must not be written over.
        """
        super().__init__(values)
        self._spec = spec
        self._data = data
        self._asked = asked
        self._order = order
        self.source = source
        # The sequences that were filled in, if the data were an alignment's file.
        self.alignment: Alignment | None = None

    def __reduce__(self) -> Any:
        # A saved copy holds the tensors, and neither the model nor the data.
        return dict, (dict(self),)

    @property
    def table(self) -> Table | None:
        """The table that was filled in, if it was one."""
        return self._data if isinstance(self._data, Table) else None

    def states(self, name: str) -> np.ndarray:
        """[rows, units]. Probabilities of categories become the likeliest category."""
        layer = self._spec.layers.get(name)
        value = (scales.drawn_as_states(self[name], layer) if layer else self[name]).detach().cpu()
        value = value.argmax(-1) if layer and layer.categorical and value.is_floating_point() else value
        return value.reshape(len(value), -1).numpy()

    def _shown(self) -> list[str]:
        """In the model's order, with lets last."""
        if self._asked is None:
            raise EnergyQLError("chosen cells make no table; call infer without cells=")
        shown = [name for name in self if name in self._spec.observed or name in self._asked]
        shown = shown or ([] if self.table else list(self))
        return sorted(shown, key=[*self._spec.layers, *shown].index)

    def gaps(self) -> list[Gaps]:
        """One for each modelled column of the table."""
        assert self.table
        found = []
        for name, places in columns.places(self.table, self._spec, False).items():
            layer = self._spec.layers[name]
            guesses = in_data_scale(self.states(name), layer).T if name in self else [None] * layer.size
            pairs = zip(places, guesses, strict=True)
            found += [
                Gaps(self.table, place, layer, guess)
                for place, guess in pairs
                if place is not None and place in self.table.own
            ]
        return found

    def _columns(self, name: str, present: np.ndarray | None) -> dict[str, np.ndarray]:
        """`present` has the cells that the data gave, which stand as they are."""
        layer = self._spec.layers.get(name)
        if layer is None or (layer.role == "hidden" and self[name].is_floating_point()):
            values = self[name].detach().cpu().reshape(len(self[name]), -1).numpy()
            return {f"{name}_{unit}" if values.shape[1] > 1 else name: cells for unit, cells in enumerate(values.T)}
        if name in self:
            values = in_data_scale(self.states(name), layer)
            values = values if present is None else with_guesses(present, values, layer)
        else:
            assert present is not None
            values = with_guesses(present, present, layer)
        values = typed_labels(layer.labels)[values] if layer.labels else values
        return dict(zip(columns.column_names(layer), values.T, strict=True))

    def _probabilities(self, name: str) -> dict[str, np.ndarray]:
        layer = self._spec.layers.get(name)
        if not (layer and layer.categorical and name in self._spec.observed and self[name].is_floating_point()):
            return {}
        labels = layer.labels or range(layer.width)
        titles = [f"P({column}={label})" for column in columns.column_names(layer) for label in labels]
        return dict(zip(titles, self[name].detach().cpu().flatten(1).numpy().T, strict=True))

    def added_columns(self, probabilities: bool = False) -> dict[str, Any]:
        """Those that the table, if there is one, does not have."""
        places = columns.places(self.table, self._spec, False) if self.table else {}
        present = self._data() if callable(self._data) else {}
        # Whole arrays go back into a frame only if the model says what their columns are.
        named = any(layer.columns or layer.labels for layer in self._spec.layers.values())
        beside = [n for n in self._spec.observed if named and n in present and n not in self]
        beside = [name for name in beside if not np.isnan(present[name]).any()]
        added: dict[str, Any] = {}
        for name in [*beside, *self._shown()]:
            own = self._columns(name, present.get(name))
            pairs = zip(own.items(), places.get(name, [None] * len(own)), strict=True)
            added |= {column: cells for (column, cells), place in pairs if place is None}
            added |= self._probabilities(name) if probabilities and name in self else {}
        return {name: added[name] for name in self._order if name in added} | added

    def to_frame(self, probabilities: bool = False) -> Any:
        """A pandas frame with the table's columns, labels and observed cells, and the likeliest label where one was
        missing. Hidden layers are in it if they were asked for by name, or if there is nothing else to show.

        With `probabilities`, each inferred categorical column is followed by one for each of its labels.
        """
        pandas = require("pandas", "to_frame")
        added = pandas.DataFrame(self.added_columns(probabilities))
        if self.table is None:
            return added
        frame = self.table.frame.iloc[:, : len(self.table.own)].copy()
        for gaps in self.gaps():
            frame.isetitem(gaps.place, gaps.as_values().array)
        return pandas.concat([frame, added.set_axis(frame.index)], axis=1) if added.shape[1] else frame
