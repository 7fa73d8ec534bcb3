"""Four energies in the plane, with pictures: a net, denoising, a conditional density, and a product of two models.

python examples/densities.py [EPOCHS for each]
"""

import sys
import warnings
from pathlib import Path

import numpy as np
from sklearn.datasets import make_moons

import energyql as eq

warnings.simplefilter("ignore", eq.MixingWarning)
epochs, rng = int(sys.argv[1]) if len(sys.argv) > 1 else 300, np.random.default_rng(0)
moons, held_out = np.split(make_moons(6000, noise=0.08, random_state=0)[0], [5000])
Path("out").mkdir(exist_ok=True)

density = eq.compile("density", seed=0)
density.fit(moons, epochs=epochs)
print("a net, by maximum likelihood:", density.log_likelihood(held_out))
eq.plot.density(density, moons).savefig("out/density.png")

denoiser = eq.compile("denoising", seed=0)
denoiser.fit(moons, epochs=epochs)
print("a net, by denoising:", denoiser.log_likelihood(held_out))
eq.plot.samples(denoiser, denoiser.sample(1000), moons).savefig("out/denoising.png")

# Where the moons overlap, the height has two modes, which a regression would average.
conditional = eq.compile("conditional_ebm", seed=0)
conditional.fit({"c": moons[:, 0], "x": moons[:, 1]}, epochs=epochs)
heights = conditional.sample(1000, given={"c": held_out[:, 0]}, steps=100)["x"].cpu()
pairs = density.sample(1000, given=np.column_stack([held_out[:, 0], heights]))
eq.plot.samples(density, pairs, moons).savefig("out/conditional.png")

# Adding energies multiplies densities, which keeps the points that both models accept.
band = eq.compile_string("visible x: gaussian[2]", seed=0)
band.fit(rng.normal([0.5, 0.25], [0.25, 2], (2000, 2)), epochs=5)
both = "visible x: real(-3, 3)[2]\nnet moons\nnet band\nenergy moons(x) + band(x)"
product = eq.compile_string(both, plugins={"moons": density, "band": band}, seed=0)
eq.plot.samples(product, product.sample(500, steps=20), moons).savefig("out/product.png")
print("pictures are in out/")
