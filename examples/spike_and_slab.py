"""A unit of your own: spike-and-slab, which is exactly zero or else Gaussian."""

import math

import torch

import energyql as eq


class SpikeAndSlab(eq.Unit):
    """The energy is 0 at x = 0, and precision x^2 / 2 - bias x - spike anywhere else."""

    kind = eq.UnitKind(parameters=("bias", "log_precision", "spike"), discrete=False)

    def natural(self):
        return self.params["bias"], self.params["log_precision"].exp(), self.params["spike"]

    def statistics(self, x):
        return x, -x.square() / 2, (x != 0).to(x.dtype)

    def log_odds(self, natural):
        """Of the slab against the spike."""
        linear, precision, spike = natural
        return spike + (linear.square() / precision + (2 * math.pi / precision).log()) / 2

    def log_normaliser(self, natural):
        return torch.nn.functional.softplus(self.log_odds(natural))

    def draw(self, natural, generator):
        linear, precision, _ = natural
        on = torch.bernoulli(self.log_odds(natural).sigmoid(), generator=generator)
        return on * torch.normal(linear / precision, precision.rsqrt().expand_as(linear), generator=generator)


MODEL = """
visible v: binary[8, 8] with range=[0, 16]
hidden h: spike_slab[12]
param h.spike with init=-3
couple v -- h
"""

if __name__ == "__main__":
    from sklearn.datasets import load_digits

    digits = load_digits().data
    model = eq.compile_string(MODEL, plugins={"spike_slab": SpikeAndSlab}, seed=0)
    print(model.plan)
    model.fit(digits[:1500], method="pcd", steps=3, epochs=30)
    print("held-out log-likelihood:", model.log_likelihood(digits[1500:], effort=1))
    print(f"hidden units that are on: {(model.sample(200, steps=100)['h'] != 0).float().mean():.0%}")
