"""Careful hand-written torch for each family of the zoo, as the peer where no library has the model.

Each has `sweep(state)`, `update(batch, state)` and `infer(batch)` on dicts of flat tensors, with one-hot categories.
Gradients are in closed form where that is usual, and by autograd on the free energy elsewhere.
"""

import itertools
import math

import torch
from by_hand import draw
from torch.nn import functional as F

RATE = 1e-4


def one_hot(logits):
    chances = logits.softmax(-1).cumsum_(-1)
    index = (chances[..., :-1] < torch.rand_like(chances[..., :1])).sum(-1, keepdim=True)
    return torch.zeros_like(logits).scatter_(-1, index, 1.0)


def half_line(field):
    """The log mass and a draw of exp(field x - x^2 / 2) on x > 0."""
    mass = torch.special.ndtr(field)
    return field.square() / 2 + mass.log(), field - torch.special.ndtri(
        torch.rand_like(field).mul_(mass).clamp_(min=1e-30)
    )


def drawn(layer, field):
    if layer.unit == "categorical":
        return one_hot(field.view(len(field), -1, layer.width)).flatten(1)
    if layer.unit == "multinomial":
        return torch.zeros_like(field).scatter_add_(
            1, (picked := field.softmax(1).multinomial(100, True)), torch.ones_like(picked, dtype=field.dtype)
        )
    if layer.unit == "drelu":
        (above, up), (below, down) = half_line(field), half_line(-field)
        return torch.where(draw(above - below).bool(), up, -down)
    return (
        field + torch.randn_like(field)
        if layer.unit == "gaussian"
        else draw(field)
        if layer.unit == "binary"
        else 2 * draw(2 * field) - 1
    )


def mean(layer, field):
    if layer.unit == "categorical":
        return field.view(len(field), -1, layer.width).softmax(-1).flatten(1)
    if layer.unit == "drelu":
        density = (field.square() / -2).exp() / math.sqrt(2 * math.pi)
        sides = [torch.special.ndtr(x) for x in (field, -field)]
        return (sides[0] * field + density + sides[1] * field - density) / (sides[0] + sides[1])
    return field if layer.unit == "gaussian" else field.sigmoid_()


