"""Neural energies with default settings: a 2-D mixture, and MNIST judged by a separately trained classifier.

python benchmarks/images.py mixture SECONDS | image_ebm SECONDS [SEED...] | jem SECONDS [SEED...]
"""

import sys
import warnings

import numpy as np
import torch
from common import DATA, ROOT
from scipy import stats
from torch import nn

import energyql as eq


def mixture(seconds):
    shares, rng = np.array([0.5, 0.25, 0.15, 0.07, 0.03]), np.random.default_rng(7)
    parts = [stats.multivariate_normal(rng.uniform(-5, 5, 2), np.diag(rng.uniform(0.1, 0.6, 2) ** 2)) for _ in shares]
    rows = rng.permutation(
        np.concatenate([part.rvs(int(s * 30_000), rng) for s, part in zip(shares, parts, strict=True)])
    )
    truth = np.log(sum(share * part.pdf(rows[10_000:]) for share, part in zip(shares, parts, strict=True))).mean()
    model = eq.compile("density", seed=0)
    print(model.fit(rows[:10_000], seconds=seconds))
    print(f"test log-likelihood {model.log_likelihood(rows[10_000:])}; the truth {truth:.3f}")


def judge(mnist):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(800, 10)
    )
    x, y = torch.tensor(mnist["x_train"]).view(-1, 1, 28, 28) / 255, torch.tensor(mnist["y_train"]).long()
    optimiser = torch.optim.Adam(net.parameters(), 2e-3)
    for rows in torch.cat([torch.randperm(len(x)) for _ in range(3)]).split(128):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x[rows] + 0.05 * torch.rand_like(x[rows])), y[rows]).backward()
        optimiser.step()
    return net.requires_grad_(False)


def digits(name, seconds, seeds):
    mnist = dict(np.load(DATA / "mnist.npz"))
    classifier, asked = judge(mnist), {"y": np.arange(1000) % 10} if name == "jem" else {}
    for seed in seeds:
        model = eq.compile(name, seed=seed)
        history = model.fit({key: mnist[f"{key}_train"] for key in model.spec.layers}, seconds=seconds)
        model.save(ROOT / "out" / f"{name}-{seconds:.0f}-{seed}.safetensors")
        drawn = model.sample(1000, given=asked)
        model.write_samples(ROOT / "out" / f"{name}-{seconds:.0f}-{seed}.png", {"x": drawn["x"][:100]})
        confidence, seen = classifier(drawn["x"]).softmax(1).max(1)
        line = f"{name}, seed {seed}: {history[-1]['update']} updates, {len(history) - 1} rollbacks; "
        line += f"the judge is 90% sure of {(confidence > 0.9).float().mean():.0%}, classes {seen.bincount().tolist()}"
        if asked:
            right = model.infer({"x": mnist["x_test"]})["y"][:, 0].argmax(1).numpy() == mnist["y_test"]
            line += f"; as asked {(seen.numpy() == asked['y']).mean():.0%}; test accuracy {right.mean():.2%}"
        print(line, flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", eq.MixingWarning)
    which, budget, *given = sys.argv[1:]
    mixture(float(budget)) if which == "mixture" else digits(which, float(budget), [int(n) for n in given] or [0])
