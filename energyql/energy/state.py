"""The layers' values in some rows, with the parameters, and a memory of what was computed from them."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

if TYPE_CHECKING:
    from energyql.energy.graph import Energy
    from energyql.energy.units import Unit

Result = TypeVar("Result")


class State(Mapping[str, Tensor]):
    """Layer name to tensor [rows, shape]. Never changed in place: `replace` gives a new one.

    States derived from one another share a memory, so whatever depends only on layers that did not change is computed
    once. It lasts as long as they do, which is within one call: parameters may be edited between calls.
    """

    def __init__(self, energy: "Energy", params: Mapping[str, Tensor], like: Tensor) -> None:
        self.energy, self.params, self.rows = energy, params, 1
        # An empty tensor of the dtype and on the device that everything is computed in.
        self.like = like
        self._values: Mapping[str, Tensor] = {}
        self._probes: Mapping[str, Tensor] = {}
        self._memory: dict[Any, tuple[Sequence[Any], Any]] = {}
        # After `repeat`: the state that was repeated, and the layers that have not changed since.
        self._original: State | None = None
        self._repeated: frozenset[str] = frozenset()

    def __getitem__(self, name: str) -> Tensor:
        if name in self._probes:
            return self.unit(name).value(self._probes[name])
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def _but(self, **changes: Any) -> "State":
        state = object.__new__(State)
        state.__dict__.update(self.__dict__, **changes)
        return state

    def replace(self, values: Mapping[str, Tensor]) -> "State":
        probes = {name: probe for name, probe in self._probes.items() if name not in values}
        return self._but(
            _values={**self._values, **values}, _probes=probes, _repeated=self._repeated.difference(values)
        )

    def probe(self, features: Mapping[str, Tensor]) -> "State":
        """The state with some layers set to any real features: means, or a point to differentiate at."""
        return self._but(_probes={**self._probes, **features}, _repeated=self._repeated.difference(features))

    def with_rows(self, values: Mapping[str, Tensor], rows: int) -> "State":
        return self._but(_values=values, rows=rows, _probes={}, _original=None, _repeated=frozenset())

    def with_params(self, params: Mapping[str, Tensor]) -> "State":
        return self._but(params=params, _memory={}, _original=None)

    def select(self, index: Tensor) -> "State":
        return self.with_rows({name: value[index] for name, value in self._values.items()}, len(index))

    def repeat(self, times: int) -> "State":
        """Each row that many times in succession."""
        if times == 1:
            return self
        values = {name: repeat_rows(value, times) for name, value in self._values.items()}
        original = None if self._probes else self
        return self.with_rows(values, self.rows * times)._but(_original=original, _repeated=frozenset(values))

    def remember(self, key: Any, inputs: Sequence[Any], compute: Callable[[], Result]) -> Result:
        """The last result under that key, if it came from these very objects."""
        known = self._memory.get(key)
        if known is None or not all(map(operator.is_, known[0], inputs)):
            known = self._memory[key] = inputs, compute()
        result: Result = known[1]
        return result

    def given(self, key: Any, layers: Collection[str], compute: Callable[[], Result]) -> Result:
        """`remember`, for a function of those layers."""
        sources = [self._probes[name] if name in self._probes else self._values[name] for name in sorted(layers)]
        return self.remember(key, sources, compute)

    def rowwise(self, key: Any, layers: Collection[str], compute: Callable[["State"], Tensor]) -> Tensor:
        """`given`, for one result a row. Rows that only repeat others are not computed again."""
        original = self._original
        if original is None or not self._repeated.issuperset(layers):
            return self.given(key, layers, lambda: compute(self))

        def spread() -> Tensor:
            value = original.rowwise(key, layers, compute)
            return value if len(value) == 1 else repeat_rows(value, self.rows // original.rows)

        return self.given((key, self.rows), layers, spread)

    def unit(self, name: str) -> "Unit":
        total = self.energy.spec.layers[name].total
        return self.given(
            (name, "unit"), [total] if isinstance(total, str) else [], lambda: self.energy.unit(name, self)
        )

    def feature(self, name: str) -> Tensor:
        """The layer as couplings see it: one-hot if categorical, z if Gaussian."""
        if name in self._probes:
            return self._probes[name]
        return self.given((name, "feature"), [name], lambda: self.unit(name).feature(self._values[name]))


def repeat_rows(value: Tensor, times: int) -> Tensor:
    return value.expand(times, *value.shape[1:]) if len(value) == 1 else value.repeat_interleave(times, 0)


def row_sum(value: Tensor) -> Tensor:
    return value.flatten(1).sum(1) if value.dim() > 1 else value


def align(value: Tensor, like: Tensor) -> Tensor:
    """Add trailing axes, so that a value for each row or unit broadcasts against `like`."""
    return value.reshape(*value.shape, *[1] * (like.dim() - value.dim()))
