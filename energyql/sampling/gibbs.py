"""Exact Gibbs in plain torch: all units at once, colour by colour, or as one Gaussian."""

import torch
from torch import Tensor

from energyql.energy.gaussian import JointGaussian
from energyql.energy.state import State
from energyql.energy.target import Target
from energyql.sampling.kernel import Aux, Kernel


class Gibbs(Kernel):
    def step(self, target: Target, state: State, aux: Aux, generator: torch.Generator) -> State:
        for name in self.layers:
            scheme = target.layout.scheme(name)
            if scheme.order == "joint":
                feature = JointGaussian(target, state, [name]).features(None if target.greedy else generator)[name]
                value = state.unit(name).value(feature)
                mask = target.masks.get(name)
                state = state.replace({name: value if mask is None else torch.where(mask, value, state[name])})
            elif scheme.colours is None:
                state = _update(target, state, name, None, generator)
            else:
                colours = state.energy.constant(scheme, scheme.colours, state.like).view(1, *state[name].shape[1:])
                for colour in range(int(scheme.colours.max()) + 1):
                    state = _update(target, state, name, colours == colour, generator)
        return state


def _update(target: Target, state: State, name: str, sites: Tensor | None, generator: torch.Generator) -> State:
    conditional = target.conditional(state, name, sites)
    return state.replace({name: conditional.mode() if target.greedy else conditional.draw(generator)})