class Layered:
    """Dense weights between layers and within them."""

    def __init__(self, model):
        spec = model.spec
        self.layers = {name: layer for name, layer in spec.layers.items() if "." not in name}
        self.weights = {term.ends: model.coupling(term.name) for term in spec.terms}
        self.biases = {
            name: torch.zeros(layer.feature.size, device=model.device) for name, layer in self.layers.items()
        }
        self.biases |= {
            name: model.params[f"{name}.bias"].detach().flatten().clone()
            for name, layer in self.layers.items()
            if layer.kind.discrete and f"{name}.bias" in model.params
        }
        self.hidden = spec.named("hidden")
        self.deep = any(set(ends) <= set(self.hidden) for ends in self.weights)
        # A belief network's chains stay in its top pair.
        children = {term.child for term in spec.terms}
        self.order = [name for name in (*self.hidden, *spec.named("visible")) if name not in children]
        self.joined = {term.ends for term in spec.terms if not term.child}

    def field(self, state, name, ends=None):
        total = self.biases[name]
        for (a, b), weight in self.weights.items():
            other = a if b == name else b
            if name in (a, b) and other in state and (ends is None or (a, b) in ends):
                total = torch.addmm(total, state[other], weight if b == name else weight.T)
        return total if total.dim() > 1 else total.repeat(len(next(iter(state.values()))), 1)

    def sweep(self, state):
        for name in self.order:
            layer, field = self.layers[name], self.field(state, name, self.joined)
            if (name, name) not in self.weights:
                state[name] = drawn(layer, field)
                continue
            for start in range(0, layer.feature.size, layer.width):
                unit = slice(start, start + layer.width)
                new = drawn(layer, field[:, unit].clone())
                field.addmm_(new - state[name][:, unit], self.weights[name, name][unit])
                state[name][:, unit] = new

    def infer(self, batch, rounds=10):
        state = dict(batch)
        for _ in range(1 + rounds * (self.deep and len(self.joined) == len(self.weights))):
            for name in (name for name in self.layers if name not in batch):
                state[name] = mean(self.layers[name], self.field(state, name))
        return state

    def update(self, batch, state):
        data = self.infer(batch, 4)
        self.sweep(state)
        for name in self.hidden[: not self.deep]:
            state[name] = mean(self.layers[name], self.field(state, name))
        both = {name: torch.cat([data[name], state[name]]) for name in self.layers}
        sign = torch.full_like(both[self.order[0]][:, :1], RATE)
        sign[len(sign) // 2 :] *= -1
        for (a, b), weight in self.weights.items():
            weight.addmm_(both[a].T, both[b] * sign)
        for name, bias in self.biases.items():
            bias.addmv_(both[name].T, sign[:, 0])


class Classifier(Layered):
    """The generative update, and the exact gradient of log p(y | v)."""

    def _by_class(self, batch):
        fields = torch.addmm(self.biases["h"], batch["v"], self.weights["v", "h"])[:, None] + self.weights["y", "h"]
        return fields, (F.softplus(fields).sum(2) + self.biases["y"]).softmax(1)

    def infer(self, batch, rounds=0):
        if "y" in batch:
            return super().infer(batch)
        fields, chances = self._by_class(batch)
        return chances, chances[:, None] @ fields.sigmoid_()

    def update(self, batch, state):
        fields, chances = self._by_class(batch)
        surprise = RATE * (batch["y"] - chances)
        pulls = fields.sigmoid_().mul_(surprise[..., None])
        self.weights["v", "h"].addmm_(batch["v"].T, by_row := pulls.sum(1))
        self.weights["y", "h"] += pulls.sum(0)
        self.biases["h"] += by_row.sum(0)
        self.biases["y"] += surprise.sum(0)
        super().update(batch, state)


class Belief(Layered):
    """Up-down training, with persistent chains in the top pair."""

    def __init__(self, model):
        super().__init__(model)
        self.down, self.top = self.weights["h1", "v"], self.weights["h1", "h2"]
        self.up, self.up_bias = self.down.T.clone(), self.biases["h1"].clone()

    def update(self, batch, state):
        v, bias = batch["v"], self.biases
        h1 = draw(torch.addmm(self.up_bias, v, self.up))
        error = RATE * (v - torch.addmm(bias["v"], h1, self.down).sigmoid_())
        self.sweep(state)
        dream = draw(torch.addmm(bias["v"], state["h1"], self.down))
        missed = RATE * (state["h1"] - torch.addmm(self.up_bias, dream, self.up).sigmoid_())
        both = torch.cat([h1, state["h1"]])
        h2, sign = torch.addmm(bias["h2"], both, self.top).sigmoid_(), torch.full_like(both[:, :1], RATE)
        sign[len(v) :] *= -1
        self.top.addmm_((both * sign).T, h2)
        self.down.addmm_(h1.T, error)
        self.up.addmm_(dream.T, missed)
        for name, change in {"v": error, "h1": both * sign, "h2": h2 * sign}.items():
            bias[name] += change.sum(0)
        self.up_bias += missed.sum(0)


class ByFreeEnergy:
    def __init__(self, model):
        self.p = {name: value.detach().clone().requires_grad_() for name, value in model.params.items()}
        self.spec = model.spec

    def update(self, batch, state):
        with torch.no_grad():
            self.sweep(state)
        energies = self.free_energy({name: torch.cat([rows, state[name]]) for name, rows in batch.items()}).view(2, -1)
        params = list(self.p.values())
        gradients = torch.autograd.grad((energies[0] - energies[1]).mean(), params, materialize_grads=True)
        with torch.no_grad():
            torch._foreach_add_(params, gradients, alpha=-RATE)


class Gated(ByFreeEnergy):
    def field(self, s, gain):
        return torch.addmm(self.p["h.bias"], gain * (s["y"] @ self.p["B"]), self.p["C"].T)

    def sweep(self, s):
        gain = s["gain"] = s["gain"] if "gain" in s else s["x"] @ self.p["A"].detach()
        s["y"] = torch.addmm(torch.randn_like(s["y"]), gain * (draw(self.field(s, gain)) @ self.p["C"]), self.p["B"].T)

    def infer(self, s):
        return self.field(s, s["x"] @ self.p["A"]).sigmoid_()

    def free_energy(self, s):
        return (s["y"] - self.p["y.mean"]).square().sum(1) / 2 - F.softplus(self.field(s, s["x"] @ self.p["A"])).sum(1)


class Covariance(ByFreeEnergy):
    def fields(self, s):
        gates = self.p["gate.bias"] - F.softplus(self.p["strength"]) * (s["v"] @ self.p["C"]).square() / 2
        return gates, torch.addmm(self.p["h.bias"], s["v"], self.p["v_h"])

    def sweep(self, s):
        (gates, h), filters = map(draw, self.fields(s)), self.p["C"]
        precision = (filters * (gates * F.softplus(self.p["strength"]))[:, None]) @ filters.T
        root = torch.linalg.cholesky(precision + torch.eye(len(filters), device=h.device))
        white = torch.linalg.solve_triangular(root, (h @ self.p["v_h"].T)[..., None], upper=False)
        s["v"] = torch.linalg.solve_triangular(root.mT, white + torch.randn_like(white), upper=True)[..., 0]

    def infer(self, s):
        return [field.sigmoid_() for field in self.fields(s)]

    def free_energy(self, s):
        return s["v"].square().sum(1) / 2 - sum(F.softplus(field).sum(1) for field in self.fields(s))


class Convolutional(ByFreeEnergy):
    """Probabilistic max pooling. With a second stage, chains stay in it, as a belief network's do."""

    def pools(self, v):
        weight, side = self.p["W1" if "W1" in self.p else "W"], self.spec.layers["v"].shape[1]
        detectors = F.pixel_unshuffle(F.conv2d(v.view(-1, 1, side, side), weight), 2)
        return F.pad(detectors.unflatten(1, (-1, 4)).movedim(2, -1), (1, 0))

    def sweep(self, s):
        if "W2" in self.p:
            pooled = 1 - s["h1"].view(-1, *self.spec.layers["h1"].feature_shape)[..., 0]
            down = F.conv_transpose2d(draw(F.conv2d(pooled, self.p["W2"], self.p["h2.bias"])), self.p["W2"])
            s["h1"] = one_hot(F.pad(down[..., None].expand(*down.shape, 4), (1, 0)))
            return
        detectors = F.pixel_shuffle(one_hot(self.pools(s["v"]))[..., 1:].movedim(-1, 2).flatten(1, 2), 2)
        s["v"] = draw(F.conv_transpose2d(detectors, self.p["W"], self.p["v.bias"])).flatten(1)

    def infer(self, s):
        first = self.pools(s["v"]).softmax(-1)
        return F.conv2d(1 - first[..., 0], self.p["W2"], self.p["h2.bias"]).sigmoid_() if "W2" in self.p else first

    def free_energy(self, s):
        pools = self.pools(s["v"])
        top = F.softplus(F.conv2d(1 - pools.softmax(-1)[..., 0], self.p["W2"])).sum((1, 2, 3)) if "W2" in self.p else 0
        return -s["v"].sum(1) * self.p["v.bias"] - pools.logsumexp(-1).sum((1, 2, 3)) - top


class Memory(ByFreeEnergy):
    """Spins under a function of their overlaps, one at a time, with the overlaps kept."""

    def of_overlaps(self, overlaps):
        size = self.spec.layers["s"].size
        return (
            -size * (overlaps / size).relu().pow(6).sum(1)
            if "power" in self.spec.values
            else overlaps.square().sum(1) / (-2 * size)
        )

    def sweep(self, s):
        spins, memories = s["s"], self.p["memories"].detach().T
        overlaps = spins @ memories
        for site, row in enumerate(memories):
            flipped = torch.addr(overlaps, spins[:, site], row, alpha=-2)
            flip = draw(self.of_overlaps(overlaps) - self.of_overlaps(flipped))
            spins[:, site] *= 1 - 2 * flip
            overlaps = overlaps.lerp_(flipped, flip[:, None])

    def free_energy(self, s):
        return self.of_overlaps(s["s"] @ self.p["memories"].T)


class Graph:
    """Spins on a graph, colour by colour, by sparse products."""

    def __init__(self, model):
        term, size = model.spec.terms[0], model.spec.layers["s"].size
        self.pairs, self.weight = (
            torch.as_tensor(term.pairs.T, device=model.device),
            model.coupling(term.name).flatten(),
        )
        whole = torch.sparse_coo_tensor(
            torch.cat([self.pairs, self.pairs.flip(0)], 1), self.weight.repeat(2), (size, size)
        )
        colours = torch.as_tensor(model._energy.structure.layout(["s"]).scheme("s").colours, device=model.device)
        sites = [(colours == colour).nonzero()[:, 0] for colour in colours.unique()]
        self.parts = [(own, 2 * whole.index_select(0, own).coalesce().to_sparse_csr()) for own in sites]

    def sweep(self, state):
        spins = state["s"] = state["s"].T.contiguous().T
        for sites, matrix in self.parts:
            spins.T[sites] = 2 * draw(matrix @ spins.T) - 1

    def update(self, batch, state):
        self.sweep(state)
        self.weight += RATE * (batch["s"][:, self.pairs].prod(1) - state["s"][:, self.pairs].prod(1)).mean(0)


class Neural(ByFreeEnergy):
    """A sweep is ten Langevin steps by autograd."""

    leaps = 10

    def __init__(self, model):
        super().__init__(model)
        self.stages = [(self.p[name], self.p[name[:-6] + "bias"]) for name in self.p if name.endswith("weight")]
        self.moving = [name for name in model.spec.modelled if not model.spec.layers[name].kind.discrete]

    def logits(self, s):
        if not self.stages:
            inputs, labels = (torch.as_tensor(self.spec.values[key].data).to(s["w"]) for key in ("X", "labels"))
            logits = torch.addmm(s["b"], s["w"], inputs.T)
            return (labels * logits - F.softplus(logits)).sum(1, True) - (
                s["w"].square().sum(1, True) + s["b"] ** 2
            ) / 50
        x = torch.cat([s["x"], *(s[name] for name in self.spec.named("input"))], 1)
        x = x.view(-1, *self.spec.layers["x"].shape) if self.stages[0][0].dim() == 4 else x
        for number, (weight, bias) in enumerate(self.stages):
            x = F.silu(x) if number else x
            x = (
                F.conv2d(x, weight, bias, 2, (weight.shape[2] - 1) // 2)
                if weight.dim() == 4
                else F.linear(x.flatten(1), weight, bias)
            )
        return x

    def free_energy(self, s):
        return -self.logits(s).logsumexp(1)

    def infer(self, s):
        return self.logits(s).softmax(1)

    def sweep(self, s):
        for _ in itertools.repeat(None, self.leaps):
            with torch.enable_grad():
                points = [s[name].detach().requires_grad_() for name in self.moving]
                slopes = torch.autograd.grad(
                    self.free_energy(s | dict(zip(self.moving, points, strict=True))).sum(), points
                )
            for name, slope in zip(self.moving, slopes, strict=True):
                s[name] = torch.add(s[name], slope, alpha=-1e-5).add_(torch.randn_like(slope), alpha=0.0045)


class Denoiser(Neural):
    def update(self, batch, state):
        noise = torch.randn_like(batch["x"])
        noisy = torch.addcmul(batch["x"], noise, batch["sigma"]).requires_grad_()
        (slope,) = torch.autograd.grad(self.free_energy(batch | {"x": noisy}).sum(), noisy, create_graph=True)
        params = [value for stage in self.stages for value in stage]
        gradients = torch.autograd.grad(
            (slope * batch["sigma"] - noise).square().mean(), params, materialize_grads=True
        )
        with torch.no_grad():
            torch._foreach_add_(params, gradients, alpha=-RATE)


FAMILIES = {
    "classification_rbm": Classifier,
    "dbn": Belief,
    "gated": Gated,
    "mcrbm": Covariance,
    "denoising": Denoiser,
    **dict.fromkeys(("conv_rbm", "conv_dbn"), Convolutional),
    **dict.fromkeys(("hopfield", "dense_associative"), Memory),
    **dict.fromkeys(("ising", "spin_glass"), Graph),
    **dict.fromkeys(("density", "conditional_ebm", "image_ebm", "jem", "logistic_regression"), Neural),
}


def by_hand(name, model):
    return FAMILIES.get(name, Layered)(model)
