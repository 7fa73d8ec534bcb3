"""Every bundled model through every call, at three sizes, untrained and trained, beside hand-written torch.

python benchmarks/zoo.py [--device cuda] [--sizes small usual large] [--calls fit sample ...] [MODEL...]

Each row has our time, the peer's time over it, and the memory that our call added at its peak. The summary has the
worse ratio of the untrained and the trained model. With no options, speed.py, neural.py and scaling.py follow.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import machines
import numpy as np
import torch

import energyql as eq
from energyql.errors import InfinitePartitionError
from energyql.language.sources import bundled_models

# Rows in a batch, and chains. `infer` and `log_likelihood` get ten times as many rows.
SIZES = {"small": 10, "usual": 100, "large": 1000, "huge": 10_000}
CALLS = ("compile", "fit", "sample", "infer", "log_likelihood", "command")
SMALL = {
    "units": 40,
    "features": 20,
    "first": 20,
    "second": 20,
    "third": 20,
    "side": 10,
    "filters": 4,
    "top_filters": 4,
}
SMALL |= {"words": 40, "topics": 20, "items": 40, "sites": 8, "measurements": 20, "factors": 10, "width": 8}
# Seconds in a timed run. A fit is seldom shorter than its figure, and has its set-up to share out.
TURN, FIT_TURN = 0.03, 0.4
# With the collector as our command sets it, or taking a plain import away would flatter us.
IMPORTING = (
    "import atexit, gc; gc.set_threshold(*gc.get_threshold()[:2], 300); atexit.register(gc.freeze); import torch"
)


def status(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def seconds(run, device):
    began = time.perf_counter()
    run()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def per_item(make, device, turn=TURN, most=5000):
    """The best time for one item, and the MB that a run adds. `make(count)` gives a run of that many items."""
    count, took = 1, min(seconds(make(1), device) for _ in range(2))
    while took < 0.7 * turn and count < most:
        count = min(most, max(2 * count, int(count * turn / took)))
        took = seconds(make(count), device)
    run = make(count)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    before, took = status("VmRSS"), min(took, seconds(run, device))
    return took / count, status("VmHWM") - before


def repeated(step):
    return lambda count: lambda: [step() is None for _ in range(count)]


def synthetic(model, rows):
    """Rows near ten prototypes: as the model takes them, and flat and one-hot for the peer."""
    rng, ours = np.random.default_rng(0), {}
    which = rng.integers(10, size=rows)
    for name in model.spec.named("visible", "input"):
        layer = model.spec.layers[name]
        logits = 2 * rng.normal(size=(10, *layer.feature_shape))[which] + rng.logistic(
            size=(rows, *layer.feature_shape)
        )
        if layer.categorical or layer.unit == "multinomial":
            ours[name] = (
                logits.argmax(-1)
                if layer.categorical
                else rng.multinomial(100, (w := np.exp(logits)) / w.sum(1, keepdims=True))
            )
        elif layer.kind.discrete:
            ours[name] = (logits > 2).astype(np.uint8) if layer.unit == "binary" else np.sign(logits)
        else:
            ours[name] = {"length": 100 + 0 * logits, "sigma": 1 + 0 * logits}.get(name, logits / 3)
            ours[name] = 255 / (1 + np.exp(2 - logits)) if layer.bounds else ours[name]
            if layer.presence:
                ours[name][rng.random(logits.shape) > 0.05] = np.nan
    ours = {
        name: torch.as_tensor(x, dtype=torch.float32 if x.dtype.kind == "f" else None)
        for name, x in ours.items()
        if "." not in name
    }
    return ours, {
        name: flat(model, name, x) / (255 if model.spec.layers[name].bounds else 1) for name, x in ours.items()
    }


def flat(model, name, x):
    layer = model.spec.layers[name]
    return (
        (torch.nn.functional.one_hot(x, layer.width) if layer.categorical else x)
        .flatten(1)
        .float()
        .nan_to_num()
        .to(model.device)
    )


class Trial:
    def __init__(self, name, size, device):
        text = bundled_models()[name].read_text(encoding="utf-8")
        sizes = SMALL if size == "small" and name != "logistic_regression" else {}
        self.options = {
            "consts": {key: n for key, n in sizes.items() if f"const {key} =" in text},
            "device": device,
            "seed": 0,
        }
        self.name, self.rows, self.model = name, SIZES[size], eq.compile(name, **self.options)
        self.data, self.flat = synthetic(self.model, 10 * self.rows)
        self.neural, self.device = isinstance(machines.by_hand(name, self.model), machines.Neural), self.model.device
        self.given = {key: self.data[key][: self.rows] for key in self.model.spec.named("input") if key in self.data}
        self.learns = self.model.spec.observed and any(param.learn for param in self.model.spec.params.values())

    def peer(self):
        drawn = self.model.sample(self.rows, given=self.given, steps=2)
        return machines.by_hand(self.name, self.model), {key: flat(self.model, key, x) for key, x in drawn.items()}

    def settings(self, **more):
        method = self.model.spec.train.get("method", "cd" if self.name == "ratings" else "pcd")
        return {"method": method, "steps": 10 if self.neural else 1, "batch_size": self.rows, "pretrain": "none"} | more

    def train(self):
        data = synthetic(self.model, 1000)[0]
        self.model.fit(data, **self.settings(batch_size=100, epochs=20, seconds=0.7))

    def compile(self):
        return repeated(lambda: eq.compile(self.name, **self.options)), None

    def fit(self):
        model, (peer, state) = eq.compile(self.name, **self.options), self.peer()

        def ours(count):
            return lambda: model.fit(self.data, **self.settings(epochs=count))

        def theirs():
            rows = torch.randint(10 * self.rows, (self.rows,), device=self.device)
            peer.update({key: x[rows] for key, x in self.flat.items()}, state)

        return (ours, 10), repeated(theirs)

    def sample(self):
        (peer, state), model = self.peer(), self.model
        if self.neural:
            text = f"{model.spec.source}\nsample {', '.join(peer.moving)} with kernel=mala"
            model = eq.compile_string(text, **self.options)
            model.set_params(self.model.params)
        each = 10 * (peer.leaps if self.neural else 1)
        ours = lambda count: lambda: model.sample(self.rows, given=self.given, steps=each * count)  # noqa: E731
        return (ours, 10), repeated(torch.no_grad()(lambda: peer.sweep(state)))

    def infer(self):
        spec, peer = self.model.spec, self.peer()[0]
        kept = [key for key in self.data if key not in spec.train.get("predict", ())]
        if len(kept) == len(self.data) and not (spec.named("hidden") and kept):
            return None
        data, rows = {key: self.data[key] for key in kept}, {key: self.flat[key] for key in kept}
        method = "mean_field" if getattr(peer, "deep", self.name == "conv_dbn") else None
        layers = [key for key in spec.modelled if key not in kept]
        ours = repeated(lambda: self.model.infer(data, layers=layers, method=method))
        return ours, repeated(torch.no_grad()(lambda: peer.infer(rows)))

    def log_likelihood(self):
        """No peer takes the same steps, as the estimate chooses its own; speed.py compares annealing at equal error."""
        rows = {key: x[: self.rows] for key, x in self.data.items()}
        return (repeated(lambda: self.model.log_likelihood(rows, effort=0.05)), None) if rows else None


def command(trial, folder, importing):
    """`energyql sample` less importing torch, beside the peer's time for as many sweeps: about half a second."""
    peer, state = trial.peer()
    sweep = per_item(repeated(torch.no_grad()(lambda: peer.sweep(state))), trial.device)[0] / getattr(peer, "leaps", 1)
    steps = max(2, round(0.5 / sweep))
    trial.model.save(folder / "model.safetensors")
    np.savez(folder / "given.npz", **trial.given)
    given = [f"--given={key}={folder}/given.npz:{key}" for key in trial.given]
    options = [
        "-n",
        trial.rows,
        "--steps",
        steps // (10 if trial.neural else 1) + 1,
        "--device",
        trial.device,
        "--out",
        folder / "s.npz",
    ]
    words = [sys.executable, "-m", "energyql", "sample", folder / "model.safetensors", *options, *given]
    return seconds(
        lambda: subprocess.run(list(map(str, words)), check=True, capture_output=True), trial.device
    ) - importing, steps * sweep


