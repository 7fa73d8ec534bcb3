"""The tuned primitives, against published vectors, closed forms and the torch reference."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from helpers import all_states, array, assert_distribution, assert_mean, model, normalised, product, randomise

from energyql import ops
from energyql.energy.target import conditioned
from energyql.ops import philox, simd, threads
from energyql.sampling.modes import own_reference
from energyql.sampling.sweep import Sweep, draw_factorised

# Random123's known answers for Philox4x32-10: counter, key, output.
KNOWN = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@numba.njit
def _block(out, key, a, b, c, d):
    philox.fill_uniform(out, 64, key, 4 * a, b, c, d)


@numba.njit
def _exp(x, out):
    for i in range(0, len(x), 16):
        simd.store(out, i, simd.exp(simd.load(x, i)))


@pytest.mark.parametrize(("counter", "key", "words"), KNOWN)
def test_philox_gives_its_known_answers(counter, key, words):
    out = np.zeros(64, np.float32)
    _block(out, np.uint64(key[0] | key[1] << 32).astype(np.int64), *counter)
    assert (out[::16].astype(float) * 2**24).tolist() == [word >> 8 | 1 for word in words]


def test_exp_keeps_its_error_bound():
    x = np.linspace(-80, 80, 160_000, dtype=np.float32)
    out = np.zeros_like(x)
    _exp(x, out)
    np.testing.assert_allclose(out, np.exp(x.astype(float)), rtol=1e-5)
    np.testing.assert_allclose(out[70_000:90_000], np.exp(x[70_000:90_000].astype(float)), rtol=1e-6)


@pytest.mark.parametrize("low", [0.0, -1.0])
def test_logistic_draws(backend, low):
    fields = torch.tensor([-1e4, -3, -0.5, 0, 0.5, 3, 1e4])
    drawn = ops.draw_logistic(fields.expand(30_001, -1), low, torch.Generator().manual_seed(0))
    assert_mean(drawn, array(fields.tanh() if low else fields.sigmoid()))
    assert (drawn[:, 0] == low).all() and (drawn[:, -1] == 1).all()


@pytest.mark.parametrize("states", [2, 16, 21, 100])
def test_softmax_draws(backend, states):
    logits = torch.linspace(-2, 2, states).sin() * 2 + 500
    logits[states // 3] = -1e30
    drawn = ops.draw_softmax(logits.expand(30_000, -1), torch.Generator().manual_seed(0))
    assert_mean(np.eye(states)[drawn], array(logits.softmax(0)))
    assert not (drawn == states // 3).any()


@pytest.mark.parametrize(
    ("text", "chains"),
    [
        ("visible v: binary[70]; hidden h: binary[70]; couple v -- h with init=0", 3),
        ("visible v: binary[200]; couple v -- v: grid with init=0", 2),
        ("visible v: binary[20]; couple v -- v: grid with init=0", 20),
    ],
)
def test_no_unit_or_chain_shares_its_random_numbers(text, chains):
    trace = model(text).mcmc(chains=chains, draws=2000, warmup=0)
    series = np.concatenate([array(value) for value in trace.values()], 2).transpose(1, 0, 2).reshape(2000, -1) * 2 - 1
    count = series.shape[1]
    correlations = np.concatenate([series[1:], series[:-1]], 1).T @ series[1:] / 1999 - np.eye(2 * count, count)
    assert np.abs(correlations).max() < 6 / np.sqrt(1999)


STRUCTURES = {
    "rbm": ("visible v: binary[130]; hidden h: spin[70]; couple v -- h", "DenseGibbs"),
    "potts": ("visible v: categorical(21)[9]; hidden h: binary[20]; couple v -- h, v", "DenseGibbs"),
    "mixed": ("visible v: binary[6, 6]; hidden h: binary[20]; couple v -- h; couple v -- v: grid", "DenseGibbs"),
    "lattice": ("visible s: spin[21, 60]; couple s -- s: grid(periodic=true)", "SparseGibbs"),
    "colours": ("visible s: categorical(4)[9, 9]; couple s -- s: grid", "SparseGibbs"),
    "written": ("visible s: spin[50]; param J[50]; energy -sum(J * s * roll(s, 1))", "SparseGibbs"),
    "written rbm": ("visible v: binary[9]; hidden h: binary[9]; param W[9, 9]; energy -sum((v @ W) * h)", "DenseGibbs"),
}


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("chains", [1, 3, 37])
def test_the_tuned_path_is_chosen_by_structure_and_tracks_the_energy(name, chains):
    """Its running energy is a sum of field times change, so this holds every cached field to the torch energy."""
    compiled, generator = model(STRUCTURES[name][0]), torch.Generator().manual_seed(0)
    randomise(compiled, 0.3)
    with torch.no_grad():
        target, blank = conditioned(compiled._base().with_rows({}, chains), {}, temperature=1.3)
        target = own_reference(target, blank).assigned(target, None)
        state, sweep = draw_factorised(target, blank, generator), Sweep(target, blank, generator)
        assert type(sweep.compiled).__name__ == STRUCTURES[name][1]
        falls = np.zeros((200, chains))
        after = sweep.compiled.advance(
            target, state, generator, torch.rand(200, chains, generator=generator), falls, 200
        )
        np.testing.assert_allclose(falls.sum(0), target.gap(state) - target.gap(after), atol=5e-3)


@pytest.mark.parametrize("name", STRUCTURES)
def test_tuned_and_reference_agree_beyond_one_panel(name, monkeypatch):
    compiled, found = model(STRUCTURES[name][0]), []
    randomise(compiled, 0.15)
    for path in ("tuned", "torch"):
        monkeypatch.setenv("ENERGYQL_BACKEND", path)
        drawn = compiled.sample(500, steps=12)
        found.append(
            np.column_stack([array(compiled.energy(drawn)), *(array(x).reshape(500, -1) for x in drawn.values())])
        )
    assert_mean(found[0] - found[1], 0)


@pytest.mark.parametrize("unit", ["binary", "categorical(3)"])
def test_few_chains_on_a_graph_with_held_cells(unit):
    edges = [[0, 1], [1, 2], [2, 0], [2, 3], [3, 4], [3, 4]]
    graph = model(f"const G = {edges}; visible s: {unit}[5]; couple s -- s: edges(G)")
    p = randomise(graph)
    (s,) = product(all_states(range(2 if unit == "binary" else 3), 5))
    s = s[s[:, 1] == 1]
    own = s @ p["s.bias"] if unit == "binary" else p["s.bias"][np.arange(5), s.astype(int)].sum(1)
    joined = [s[:, i] * s[:, j] if unit == "binary" else s[:, i] == s[:, j] for i, j in edges]
    trace = graph.mcmc(chains=2, draws=4000, given={"s": [np.nan, 1, np.nan, np.nan, np.nan]})["s"]
    assert_distribution([trace[:, ::4].flatten(0, 1)], [s], normalised(-own - p["s_s"] @ np.array(joined))[0])


def _run(name, seed=3):
    compiled = model(STRUCTURES[name][0], seed)
    return torch.cat([value.flatten().float() for value in compiled.sample(200, steps=20).values()])


@pytest.mark.parametrize("name", ["rbm", "potts", "lattice"])
def test_threads_do_not_change_the_draws(name, with_threads):
    found = []
    for count in (1, 2):
        with_threads(count)
        found.append(_run(name))
        assert torch.get_num_threads() == count
    assert found[0].equal(found[1])


def test_calls_from_several_threads(with_threads):
    with_threads(2)
    with ThreadPoolExecutor(4) as pool:
        assert all(found.equal(_run("rbm")) for found in pool.map(_run, ["rbm"] * 4))


def _in_child(name):
    torch.set_num_threads(1)
    return _run(name).numpy()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
def test_a_forked_child(with_threads):
    with_threads(2)
    expected = _run("rbm").numpy()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(_in_child, ["rbm"]).get(60), expected)


def test_threads_give_way_on_a_crowded_machine_and_come_back(monkeypatch):
    crowding, now = threads._Crowding(), [0.0]
    monkeypatch.setattr(threads.time, "perf_counter", lambda: now[0])
    crowding.note(8, 0.1, 0.79)
    assert crowding.threads(8) == 8
    crowding.note(8, 0.1, 0.55)
    assert (crowding.threads(8), crowding.threads(2)) == (5, 2)
    now[0] = 2.0
    assert crowding.threads(8) == 8
