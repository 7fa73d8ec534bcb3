"""All that a model holds, and how it is moved, copied and saved. `Model` adds the queries and `fit`."""

import json
import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor, nn

from energyql import arguments, devices, ops
from energyql.energy.graph import Energy
from energyql.energy.proper import Properness
from energyql.energy.state import State
from energyql.errors import CheckpointError, EnergyQLError, InfinitePartitionError
from energyql.io import checkpoint as files
from energyql.io.checkpoint import prefixed, under
from energyql.io.files import PathLike, protect_inputs
from energyql.planning.plan import Plan
from energyql.torch_modes import in_plain_mode
from energyql.training.history import History
from energyql.training.keeper import Keeper

# In a `state_dict`, what training learned beside the parameters goes under this name.
_TRAINED = "trained"
# The hint that `fit` turned the model to float64, so that a model which takes on its parameters must be too.
NEEDS_FLOAT64 = "float64"


def _key(name: str) -> str:
    """torch allows no dot in a parameter's name, and a layer may be named like an attribute."""
    return f"/{name.replace('.', '/')}"


class EnergyModule(nn.Module):
    _like: Tensor

    def __init__(self, energy: Energy, device: torch.device, dtype: torch.dtype, seed: int | None) -> None:
        super().__init__()
        self.spec = energy.spec
        self.plan = Plan(energy.structure)
        self._energy = energy
        self._properness = Properness(energy)
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device=device), persistent=False)
        self._random = torch.Generator(device)
        self.seed(seed)
        self.weights = nn.ParameterDict()
        with torch.no_grad():
            for name, value in energy.initial_params(self._like, self._random).items():
                if self.spec.params[name].net in energy.plugins:
                    # A module's tensors move as `Module.to` would move them, and stay its own.
                    value.data = value.data.to(self._like)
                own = value if isinstance(value, nn.Parameter) else nn.Parameter(value, self.spec.params[name].learn)
                self.weights[_key(name)] = own
        self._training = Keeper(self.spec, self.params)
        self._column_order: list[str] = []
        # The model file, if there is one, which no output may replace.
        self._source_files: list[PathLike] = []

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

    def extra_repr(self) -> str:
        return "\n".join(f"{layer.role} {name}: {layer.units}" for name, layer in self.spec.layers.items())

    def seed(self, seed: int | None = None) -> None:
        """Restart the model's own generator, from that seed or at random."""
        self._random.manual_seed(self._random.seed() if seed is None else arguments.count("seed", seed, 0) % 2**64)

    def _generator(self) -> torch.Generator:
        if self._random.device != self.device:
            self._random = torch.Generator(self.device).manual_seed(ops.new_key(self._random))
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

    @in_plain_mode
    @torch.no_grad()
    def set_params(self, values: Mapping[str, Any]) -> None:
        """Set some parameters. If any name, shape or value is wrong, none is set."""
        for name, value in arguments.parameters(values, self.params).items():
            self.params[name].copy_(value)
            self._training.unset.pop(name, None)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        # Asked before torch tries the device, so that the reason is the same on every machine.
        for place in (*args, kwargs.get("device")):
            if isinstance(place, str | torch.device):
                devices.check_device(torch.device(place))
        return super().to(*args, **kwargs)

    @in_plain_mode
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `double` and `cuda` come down to, be they called on this module or on one that holds it."""
        wanted = fn(self._like)
        devices.check_device(wanted.device)
        devices.check_dtype(wanted.dtype)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._rejoin_plugins()
        return self

    def _rejoin_plugins(self) -> None:
        """A plugin's buffers are parameters here. Moving or copying them must not part the two."""
        for name, value in self.params.items():
            net = self.spec.params[name].net
            if net in self._energy.plugins:
                self._energy.plugins[net].tensors[name.removeprefix(f"{net}.")].data = value.data

    def __getstate__(self) -> dict[str, Any]:
        # A generator does not survive the way to a spawned process, but its state does.
        generator = str(self._random.device), self._random.get_state().numpy().tobytes()
        return {**super().__getstate__(), "_random": generator}  # type: ignore[no-untyped-call]

    @in_plain_mode
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        device, saved = state["_random"]
        self._random = torch.Generator(device)
        self._random.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))
        for name, value in self.params.items():
            if value.is_inference():
                self.weights[_key(name)] = nn.Parameter(value.detach().clone(), value.requires_grad)
        self._rejoin_plugins()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Only tensors go in, so that safetensors and `torch.load(weights_only=True)` take it."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        details = json.dumps({"history": self.history, "columns": self._column_order}).encode()
        tensors = prefixed("hints", self._energy.hints) | prefixed("learned", self._training.learned)
        if self.history or self._column_order:
            tensors["details"] = torch.frombuffer(bytearray(details), dtype=torch.uint8)
        copies = {name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}
        destination.update(prefixed(prefix + _TRAINED, copies))

    @in_plain_mode
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        trained = {name: value.clone() for name, value in under(prefix + _TRAINED, state_dict).items()}
        rest = {name: value for name, value in state_dict.items() if not name.startswith(f"{prefix}{_TRAINED}/")}
        if f"hints/{NEEDS_FLOAT64}" in trained:
            self.double()
        super()._load_from_state_dict(rest, prefix, *args)
        # A dict of bare parameters, such as their running average, leaves the rest as it is.
        if trained:
            details = json.loads(trained["details"].cpu().numpy().tobytes()) if "details" in trained else {}
            self._take_on({"history": [], "run": None} | details, trained)

    def _take_on(self, details: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
        """All that training left, but for the parameters."""
        self._training.restore(details, tensors)
        self._column_order = details.get("columns", [])
        # A model file may state the noise levels; every other hint comes from training.
        stated = {name: hint for name, hint in self._energy.hints.items() if name.startswith("levels/")}
        self._energy.hints = stated | under("hints", tensors)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically: the source, consts, parameters and training state."""
        protect_inputs(path, self._source_files, CheckpointError)
        details, tensors = self._training.saved()
        tensors |= prefixed("consts", {name: torch.tensor(value) for name, value in self.spec.consts.items()})
        tensors |= prefixed("params", dict(self.params)) | prefixed("hints", self._energy.hints)
        tensors[f"generator/{self._random.device.type}"] = self._random.get_state()
        details |= {"dtype": str(self.dtype).removeprefix("torch."), "columns": self._column_order}
        files.write(path, files.Checkpoint(self.spec.source, tensors, details))

    @in_plain_mode
    def restore(self, checkpoint: files.Checkpoint) -> None:
        """Take on a checkpoint's parameters and training state."""
        tensors = {name: value.to(self.device) for name, value in checkpoint.tensors.items()}
        if missing := set(self.params).difference(under("params", tensors)):
            raise EnergyQLError(f"the parameter '{min(missing)}' is missing")
        self.set_params(under("params", tensors))
        self._take_on(checkpoint.details, tensors)
        if (state := checkpoint.tensors.get(f"generator/{self.device.type}")) is not None:
            self._random.set_state(state)
