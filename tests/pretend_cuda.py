"""A CUDA device for machines that have none: it computes on the CPU, and enforces torch's rules on devices.

A tensor is "on the device" if its storage is in a set. Every torch call passes through `PretendCuda`, which says where
the result lies and fails where real CUDA would.
"""

import types
import weakref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from energyql.ops import graphs

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
_RealGenerator = torch.Generator
_STORAGES = weakref.WeakSet()

# These read only the shapes or types of their other arguments, or take tensors from anywhere.
_ANY_DEVICE = {"view_as", "expand_as", "reshape_as", "copy_", "backward", "_has_compatible_shallow_copy_type"}
# Most operations take a CPU tensor of one number beside tensors on the device. These do not.
_NO_HOST_SCALARS = {"cat", "stack", "equal", "allclose", "matmul", "__matmul__", "masked_fill", "masked_fill_"}


class DeviceRuleError(BaseException):
    """Not an Exception, so that no fallback in the package can swallow it."""


def require(holds, rule):
    if not holds:
        raise DeviceRuleError(rule)


def on_device(tensor):
    return tensor.layout == torch.strided and tensor.untyped_storage() in _STORAGES


def leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in leaves(part)]
    return [value]


def tensors_in(value):
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def placed(result, there):
    for tensor in tensors_in(result) if there else ():
        _STORAGES.add(tensor.untyped_storage())
    return result


def moved(tensor, there):
    return tensor if on_device(tensor) == there else placed(tensor.clone(), there)


def is_cuda(device):
    return torch.device(device).type == "cuda"


class Generator(_RealGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.place = CUDA if is_cuda(device) else CPU

    @property
    def device(self):
        return self.place


def _attribute(getter, tensor):
    name = getter.__self__.__name__
    there = on_device(tensor)
    answers = {"device": CUDA if there else CPU, "is_cuda": there, "is_cpu": not there}
    return answers[name] if name in answers else placed(getter(tensor), there)


def _transfer(name, tensor, targets):
    there = on_device(tensor) if name in ("to", "type_as") else name == "cuda"
    dtype = tensor.dtype
    for target in targets:
        if isinstance(target, Tensor):
            there, dtype = on_device(target), target.dtype
        elif isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, str | torch.device):
            there = is_cuda(target)
    converted = placed(tensor.to(dtype), on_device(tensor))
    return moved(converted, there)


def _check_indexing(tensor, index, value=None):
    indices = [part for part in tensors_in(index) if part.dim() or part.dtype == torch.bool]
    require(on_device(tensor) or not any(map(on_device, indices)), "a CPU tensor is indexed by one on the device")
    if indices and isinstance(value, Tensor) and value.dim():
        require(on_device(value) == on_device(tensor), "indexed cells are set from another device")


def _check_operands(name, tensors):
    hosts = [tensor for tensor in tensors if not on_device(tensor)]
    require(not any(host.dim() or name in _NO_HOST_SCALARS for host in hosts), f"{name} mixes devices")
    in_place = name.endswith("_") and not name.endswith("__")
    require(not in_place or on_device(tensors[0]), f"{name} writes from the device to the CPU")
    require(name not in ("numpy", "__array__"), "NumPy is handed a tensor on the device")
    products = ("matmul", "__matmul__", "einsum", "linear")
    require(name not in products or tensors[0].is_floating_point(), "CUDA has no products of integers")


class PretendCuda(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return _attribute(function, args[0])
        if name in ("__set__", "_parse_to"):
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            result = _transfer(name, args[0], [*args[1:], *kwargs.values()])
            return placed(result.clone(), on_device(result)) if kwargs.get("copy") else result
        arguments = leaves([args, list(kwargs.values())])
        tensors = tensors_in(arguments)
        there = any(map(on_device, tensors))
        if kwargs.get("device") is not None:
            there = is_cuda(kwargs["device"])
            kwargs["device"] = CPU
        elif name in ("__getitem__", "__setitem__"):
            _check_indexing(*args)
            there = on_device(args[0])
        elif name in _ANY_DEVICE or name.startswith("new_"):
            there = on_device(tensors[0])
        elif there and name != "grad":
            _check_operands(name, tensors)
        for generator in (argument for argument in arguments if isinstance(argument, _RealGenerator)):
            require((generator.device == CUDA) == there, f"{name} has its generator on another device")
        result = function(*args, **kwargs)
        # These may return the very memory that they were given.
        shares = name in ("as_tensor", "asarray")
        return moved(result, there) if shares else placed(result, there)


def install(monkeypatch):
    """Make torch see a GPU. Returns the mode to run under, and a list that gains each step that is recorded."""
    recorded, capturing = [], []

    def record(step, generator):
        require(not capturing, "a graph is captured inside another")
        capturing.append(step)
        try:
            step()
        finally:
            capturing.pop()
        recorded.append(step)
        return step

    real_waits, real_fork = graphs.Waits, torch.random.fork_rng
    monkeypatch.setenv("ENERGYQL_DEVICE", "cuda")
    monkeypatch.setattr(torch, "Generator", Generator)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(total_memory=2**36))
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: real_fork([]))
    monkeypatch.setattr(graphs, "record", record)
    # Below this mode, every tensor shows where it really is.
    monkeypatch.setattr(graphs, "Waits", lambda device: real_waits(CPU))
    return PretendCuda(), recorded
