"""Stepping out of the caller's torch modes, which would change answers without a word.

Fields and gradient samplers come from autograd, which gives zeros in inference mode. Autocast would round the products
that Metropolis tests and normalisers rest on.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_plain_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run the function without inference mode or autocast. It tracks gradients only if the caller does."""

    @functools.wraps(function)
    def plain(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        casting = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        if not casting and not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        tracking = torch.is_grad_enabled()
        with contextlib.ExitStack() as modes:
            # Leaving inference mode turns gradients on.
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.set_grad_enabled(tracking))
            for kind in casting:
                modes.enter_context(torch.autocast(kind, enabled=False))
            return function(*args, **kwargs)

    return plain


def trackable(value: Tensor) -> Tensor:
    """Autograd refuses a tensor that was made in inference mode, but takes a copy that is made outside it."""
    return value.clone() if value.is_inference() else value
