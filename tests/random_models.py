"""Small random models, each as `.eqm` text and, written separately from the language's tables, as NumPy."""

from dataclasses import dataclass, field

import numpy as np
from helpers import all_states, product
from scipy.special import gammaln, logsumexp

DISCRETE = ["binary", "spin", "categorical(3)", "binomial(2)", "poisson", "multinomial(3)"]
CONTINUOUS = ["gaussian", "rectified", "drelu", "real(-1, 2)"]
UNBOUNDED = ("poisson", "gaussian", "rectified", "drelu")


def _quadrature(*edges, points=20):
    nodes, weights = np.polynomial.legendre.leggauss(points)
    halves = np.diff(edges)[:, None] / 2
    return (np.array(edges[:-1])[:, None] + halves * (nodes + 1)).ravel(), (halves * weights).ravel()


@dataclass
class Layer:
    name: str
    role: str
    unit: str
    size: int

    @property
    def width(self):
        return 3 if self.unit.startswith("categorical") else 1

    def grid(self):
        """States [count, size] and the log of the volume that each stands for."""
        if self.unit in CONTINUOUS:
            edges = {"rectified": (0, 11), "real(-1, 2)": (-1, 2)}.get(self.unit, (-11, 0, 11))
            nodes, weights = _quadrature(*edges, points=12 if self.unit.startswith("real") else 24)
            return all_states(nodes, self.size), np.log(all_states(weights, self.size)).sum(1)
        values = {"binary": [0, 1], "spin": [-1, 1], "poisson": range(40), "multinomial(3)": range(4)}
        states = all_states(values.get(self.unit, range(3)), self.size)
        states = states[states.sum(1) == 3] if self.unit.startswith("multinomial") else states
        return states, np.zeros(len(states))

    def seen_by_terms(self, x):
        return np.eye(3)[x.astype(int)] if self.width == 3 else x

    def seen_by_couplings(self, x, p):
        if self.unit in ("gaussian", "rectified"):
            return (x - p[f"{self.name}.mean"]) / np.exp(p[f"{self.name}.log_scale"])
        return self.seen_by_terms(x).reshape(len(x), -1)

    def counting(self, x):
        if self.unit.startswith("binomial"):
            return (gammaln(x + 1) + gammaln(3 - x) - gammaln(3)).sum(1)
        return gammaln(x + 1).sum(1) if self.unit in ("poisson", "multinomial(3)") else np.zeros(len(x))

    def own_energy(self, x, p):
        """Without the counting term."""
        if self.unit in ("gaussian", "rectified"):
            return (self.seen_by_couplings(x, p) ** 2).sum(1) / 2
        if self.unit == "drelu":
            gain, bias = (np.where(x > 0, *p[f"{self.name}.{key}"]) for key in ("log_gain", "bias"))
            return (np.exp(gain) * x**2 / 2 - bias * x).sum(1)
        if self.unit.startswith("real"):
            return np.zeros(len(x))
        return -self.seen_by_couplings(x, p) @ p[f"{self.name}.bias"].ravel()


@dataclass
class RandomModel:
    layers: list
    lines: list = field(default_factory=list)
    terms: list = field(default_factory=list)
    # Parameters that must be negative for Z to be finite.
    negative: list = field(default_factory=list)

    @property
    def text(self):
        declared = [f"{layer.role} {layer.name}: {layer.unit}[{layer.size}]" for layer in self.layers]
        return "\n".join(declared + self.lines)

    def listed(self):
        """Every state, and the log of its volume."""
        grids = [layer.grid() for layer in self.layers]
        states = product(*(np.arange(len(grid[0])) for grid in grids))
        values = {layer.name: grid[0][rows] for layer, grid, rows in zip(self.layers, grids, states, strict=True)}
        return values, sum(grid[1][rows] for grid, rows in zip(grids, states, strict=True))

    def energy(self, state, p, temperature=1.0):
        tempered = sum(layer.own_energy(state[layer.name], p) for layer in self.layers) + sum(
            t(state, p) for t in self.terms
        )
        return tempered / temperature + sum(layer.counting(state[layer.name]) for layer in self.layers)


