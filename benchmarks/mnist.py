"""Train on MNIST through the command line with default settings, and score on the binarised test set.

python benchmarks/mnist.py MODEL SECONDS [NAME=VALUE ...]     SECONDS may be `sklearn`: the time of its default fit
"""

import json
import os
import subprocess
import sys
import time

import numpy as np
from common import DATA, ROOT

import energyql as eq

TEST = f"{DATA}/mnist_binarized.npz:x_test"


def command(*words, **environment):
    words = [sys.executable, "-m", "energyql", *map(str, words)]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | environment).stdout


def sklearn_seconds():
    from sklearn.neural_network import BernoulliRBM

    data = np.load(DATA / "mnist.npz")["x_train"].astype(np.float32) / 255
    began = time.perf_counter()
    theirs = BernoulliRBM(500, random_state=0).fit(data)
    took = time.perf_counter() - began
    same = eq.compile("rbm")
    same.set_params(
        {"v_h": theirs.components_.T, "v.bias": theirs.intercept_visible_, "h.bias": theirs.intercept_hidden_}
    )
    print(f"scikit-learn's default fit: {took:.0f} s, {same.log_likelihood(TEST, effort=3)}", flush=True)
    return round(took)


if __name__ == "__main__":
    name, seconds, *consts = sys.argv[1:]
    seconds = sklearn_seconds() if seconds == "sklearn" else int(seconds)
    out, options = ROOT / "out" / f"{name}-{seconds}.safetensors", [word for item in consts for word in ("--set", item)]
    began = time.perf_counter()
    print(
        command(
            "train",
            name,
            "--data",
            f"{DATA}/mnist.npz:x_train",
            "--seconds",
            seconds,
            "--out",
            out,
            "--seed",
            0,
            *options,
        )
    )
    print(f"{name} {' '.join(consts)}: the command took {time.perf_counter() - began:.0f} s", flush=True)
    print("test:", json.loads(command("eval", out, "--data", TEST, "--json")), flush=True)
    reference = command("eval", out, "--data", TEST, "--json", "--effort", 40, ENERGYQL_BACKEND="torch")
    print("test, on the torch reference:", json.loads(reference))
    if len((model := eq.load(out)).plan.stages) > 1:
        print("test, with the variational bound:", model.log_likelihood(TEST, method="variational", effort=60))
