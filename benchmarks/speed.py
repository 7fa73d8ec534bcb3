"""Sweeps and updates through the public API, each beside its peers in the same run.

python benchmarks/speed.py [rbm] [potts] [graphs] [terms] [dbm] [annealing]
"""

import time
import typing
import warnings

import by_hand
import numpy as np
import torch
import typing_extensions
from common import DATA, compare, run_chosen
from torch.utils.data import TensorDataset

import energyql as eq

RBM = "visible v: binary[{}]\nhidden h: binary[{}]\n"


def digits():
    return np.load(DATA / "mnist_binarized.npz")["x_train"]


def published(model, weight="v_h"):
    saved = np.load(DATA / "rbm_mnist_cd25_500.npz")
    model.set_params({weight: saved["W"], "v.bias": saved["visible_bias"], "h.bias": saved["hidden_bias"]})
    return [torch.tensor(saved[key]) for key in ("W", "visible_bias", "hidden_bias")]


def updates(model, data, batch, **options):
    return lambda: model.fit(data, method="pcd", steps=1, epochs=1, batch_size=batch, **options)


def rbms_updates(machine, data, batch):
    optimiser = torch.optim.SGD(machine.parameters(), lr=0.01, maximize=True)
    chains = machine.init_chains(batch)
    for rows in data.split(batch):
        chains = machine.sample_state(chains, 1)
        machine.compute_gradient(machine.init_chains(len(rows), start_v=rows), chains)
        optimiser.step()


