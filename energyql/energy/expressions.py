"""Expressions in torch. Every value has a leading axis of rows, of size 1 where it depends on no layer."""

import string
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from energyql.energy.state import State
from energyql.language.degree import whole_power
from energyql.language.expr import Expr, Shape

_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in ("neg", "add", "sub", "mul", "div", "exp", "log", "sqrt", "abs")},
    **{op: getattr(torch, op) for op in ("sin", "cos", "tanh", "sigmoid", "relu")},
    "softplus": lambda x: softplus(x),
    "silu": functional.silu,
}

# The labels of a vector times the transpose of a matrix.
_LINEAR = ((0,), (1, 0)), (1,)


def softplus(x: Tensor) -> Tensor:
    # torch's default threshold of 20 is off by 2e-9, which float64 sums can see.
    return functional.softplus(x, threshold=40)


def convolve(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    return (functional.conv1d if weight.dim() == 3 else functional.conv2d)(x, weight, stride=stride, padding=padding)


def convolve_back(x: Tensor, weight: Tensor, stride: int, padding: int, shape: Shape) -> Tensor:
    """The transpose of `convolve` on inputs of that shape."""
    spread = functional.conv_transpose1d if weight.dim() == 3 else functional.conv_transpose2d
    # A stride can leave the last few sites uncovered.
    extra = [(n + 2 * padding - k) % stride for n, k in zip(shape[1:], weight.shape[2:], strict=True)]
    return spread(x, weight, stride=stride, padding=padding, output_padding=extra)


def evaluate(x: Expr, state: State) -> Tensor:
    if x.op == "feature":
        return state.feature(x.data)
    if x.op == "const":
        return state.energy.constant(x, x.data, state.like)[None]
    return state.given(x, x.layers, lambda: _compute(x, state))


def _ranked(value: Tensor, rank: int) -> Tensor:
    return (
        value
        if value.dim() == rank + 1
        else value.reshape(len(value), *[1] * (rank + 1 - value.dim()), *value.shape[1:])
    )


def _compute(x: Expr, state: State) -> Tensor:
    if x.op == "param":
        return state.params[x.data][None]
    if x.op == "value":
        return state[x.data]
    if x.op == "add" and (stage := _stage(x, state)) is not None:
        return stage
    values = [evaluate(arg, state) for arg in x.args]
    first = values[0]
    if x.op in _ELEMENTWISE:
        return _ELEMENTWISE[x.op](*(_ranked(value, len(x.shape)) for value in values))
    match x.op:
        case "pow":
            power = whole_power(x)
            return _ranked(first, len(x.shape)) ** (_ranked(values[1], len(x.shape)) if power is None else power)
        case "sum":
            return first.sum([axis + 1 for axis in x.data])
        case "logsumexp":
            return first.logsumexp([axis + 1 for axis in x.data])
        case "reshape":
            return first.reshape(len(first), *x.shape)
        case "permute":
            return first.permute(0, *(axis + 1 for axis in x.data))
        case "broadcast":
            return _ranked(first, len(x.shape)).expand(len(first), *x.shape)
        case "take":
            index = state.energy.constant(x, x.data, state.like).reshape(-1)
            return first.reshape(len(first), -1).index_select(1, index).reshape(len(first), *x.shape)
        case "concat":
            rows = max(map(len, values))
            return torch.cat([value.expand(rows, *value.shape[1:]) for value in values], x.data + 1)
        case "scatter":
            index = state.energy.constant(x, x.data, state.like)
            summed = first.new_zeros(len(first), x.size).index_add(1, index, first.reshape(len(first), -1))
            return summed.reshape(len(first), *x.shape)
        case "conv":
            return convolve(first, values[1][0], *x.data)
        case "conv_back":
            return convolve_back(first, values[1][0], x.data[0], x.data[1], x.shape)
        case "call":
            return state.energy.plugins[x.data](values, state.like).reshape(-1, *x.shape)  # type: ignore[no-any-return]
        case "symmetric":
            unit = torch.arange(x.shape[0], device=first.device) // x.data
            return ((first + first.mT) / 2).masked_fill(unit[:, None] == unit, 0)
    return _einsum(x, values)


def _stage(x: Expr, state: State) -> Tensor | None:
    """A net's linear stage as one operation on its parameters, which is the fewest that autograd can track."""
    product, bias = x.args
    if product.op == "einsum" and product.data == _LINEAR and bias.op == product.args[1].op == "param":
        weight = product.args[1]
        if bias.shape == weight.shape[:1]:
            return functional.linear(
                evaluate(product.args[0], state), state.params[weight.data], state.params[bias.data]
            )
    return None


def _einsum(x: Expr, values: list[Tensor]) -> Tensor:
    inputs, output = x.data
    if len(values) == 2 and not x.args[1].layers and (inputs, output) == (((0,), (0, 1)), (1,)):
        return values[0] @ values[1][0]
    if len(values) == 2 and not x.args[1].layers and x.data == _LINEAR:
        return functional.linear(values[0], values[1].squeeze(0))
    if len(values) == 2 and not x.args[0].layers and (inputs, output) == (((0, 1), (1,)), (0,)):
        return values[1] @ values[0][0].T

    def spell(labels: tuple[int, ...], batched: bool) -> str:
        return "Z" * batched + "".join(string.ascii_lowercase[label] for label in labels)

    left = ",".join(spell(labels, bool(arg.layers)) for arg, labels in zip(x.args, inputs, strict=True))
    operands = [value if arg.layers else value[0] for arg, value in zip(x.args, values, strict=True)]
    result = torch.einsum(f"{left}->{spell(output, bool(x.layers))}", *operands)
    return result if x.layers else result[None]