def _coupled(found, a, b, rng):
    name, features = f"W{len(found.lines)}", lambda layer, s, p: layer.seen_by_couplings(s[layer.name], p)
    sizes, kinds = (a.size * a.width, b.size * b.width), ["dense", "factorised", "view", "written"]
    kinds += ["edges"] * (a.width == b.width) + ["conv"] * (a.width == b.width == 1 and a.size >= b.size)
    units = {a.unit, b.unit}
    if "poisson" in units and units <= set(UNBOUNDED):
        if not units <= {"poisson", "rectified"}:
            return
        kinds = ["dense"]
        found.negative.append(name)
    kind = rng.choice(kinds)
    if kind == "dense":
        found.lines.append(f"couple {a.name} -- {b.name} as {name}")
        found.terms.append(lambda s, p: -np.einsum("ni,ij,nj->n", features(a, s, p), p[name], features(b, s, p)))
    elif kind == "factorised":
        found.lines += [f"param {name}[{sizes[0]}, 1]", f"param {name}b[{sizes[1]}, 1]"]
        found.lines.append(f"couple {a.name} -- {b.name} as {name}c with weight={name} @ transpose({name}b)")
        found.terms.append(lambda s, p: -((features(a, s, p) @ p[name]) * (features(b, s, p) @ p[name + "b"]))[:, 0])
    elif kind == "view":
        found.lines += [f"let {name}v = 0.5 * flatten({a.name})[::-1] - 0.25", f"couple {name}v -- {b.name} as {name}"]
        found.terms.append(
            lambda s, p: -np.einsum("ni,ij,nj->n", _flat(a, s)[:, ::-1] / 2 - 0.25, p[name], features(b, s, p))
        )
    elif kind == "written":
        found.lines += [
            f"param {name}[{sizes[1]}, {sizes[0]}]",
            f"energy flatten({b.name}) @ {name} @ flatten({a.name}) / 2",
        ]
        found.terms.append(lambda s, p: np.einsum("ni,ij,nj->n", _flat(b, s), p[name], _flat(a, s)) / 2)
    elif kind == "edges":
        pairs = np.stack([rng.integers(a.size, size=2), rng.integers(b.size, size=2)], 1)
        found.lines += [f"const {name}g = {pairs.tolist()}", f"couple {a.name} -- {b.name}: edges({name}g) as {name}"]
        found.terms.append(
            lambda s, p: -sum(w * _product(a, b, i, j, s, p) for w, (i, j) in zip(p[name], pairs, strict=True))
        )
    else:
        k = a.size - b.size + 1
        found.lines += [f"let {name}a = reshape({a.name}, [1, -1])", f"let {name}b = reshape({b.name}, [1, -1])"]
        found.lines.append(f"couple {name}a -- {name}b: conv({k}) as {name}")
        found.terms.append(
            lambda s, p: -sum(s[b.name][:, i] * (s[a.name][:, i : i + k] @ p[name][0, 0]) for i in range(b.size))
        )


def _flat(layer, state):
    return layer.seen_by_terms(state[layer.name]).reshape(len(state[layer.name]), -1)


def _product(a, b, i, j, state, p):
    if a.width == 3:
        return state[a.name][:, i] == state[b.name][:, j]
    return a.seen_by_couplings(state[a.name], p)[:, i] * b.seen_by_couplings(state[b.name], p)[:, j]


