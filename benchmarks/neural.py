"""Gradient samplers and neural training through the public API, beside torchebm and Pyro in the same run.

python benchmarks/neural.py [langevin] [contrastive] [hamiltonian]
"""

import copy
import itertools
import time

import numpy as np
import torch
from arviz_stats.base import array_stats
from common import compare, run_chosen
from torch import nn

import energyql as eq


def mlp(*sizes):
    stages = [part for pair in itertools.pairwise(sizes) for part in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*stages[:-1])


def convolutional():
    stages = [nn.Conv2d(1, 32, 4, 2, 1), nn.SiLU(), nn.Conv2d(32, 64, 4, 2, 1), nn.SiLU()]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(64 * 49, 1))


# The net, its input, the chains, and the steps in one turn.
NETS = {
    "2-64-64-1": (mlp(2, 64, 64, 1), [2], 256, 200),
    "10-128-128-1": (mlp(10, 128, 128, 1), [10], 100, 200),
    "784-512-512-1": (mlp(784, 512, 512, 1), [784], 128, 60),
    "conv 32-64": (convolutional(), [1, 28, 28], 64, 30),
}


def both(net, shape):
    """The same module as our model and as torchebm's."""
    from torchebm.core import BaseModel
    from torchebm.samplers import LangevinDynamics

    class Theirs(BaseModel):
        def __init__(self):
            super().__init__()
            self.net = copy.deepcopy(net)

        def forward(self, x):
            return self.net(x)[:, 0] + x.flatten(1).square().sum(1) / 2

    text = f"visible x: real{shape}\nnet f\nenergy f(x) + sum(x^2) / 2\nsample x with kernel=langevin"
    return eq.compile_string(text, plugins={"f": copy.deepcopy(net)}, seed=0), LangevinDynamics(Theirs(), 0.01)


def langevin():
    for name, (net, shape, chains, steps) in NETS.items():
        (ours, theirs), start = both(net, shape), torch.randn(chains, *shape)
        contenders = {
            "ours": lambda: ours.sample(chains, init=start, steps=steps),
            "torchebm": lambda: theirs.sample(x=start, n_steps=steps),
        }
        compare(f"Langevin step, {name}, {chains} chains", contenders, steps)


def contrastive():
    from torchebm.losses import ContrastiveDivergence

    for name, (net, shape, batch, updates) in NETS.items():
        for k in (1, 10):
            (ours, sampler), data = (
                both(net, shape),
                torch.randn(batch * (updates * (5 if updates > 100 else 3) // (1 + k // 10)), *shape),
            )
            loss, optimiser = (
                ContrastiveDivergence(sampler.model, sampler, k),
                torch.optim.Adam(sampler.model.parameters(), 1e-4),
            )

            def theirs():
                for rows in data.split(batch):
                    optimiser.zero_grad()
                    loss(rows)[0].backward()
                    optimiser.step()

            contenders = {
                "ours": lambda: ours.fit(data, method="cd", steps=k, epochs=1, batch_size=batch, lr=1e-4),
                "torchebm": theirs,
            }
            compare(f"CD-{k} update, {name}, batch {batch}", contenders, len(data) // batch)


def hamiltonian():
    """The least effective sample size of any coordinate, over the whole time, warm-up included."""
    from pyro.infer import MCMC, NUTS

    scales = np.logspace(-2, 2, 50)
    precision = np.linalg.inv(0.9 ** np.abs(np.subtract.outer(*[np.arange(50)] * 2)) * np.outer(scales, scales))
    matrix, softplus = torch.tensor(precision).float(), nn.functional.softplus
    targets = {
        "50-D Gaussian": ("const P\nvisible x: real[50]\nenergy x @ P @ x / 2", 50, lambda x: x @ matrix @ x / 2),
        "banana": (
            "visible x: real[2]\nenergy x[0]^2 / 8 + (x[1] - x[0]^2 / 2)^2 / 2",
            2,
            lambda x: x[0] ** 2 / 8 + (x[1] - x[0] ** 2 / 2) ** 2 / 2,
        ),
        "bounded": (
            "visible x: real(0, 1)[5]\nenergy -2 * sum(x)",
            5,
            lambda u: (2 * softplus(u) - u - 2 * u.sigmoid()).sum(),
        ),
    }
    for name, (text, size, potential) in targets.items():
        consts = {"P": precision} if "P" in text else {}

        def ours(kernel, **options):
            model = eq.compile_string(f"{text}\nsample x with kernel={kernel}", consts=consts, seed=0)
            return model.mcmc(**options)["x"]

        def pyros():
            start = {"x": torch.zeros(size)}
            run = MCMC(NUTS(potential_fn=lambda at: potential(at["x"])), 200, 150, start, disable_progbar=True)
            run.run()
            return run.get_samples()["x"].view(2, 100, size)

        rates = []
        ours("hmc", draws=2, warmup=2), ours("nuts", draws=2, warmup=2)
        for run in (lambda: ours("hmc", chains=256, draws=200), lambda: ours("nuts", chains=2, draws=300), pyros):
            began = time.perf_counter()
            draws = run()
            took = time.perf_counter() - began
            rates.append(array_stats.ess(draws.double().numpy(), chain_axis=0, draw_axis=1).min() / took)
        print(f"| ESS a second, {name} | HMC {rates[0]:.3g}; our NUTS {rates[1]:.3g} | Pyro {rates[2]:.3g} |")


if __name__ == "__main__":
    run_chosen({section.__name__: section for section in (langevin, contrastive, hamiltonian)})
