"""Fine-tune a deep model from mnist.py as a classifier, in plain torch and with no augmentation.

python benchmarks/fine_tune.py CHECKPOINT [EPOCHS] [--valid]     --valid scores on 10,000 training rows, left out
"""

import sys

import numpy as np
import torch
from common import DATA

import energyql as eq

BATCH = 250

if __name__ == "__main__":
    path, *rest = (word for word in sys.argv[1:] if word != "--valid")
    epochs, data = int(rest[0]) if rest else 30, np.load(DATA / "mnist.npz")
    x, y, x_scored, y_scored = (torch.tensor(data[key]) for key in ("x_train", "y_train", "x_test", "y_test"))
    if "--valid" in sys.argv:
        x, y, x_scored, y_scored = x[:50_000], y[:50_000], x[50_000:], y[50_000:]
    torch.manual_seed(0)
    model = eq.load(path)
    head = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(model.params["h2.bias"].numel(), 10))
    groups = [{"params": model.parameters(), "weight_decay": 0}, {"params": head.parameters()}]
    optimiser = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, [5e-3, 1e-2], total_steps=epochs * len(x) // BATCH, pct_start=0.15
    )
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(BATCH):
            logits = head(model(x[rows], layers="h2")["h2"])
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(logits, y[rows].long(), label_smoothing=0.1).backward()
            optimiser.step()
            schedule.step()
    with torch.no_grad():
        wrong = head.eval()(model(x_scored, layers="h2")["h2"]).argmax(1) != y_scored
    print(f"error after {epochs} epochs: {wrong.float().mean():.2%}")