def _within(found, a, rng):
    name, x = f"W{len(found.lines)}", a.name
    kinds = ["square", "overlap"] + ["lateral", "grid", "differences"] * (a.size > 1)
    kinds += ["cosine", "local"] * (a.unit in DISCRETE)
    kind = rng.choice(kinds)
    found.negative += [name] * (a.unit == "poisson" and kind in ("lateral", "grid"))
    if kind == "lateral":
        found.lines.append(f"couple {x} -- {x} as {name}")
        apart = 1 - np.kron(np.eye(a.size), np.ones((a.width, a.width)))
        found.terms.append(
            lambda s, p: -np.einsum("ni,ij,nj->n", f := a.seen_by_couplings(s[x], p), p[name] * apart, f) / 2
        )
    elif kind == "grid":
        periodic = bool(rng.integers(2)) and a.size > 2
        found.lines.append(f"couple {x} -- {x}: grid(periodic={str(periodic).lower()}) as {name}")
        sites = range(a.size - (not periodic))
        found.terms.append(lambda s, p: -sum(p[name][0, i] * _product(a, a, i, (i + 1) % a.size, s, p) for i in sites))
    elif kind == "square":
        found.lines.append(f"energy 0.3 * sum({x}^2)")
        found.terms.append(lambda s, p: 0.3 * (_flat(a, s) ** 2).sum(1))
    elif kind == "differences":
        found.lines.append(f"energy sum(({x}[1:] - {x}[:-1])^2) / 4")
        found.terms.append(lambda s, p: (np.diff(a.seen_by_terms(s[x]), axis=1) ** 2).reshape(len(s[x]), -1).sum(1) / 4)
    else:
        found.lines.append(f"param {name}[{a.size * a.width}]")
        written, function = {
            "overlap": (f"(flatten({x}) @ {name} - 0.5)^2", lambda f, w: (f @ w - 0.5) ** 2),
            "cosine": (f"cos(3 * flatten({x}) @ {name})", lambda f, w: np.cos(3 * f @ w)),
            "local": (
                f"sum(tanh(flatten({x}) * {name} + flatten(roll({x}, 1, axis=0))))",
                lambda f, w: np.tanh(f * w + np.roll(f, a.width, 1)).sum(1),
            ),
        }[kind]
        found.lines.append(f"energy {written}")
        found.terms.append(lambda s, p: function(_flat(a, s), p[name]))


def _directed(found, parent, child):
    name, (states, log_volume) = f"W{len(found.lines)}", child.grid()
    found.lines.append(f"couple {parent.name} -> {child.name} as {name}")

    def term(s, p):
        rows, back = np.unique(s[parent.name], axis=0, return_inverse=True)
        fields = parent.seen_by_couplings(rows, p) @ p[name]
        own = log_volume - child.own_energy(states, p) - child.counting(states)
        log_normaliser = logsumexp(fields @ child.seen_by_couplings(states, p).T + own, axis=1)
        return log_normaliser[back.ravel()] - (fields[back.ravel()] * child.seen_by_couplings(s[child.name], p)).sum(1)

    found.terms.append(term)


def random_model(seed, most_states=40_000):
    rng = np.random.default_rng(seed)
    while True:
        units = rng.choice(DISCRETE[:3] * 2 + DISCRETE + CONTINUOUS, rng.integers(1, 4))
        roles = ["visible", *rng.choice(["visible", "hidden", "hidden"], len(units) - 1)]
        sizes = [
            rng.integers(1 + unit.startswith("multi"), 3 if unit in (*UNBOUNDED, *CONTINUOUS) else 4) for unit in units
        ]
        layers = [
            Layer(*parts) for parts in zip("abc", map(str, roles), map(str, units), map(int, sizes), strict=False)
        ]
        if np.prod([len(layer.grid()[0]) for layer in layers]) <= most_states:
            break
    found, undirected = RandomModel(layers), layers
    if len(layers) > 1 and layers[1].unit not in UNBOUNDED and layers[1].unit in DISCRETE and rng.random() < 0.25:
        _directed(found, layers[1], layers[0])
        undirected = layers[1:]
    for i, a in enumerate(undirected):
        for b in undirected[:i]:
            if rng.random() < 0.8:
                _coupled(found, *((a, b) if rng.random() < 0.5 else (b, a)), rng)
        if rng.random() < 0.6:
            _within(found, a, rng)
    if len(undirected) == 3 and sum(layer.unit in UNBOUNDED for layer in layers) < 2 and rng.random() < 0.5:
        found.lines.append("energy 0.2 * flatten(a)[0] * flatten(b)[-1] * flatten(c)[0]")
        found.terms.append(
            lambda s, p: 0.2 * _flat(layers[0], s)[:, 0] * _flat(layers[1], s)[:, -1] * _flat(layers[2], s)[:, 0]
        )
    return found


def random_parameters(found, shapes, seed):
    rng = np.random.default_rng(seed)
    scale = 0.15 if any(layer.unit in UNBOUNDED for layer in found.layers) else 0.5
    params = {name: rng.uniform(-1.7, 1.7, shape) * scale for name, shape in shapes.items()}
    return params | {name: -np.abs(params[name]) for name in found.negative}
