"""A joint energy model of 8 x 8 digits. One net classifies them, draws a class on request, and spots what is no digit.

python examples/images.py [EPOCHS]. For 28 x 28 images, use the bundled `jem` or `image_ebm`.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import energyql as eq

x, y = load_digits(return_X_y=True)
model = eq.compile_string(
    """
    visible x: real(0, 1)[1, 8, 8] with range=[0, 16]
    visible y: categorical(10)
    net f = conv(16, 3, padding=1) | silu | conv(32, 4, stride=2, padding=1) | silu | flatten | linear(10)
    energy -sum(f(x) * y)
    train with predict=y
    """,
    seed=0,
)
model.fit({"x": x[:1500], "y": y[:1500]}, epochs=int(sys.argv[1]) if len(sys.argv) > 1 else 100)
test = x[1500:]
guesses = model.infer({"x": test})["y"][:, 0].argmax(1).cpu().numpy()
print(f"held-out accuracy: {np.mean(guesses == y[1500:]):.3f}")
model.write_samples("out/jem.png", model.sample(100, given={"y": np.arange(100) % 10}, steps=60))

# The free energy is -log p(x) but for a constant, so it is high on what is unlike the data.
sideways = test.reshape(-1, 8, 8).transpose(0, 2, 1).reshape(-1, 64)
surprise = model.free_energy({"x": np.concatenate([test, sideways])}).detach().cpu().numpy()
print(f"ROC area against transposed digits: {roc_auc_score(np.arange(len(surprise)) >= len(test), surprise):.3f}")
print("features from the last activation", tuple(model.infer({"x": test}, layers="f.4")["f.4"].shape))