def measured(trial, call):
    """Our time, the memory added, and the peer's time if there is a peer; None if the call does not apply."""
    if (call == "fit" and not trial.learns) or not (found := getattr(trial, call)()):
        return None
    ours, items = found[0] if isinstance(found[0], tuple) else (found[0], 1)
    if call == "log_likelihood":
        # An untrained net need not rise far from the data.
        with contextlib.suppress(InfinitePartitionError):
            return seconds(ours(1), trial.device), 0, None
        return None
    took, added = per_item(ours, trial.device, FIT_TURN if call == "fit" else TURN)
    return took / items, added, found[1] and per_item(found[1], trial.device)[0]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sizes", nargs="+", default=list(SIZES)[:3], choices=SIZES)
    parser.add_argument("--calls", nargs="+", default=CALLS)
    options, ratios = parser.parse_args(), {}
    importing = min(
        seconds(lambda: subprocess.run([sys.executable, "-c", IMPORTING]), torch.device("cpu")) for _ in range(3)
    )
    for name in options.models or bundled_models():
        for size in options.sizes:
            trial = Trial(name, size, options.device)
            for stage in ["untrained", "trained"][: 1 + bool(trial.learns and options.calls != ["fit"])]:
                trial.train() if stage == "trained" else None
                for call in options.calls:
                    if call in ("compile", "fit") and stage == "trained":
                        continue
                    if call != "command":
                        found = measured(trial, call)
                    elif found := size == "usual" and (stage == "trained" or not trial.learns):
                        with tempfile.TemporaryDirectory() as folder:
                            ours, theirs = command(trial, Path(folder), importing)
                        found = ours, 0, theirs
                    if found:
                        ratio = found[2] and found[2] / found[0]
                        ratios.setdefault(name, {}).setdefault(call, {}).setdefault(size, []).append(ratio)
                        figures = f"{1e6 * found[0]:12,.1f} us{f'{ratio:7.2f}x' if ratio else '':8}{found[1]:7.0f} MB"
                        print(f"{name:20}{size:6}{stage:10}{call:15}{figures}", flush=True)
    calls = [call for call in options.calls if call not in ("compile", "log_likelihood")]
    print(f"\n| model | {' | '.join(calls)} |\n{'| --- ' * (1 + len(calls))}|")
    for name, found in ratios.items():
        cells = (
            ", ".join(
                f"{min(each):.2g}" if min(each) < 10 else f"{min(each):.0f}" for each in found.get(call, {}).values()
            )
            for call in calls
        )
        print(f"| `{name}` | {' | '.join(cells)} |")
    for script in [] if sys.argv[1:] else ["speed.py", "neural.py", "scaling.py"]:
        subprocess.run([sys.executable, Path(__file__).with_name(script)], check=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
