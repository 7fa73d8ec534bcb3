"""From a file, a string or a checkpoint to a Model."""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch

from energyql import devices, memory
from energyql.energy.graph import Energy
from energyql.energy.proper import Properness
from energyql.energy.units import Unit
from energyql.errors import CheckpointError, CompileError, EnergyQLError
from energyql.io import checkpoint
from energyql.io.arrays import unmasked
from energyql.io.files import PathLike
from energyql.language.check import check
from energyql.language.sources import read_model
from energyql.model import Model
from energyql.nets import FrozenModel, Net, TorchNet
from energyql.planning.layout import Structure
from energyql.sampling.kernel import Kernel
from energyql.torch_modes import in_plain_mode

Plugins = Mapping[str, type[Unit] | type[Kernel] | torch.nn.Module]


def _energy(text: str, filename: str, consts: Mapping[str, Any] | None, plugins: Plugins | None) -> Energy:
    units, kernels, nets = {}, {}, dict[str, Net]()
    for name, plugin in (plugins or {}).items():
        if isinstance(plugin, Model):
            nets[name] = FrozenModel(name, plugin._energy, plugin.params)
        elif isinstance(plugin, torch.nn.Module):
            nets[name] = TorchNet(name, plugin)
        elif isinstance(plugin, type) and issubclass(plugin, Unit):
            units[name] = plugin
        elif isinstance(plugin, type) and issubclass(plugin, Kernel):
            kernels[name] = plugin
        else:
            kinds = "a torch module, a trained model, or a subclass of energyql.Unit or energyql.Kernel"
            raise EnergyQLError(f"the plugin '{name}' must be {kinds}")
    given = {name: unmasked(value) for name, value in (consts or {}).items()}
    values = {k: v.detach().cpu().numpy() if isinstance(v, torch.Tensor) else v for k, v in given.items()}
    spec = check(text, filename, values, {name: unit.kind for name, unit in units.items()}, kernels, nets)
    return Energy(Structure(spec), units | kernels | nets)


def _model(energy: Energy, device: torch.device, dtype: torch.dtype, seed: int | None) -> Model:
    spec = energy.spec
    sizes = {param.place: 0 for param in spec.params.values()} | {
        layer.place: layer.feature.size for layer in spec.layers.values()
    }
    for param in spec.params.values():
        sizes[param.place] += math.prod(param.shape)
    # Starting values are made through one temporary copy.
    if found := memory.shortage(2 * sum(sizes.values()), torch.empty(0, dtype=dtype, device=device)):
        raise spec.error((max(sizes, key=sizes.__getitem__), f"the model {found}; this is its largest part"))
    return Model(energy, device, dtype, seed)


@in_plain_mode
def compile_string(
    text: str,
    *,
    consts: Mapping[str, Any] | None = None,
    plugins: Plugins | None = None,
    device: str | torch.device = "auto",
    dtype: torch.dtype = torch.float32,
    seed: int | None = None,
    filename: str = "<string>",
) -> Model:
    """Compile the text of a model. `plugins` names the user's own nets, units and kernels."""
    devices.check_dtype(dtype)
    energy = _energy(text, filename, consts, plugins)
    model = _model(energy, devices.resolve(device), dtype, seed)
    with torch.no_grad():
        found = Properness(energy).violation(
            energy.state(model.params, torch.empty(0, dtype=dtype, device=model.device))
        )
    if found:
        raise energy.spec.error((found[0].place, found[1]))
    return model


def compile(
    path: PathLike,
    *,
    consts: Mapping[str, Any] | None = None,
    plugins: Plugins | None = None,
    device: str | torch.device = "auto",
    dtype: torch.dtype = torch.float32,
    seed: int | None = None,
) -> Model:
    """Compile a `.eqm` file, or the bundled model of that bare name."""
    text, filename = read_model(path)
    model = compile_string(
        text, consts=consts, plugins=plugins, device=device, dtype=dtype, seed=seed, filename=filename
    )
    model._source_files.append(os.path.abspath(path))
    return model


@in_plain_mode
def load(path: PathLike, *, plugins: Plugins | None = None, device: str | torch.device = "auto") -> Model:
    """A saved model, ready to sample or to train on."""
    saved, where = checkpoint.read(path), devices.resolve(device)
    try:
        energy = _energy(saved.source, str(path), checkpoint.under("consts", saved.tensors), plugins)
        model = _model(
            energy, where, {"float32": torch.float32, "float64": torch.float64}[saved.details["dtype"]], None
        )
        model.restore(saved)
    except CompileError as error:
        raise CheckpointError(
            f"the model in '{path}' does not compile; if it has plugins, pass them to load\n{error}"
        ) from None
    except (EnergyQLError, KeyError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"'{path}' is damaged: {error}") from None
    return model
