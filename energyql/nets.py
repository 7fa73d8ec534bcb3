"""Nets that Python supplies: a torch module, or a trained model that stands for its free energy."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from energyql.energy.graph import Energy
from energyql.energy.target import conditioned
from energyql.evaluation import exact
from energyql.language import expr, nets
from energyql.language.expr import Expr, Shape, ShapeError, show

_ACTIVATIONS = {nn.SiLU: "silu", nn.ReLU: "relu", nn.Tanh: "tanh", nn.Sigmoid: "sigmoid"}
# log2 of how many hidden states a free energy may list.
_MOST_LISTED = 12


class Net:
    """Called with its arguments and then its tensors, each with a leading axis of rows."""

    def __init__(self, name: str, tensors: dict[str, Tensor]) -> None:
        self.name = name
        self.tensors = tensors
        # Any parameter may learn. Its `requires_grad` at the time of a fit says whether it does.
        self.learns = {short: (tuple(x.shape), isinstance(x, nn.Parameter)) for short, x in tensors.items()}

    def after_update(self) -> None:
        """Bring up to date whatever follows from the parameters."""

    def compute(self, args: list[Tensor], tensors: dict[str, Tensor], like: Tensor) -> Tensor:
        raise NotImplementedError

    def unfold(self, params: Mapping[str, Expr], args: Sequence[Expr]) -> dict[str, Expr]:
        raise NotImplementedError

    def __call__(self, values: list[Tensor], like: Tensor) -> Tensor:
        count = len(values) - len(self.tensors)
        rows = max(map(len, values))
        args = [value.expand(rows, *value.shape[1:]).contiguous() for value in values[:count]]
        return self.compute(args, {short: v[0] for short, v in zip(self.tensors, values[count:], strict=True)}, like)

    def call(self, params: Mapping[str, Expr], args: Sequence[Expr], shape: Shape) -> dict[str, Expr]:
        return {"": expr.node("call", [*args, *params.values()], shape, self.name)}


class TorchNet(Net):
    """Shares the module's parameters, and runs it as in evaluation: a row's energy may not depend on its batch."""

    def __init__(self, name: str, module: nn.Module) -> None:
        if any(value.is_inference() for value in (*module.parameters(), *module.buffers())):
            # Autograd cannot pass through tensors that were made in inference mode, and nothing can train them.
            module = copy.deepcopy(module)
        everything = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        super().__init__(name, {short: value for short, value in everything.items() if value.is_floating_point()})
        # Buffers of integers or booleans, such as indices and masks.
        self.fixed = {short: value for short, value in everything.items() if short not in self.tensors}
        shared = {id(value): value for value in everything.values()}
        # Hooks leave the weights that they computed as attributes, which cannot be copied while they have a graph.
        computed = (value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor))
        self.module = copy.deepcopy(module, {id(value): value.detach() for value in computed} | shared).eval()

    def compute(self, args: list[Tensor], tensors: dict[str, Tensor], like: Tensor) -> Tensor:
        self.fixed = {short: value.to(like.device) for short, value in self.fixed.items()}
        result: Tensor = torch.func.functional_call(self.module, tensors | self.fixed, tuple(args))
        return result

    @torch.no_grad()
    def after_update(self) -> None:
        """Spectral normalisation takes a step of power iteration in each training pass, and evaluation takes none."""
        for part in self.module.modules():
            if isinstance(part, ParametrizationList):
                part.train()()
                part.eval()
            for hook in part._forward_pre_hooks.values():
                if isinstance(hook, SpectralNorm):
                    hook.compute_weight(part, do_power_iteration=True)

    def unfold(self, params: Mapping[str, Expr], args: Sequence[Expr]) -> dict[str, Expr]:
        like = next(iter(self.tensors.values()), torch.empty(0)).detach()
        points = [torch.rand(3, *x.shape, generator=torch.Generator().manual_seed(0)).to(like) for x in args]
        try:
            with torch.no_grad(), torch.random.fork_rng([like.device] if like.is_cuda else []):
                together, alone = self.module(*points), self.module(*(point[:2] for point in points))
        except Exception as error:
            shapes = ", ".join(f"a batch of shape {show(x.shape)}" for x in args)
            raise ShapeError(f"the module '{self.name}' cannot take {shapes}: {error}") from None
        if not isinstance(together, Tensor) or together.shape[:1] != (3,):
            raise ShapeError(f"the module '{self.name}' must return one tensor, with a row for each example")
        if not torch.allclose(together[:2], alone, 1e-3, 1e-4, equal_nan=True):
            raise ShapeError(f"the module '{self.name}' is no energy: a row's value is random, or depends on its batch")
        return (len(args) == 1 and self._stages(params, args[0])) or self.call(params, args, tuple(together.shape[1:]))

    def _stages(self, params: Mapping[str, Expr], x: Expr) -> dict[str, Expr]:
        """A plain Sequential as expressions, which the planner and the tuned kernels can read; else nothing."""
        hooked = any(part._forward_hooks or part._forward_pre_hooks for part in self.module.modules())
        if type(self.module) is not nn.Sequential or hooked or len(self.module.state_dict()) != len(params):
            return {}
        found = {}
        for short, stage in self.module._modules.items():
            if not (after := _stage(stage, x, params.get(f"{short}.weight"), params.get(f"{short}.bias"))):
                return {}
            x = found[short] = after
        return found | {"": x}


def _stage(stage: Any, x: Expr, weight: Expr | None, bias: Expr | None) -> Expr | None:
    kind = type(stage)
    if kind in _ACTIVATIONS:
        return expr.apply(_ACTIVATIONS[kind], x)
    if kind is nn.Softplus and stage.beta == 1:
        return expr.apply("softplus", x)
    if kind is nn.LeakyReLU:
        above = expr.scale(expr.apply("relu", x), 1 - stage.negative_slope)
        return expr.apply("add", above, expr.scale(x, stage.negative_slope))
    if kind in (nn.Identity, nn.Dropout):
        return x
    if kind is nn.Flatten and (stage.start_dim, stage.end_dim) == (1, -1):
        return expr.reshape(x, [-1])
    if kind is nn.Linear and weight and x.shape:
        return nets.linear(x, weight, bias)
    if kind in (nn.Conv1d, nn.Conv2d) and weight and len(x.shape) + 1 == len(weight.shape):
        even = isinstance(stage.padding, tuple) and len({*stage.stride}) == len({*stage.padding}) == 1
        if even and {stage.groups, *stage.dilation} == {1} and stage.padding_mode == "zeros":
            return nets.convolution(x, weight, bias, stage.stride[0], stage.padding[0])
    return None


class FrozenModel(Net):
    """Takes the model's visible and input layers in order, as terms see them. It keeps a copy of the parameters."""

    def __init__(self, name: str, energy: Energy, params: Mapping[str, Tensor]) -> None:
        super().__init__(name, {short: value.detach().clone() for short, value in params.items()})
        self.energy, self.layers = energy, [energy.spec.layers[n] for n in energy.spec.named("visible", "input")]

    def compute(self, args: list[Tensor], tensors: dict[str, Tensor], like: Tensor) -> Tensor:
        state = self.energy.state(tensors, like).with_rows({}, len(args[0]))
        given = {n.name: arg.reshape(len(arg), *n.feature_shape) for n, arg in zip(self.layers, args, strict=True)}
        target, state = conditioned(state.replace(given), {})
        state = state.probe({n.name: given[n.name] for n in self.layers if n.categorical})
        plan = target.layout.elimination()
        assert plan
        return -exact.summed_out(target, state, plan)[0].to(like.dtype)

    def unfold(self, params: Mapping[str, Expr], args: Sequence[Expr]) -> dict[str, Expr]:
        if [x.size for x in args] != [layer.feature.size for layer in self.layers]:
            wanted = ", ".join(f"{layer.name}{show(layer.feature_shape)}" for layer in self.layers)
            raise ShapeError(f"the model '{self.name}' takes {wanted}")
        plan = self.energy.structure.layout(self.energy.spec.named("hidden")).elimination()
        if plan is None or plan.log_states > _MOST_LISTED:
            raise ShapeError(f"the hidden layers of '{self.name}' cannot be summed out, so it has no free energy")
        return self.call(params, args, ())
