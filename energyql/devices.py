"""Which devices and dtypes a model can live on."""

import os

import torch

from energyql.errors import EnergyQLError

# What `device="auto"` means, if it is set.
DEVICE_VARIABLE = "ENERGYQL_DEVICE"


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.float64):
        raise EnergyQLError(f"dtype must be torch.float32 or torch.float64, not {dtype}")


def check_device(device: torch.device) -> None:
    if device.type == "mps":
        why = "it has no float64, in which normalisers and Metropolis tests are summed"
        raise EnergyQLError(f"cannot use the device 'mps': {why}; use device=\"cpu\"")


def resolve(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = os.environ.get(DEVICE_VARIABLE) or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        check_device(torch.device(name))
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise EnergyQLError(f"cannot use the device '{name}': {str(error).splitlines()[0][:200]}") from None