def rbm():
    from learnergy.models.bernoulli import RBM as Learnergy
    from rbms.bernoulli_bernoulli.classes import BBRBM
    from sklearn.neural_network import BernoulliRBM

    data, model = digits(), eq.compile("rbm", seed=0)
    parts = published(model)
    theirs, machine = BernoulliRBM(500, random_state=0), BBRBM(*parts)
    theirs.components_ = parts[0].T.contiguous().numpy()
    theirs.intercept_visible_, theirs.intercept_hidden_ = parts[1].numpy(), parts[2].numpy()

    def gibbs(v, steps):
        for _ in range(steps):
            v = theirs.gibbs(v)

    for chains, steps in ((1, 2000), (100, 200), (1000, 30)):
        start = torch.tensor(data[:chains]).float()
        contenders = {
            "ours": lambda: model.sample(chains, init={"v": start}, steps=steps),
            "scikit-learn": lambda: gibbs(start.numpy(), steps),
            "rbms": lambda: machine.sample_state(machine.init_chains(chains, start_v=start), steps),
            "torch": lambda: by_hand.rbm_sweeps(start, *parts, steps),
        }
        compare(f"sweep, published RBM, {chains} chains", contenders, steps)
    small = (np.random.default_rng(0).random((40_000, 64)) < 0.3).astype(np.uint8)
    for rows, hidden, batch in ((data[:20_000], 500, 100), (small, 32, 20)):
        floats, shape = torch.tensor(rows).float(), (rows.shape[1], hidden)

        def fresh():
            return torch.randn(shape) * 0.01, torch.zeros(shape[0]), torch.zeros(hidden)

        contenders = {
            "ours": lambda: updates(eq.compile_string(RBM.format(*shape) + "couple v -- h"), rows, batch)(),
            "scikit-learn": lambda: BernoulliRBM(hidden, batch_size=batch, n_iter=1).fit(floats.numpy()),
            "rbms": lambda: rbms_updates(BBRBM(*fresh()), floats, batch),
            "learnergy, CD-1": lambda: Learnergy(*shape).fit(TensorDataset(floats, floats[:, 0]), batch, 1),
            "torch": lambda: by_hand.rbm_updates(floats, *fresh(), batch, len(rows) // batch),
        }
        compare(f"PCD-1 update, {shape[0]} x {hidden}, batch {batch}", contenders, len(rows) // batch)


def potts():
    from rbms.potts_bernoulli.classes import PBRBM

    text = (DATA / "WW_domain.fasta").read_text()
    family = np.array(
        [["-ACDEFGHIKLMNPQRSTVWY".index(c) for c in "".join(entry.split("\n")[1:])] for entry in text.split(">>")[1:]]
    )
    long = np.concatenate([np.random.default_rng(i).permutation(family)[:5000] for i in range(6)], 1)
    for data, hidden in ((family[:17_200], 100), (long, 300)):
        sites, floats = data.shape[1], torch.tensor(data).float()
        model = eq.compile_string(
            f"visible v: categorical(21)[{sites}]\nhidden h: binary[{hidden}]\ncouple v -- h", seed=0
        )
        model.fit(data, method="pcd", steps=1, epochs=10)
        weight, visible_bias, hidden_bias = (
            model.params[name].detach().clone() for name in ("v_h", "v.bias", "h.bias")
        )
        machine = PBRBM(weight.view(sites, 21, hidden), visible_bias, hidden_bias)
        contenders = {
            "ours": lambda: model.sample(100, init={"v": data[:100]}, steps=100),
            "rbms": lambda: machine.sample_state(machine.init_chains(100, start_v=floats[:100]), 100),
        }
        compare(f"sweep, Potts RBM {sites} x 21 x {hidden}, 100 chains", contenders, 100)
        contenders = {"ours": updates(model, data, 100), "rbms": lambda: rbms_updates(machine, floats, 100)}
        compare(f"PCD-1 update, Potts RBM {sites} x 21 x {hidden}", contenders, len(data) // 100)


def thrml_sweeps(size, edges, weights, chains, steps):
    import jax
    import networkx
    import thrml
    from thrml.models import IsingEBM, IsingSamplingProgram, hinton_init

    nodes, graph = [thrml.SpinNode() for _ in range(size)], networkx.Graph(edges.tolist())
    graph.add_nodes_from(range(size))
    colours = networkx.greedy_color(graph, "connected_sequential_bfs")
    blocks = [thrml.Block([nodes[i] for i in range(size) if colours[i] == c]) for c in sorted(set(colours.values()))]
    arrays = (jax.numpy.asarray(value, "float32") for value in (np.zeros(size), weights, 1.0))
    ising = IsingEBM(nodes, [(nodes[i], nodes[j]) for i, j in edges], *arrays)
    program, schedule = IsingSamplingProgram(ising, blocks, []), thrml.SamplingSchedule(steps, 1, 1)
    keys, start = jax.random.split(jax.random.key(0), chains), hinton_init(jax.random.key(1), ising, blocks, (chains,))
    run = jax.jit(
        jax.vmap(lambda key, state: thrml.sample_states(key, program, schedule, state, [], [thrml.Block(nodes)]))
    )
    return lambda: jax.block_until_ready(run(keys, start))


def graphs():
    import networkx

    sites = np.arange(64 * 64).reshape(64, 64)
    torus = np.concatenate([np.stack([sites, np.roll(sites, -1, axis)], -1).reshape(-1, 2) for axis in (0, 1)])
    regular = np.array(networkx.random_regular_graph(5, 3000, seed=0).edges)
    glass = eq.compile("spin_glass", consts={"spins": 3000, "graph": regular}, seed=0)
    for name, model, size, edges, weights in (
        ("Ising 64 x 64", eq.compile("ising"), 4096, torus, np.full(len(torus), 0.4407)),
        ("glass on a random 5-regular graph", glass, 3000, regular, glass.coupling("J").numpy()),
    ):
        for chains, steps in ((1, 2000), (50, 300), (128, 200)):
            contenders = {
                "ours": lambda: model.sample(chains, steps=steps),
                "THRML": thrml_sweeps(size, edges, weights, chains, steps),
            }
            compare(f"site update, {name}, {chains} chains", contenders, size * chains * steps, "ns")


def terms():
    data, start = digits()[:30_000], {"v": digits()[:100]}
    written = eq.compile_string(RBM.format(784, 500) + "param W[784, 500]\nenergy -sum((v @ W) * h)")
    coupled = eq.compile_string(RBM.format(784, 500) + "couple v -- h as W")
    pair = {"as a term": written, "as a coupling": coupled}
    for model in pair.values():
        published(model, "W")
    compare(
        "sweep, RBM as an energy term",
        {k: lambda m=m: m.sample(100, init=start, steps=2000) for k, m in pair.items()},
        2000,
    )
    compare("PCD-1 update, RBM as an energy term", {k: updates(m, data, 100, lr=0.001) for k, m in pair.items()}, 300)


def dbm():
    data, model = digits(), eq.compile("dbm", seed=0)
    model.fit(data, method="pcd", steps=1, epochs=3)
    floats, rows = torch.tensor(data[:6000]).float(), data[:6000]
    lower, upper, *biases = (
        model.params[name].detach().clone() for name in ("v_h1", "h1_h2", "v.bias", "h1.bias", "h2.bias")
    )
    contenders = {
        "ours": updates(model, rows, 100, posterior="mean_field", lr=0.001),
        "torch": lambda: by_hand.dbm_updates(floats, lower, upper, [bias.flatten() for bias in biases], 100, 60),
    }
    compare("DBM 784-500-1000 update, 10 mean-field rounds, 1 sweep", contenders, 60, "ms")


def annealing():
    """The error in the published RBM's log Z, over eight runs."""
    from rbms.bernoulli_bernoulli.classes import BBRBM
    from rbms.partition_function.ais import compute_partition_function_ais

    model = eq.compile("rbm", seed=0)
    machine = BBRBM(*published(model))

    def tried(name, estimate):
        began = time.perf_counter()
        error = np.sqrt(np.mean([(float(estimate()) - 451.28) ** 2 for _ in range(8)]))
        print(f"| log Z, {name} | {(time.perf_counter() - began) / 8:.2f} s | error {error:.2f} |", flush=True)

    model.log_partition(effort=0.1)
    for effort in (0.5, 1, 2, 4):
        tried(f"effort={effort}", lambda: model.log_partition(effort=effort))
    for steps in (1000, 3000):
        tried(f"rbms, {steps} steps", lambda: compute_partition_function_ais(100, steps, machine))


if __name__ == "__main__":
    # rbms 0.6 asks for Python 3.12, and this is all that it needs of it.
    typing.override = typing_extensions.override
    warnings.simplefilter("ignore", FutureWarning)
    run_chosen({section.__name__: section for section in (rbm, potts, graphs, terms, dbm, annealing)})
