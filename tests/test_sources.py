"""Sparse matrices, memory maps, data sets, folders of images and alignments; and `missing=drop`."""

import tracemalloc

import numpy as np
import pytest
import torch
from helpers import all_states, array, assert_mean, model, normalised, numeric_gradient, one_step_gradient, randomise
from PIL import Image
from scipy import sparse
from scipy.special import logsumexp, softmax
from torch.utils.data import DataLoader, TensorDataset

import energyql as eq

RBM = "visible v: binary[16];hidden h: binary[3];couple v -- h"
ROWS = np.random.default_rng(0).integers(0, 2, (40, 16))


def mapped(path, values):
    np.save(path / "rows.npy", values)
    return path / "rows.npy"


SOURCES = {
    "csr": lambda _: sparse.csr_array(ROWS),
    "coo": lambda _: sparse.coo_matrix(ROWS.astype(bool)),
    "sparse tensor": lambda _: torch.tensor(ROWS).to_sparse(),
    "sparse file": lambda path: sparse.save_npz(path / "s.npz", sparse.csr_array(ROWS)) or path / "s.npz",
    "big-endian map": lambda path: mapped(path, ROWS.astype(">f8")),
    "transposed map": lambda path: mapped(path, np.asfortranarray(ROWS)),
    "data set": lambda _: TensorDataset(torch.tensor(ROWS), torch.arange(40)),
    "loader": lambda _: DataLoader([{"v": row, "name": "x"} for row in ROWS], 7),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_trains_to_the_same_bits(kind, tmp_path, backend):
    source, before, found = SOURCES[kind](tmp_path), torch.get_rng_state(), []
    for data in (ROWS.astype(np.uint8), source):
        found.append(model(RBM))
        found[-1].fit(data, method="pcd", steps=1, epochs=3, batch_size=8)
    assert torch.equal(*(trained.params["v_h"] for trained in found)) and torch.equal(before, torch.get_rng_state())
    assert torch.equal(found[0].free_energy(source), found[0].free_energy(ROWS))


def test_a_wide_sparse_matrix_is_never_dense_at_once():
    matrix = sparse.eye_array(3000, 20_000, format="csr")
    compiled = model("visible v: binary[20000];hidden h: binary[2];couple v -- h")
    tracemalloc.start()
    compiled.fit(matrix, method="pcd", steps=1, epochs=1, batch_size=20)
    assert compiled.infer(matrix)["h"].shape == (3000, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 20_000 * 4 / 2


def test_a_wrong_cell_of_a_sparse_matrix_is_named():
    with pytest.raises(eq.DataError, match="row 2, cell 5 is 7"):
        model(RBM).fit(sparse.coo_array(([7], ([2], [5])), (4, 16)))


def test_a_folder_of_images(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 3, 5), np.uint8)
    for number, image in enumerate(pixels):
        (tmp_path / ["cat", "dog"][number // 2]).mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / ["cat", "dog"][number // 2] / f"{number}.PNG")
    compiled = model(
        'visible x: real(-1, 1)[1, 3, 5];visible y: categorical("dog", "cat");couple x -- y with init=normal(1)'
    )
    expected = compiled.energy({"x": pixels / 127.5 - 1, "y": [1, 1, 0, 0]})
    assert torch.allclose(compiled.energy(tmp_path), expected, atol=1e-5)
    assert eq.compile_string(eq.starter_model(tmp_path)).fit(tmp_path, epochs=1)
    Image.new("L", (9, 9)).save(tmp_path / "dog" / "odd.png")
    with pytest.raises(eq.DataError, match="odd.png' is 9 x 9 pixels, but '.*0.PNG' is 5 x 3"):
        compiled.energy(tmp_path)


FASTA = ">one\nAC-D\n>two\nWXY-\n"


@pytest.mark.parametrize(
    "text",
    [
        FASTA,
        "\ufeff" + FASTA.replace("\n", "\r\n\r\n"),
        FASTA.lower(),
        "My family\n" + FASTA.replace("C", "C \n ").replace("-", "."),
        FASTA.replace("AC", "AkkC"),
    ],
)
def test_an_alignment_as_people_save_it(text, tmp_path):
    (tmp_path / "a.fasta").write_bytes(text.encode())
    assert eq.bio.read_fasta(tmp_path / "a.fasta").tolist() == [[1, 2, 0, 3], [19, -1, 20, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FASTA + ">three\nACD\n", r"row 2 \('three'\) has 3 sites"),
        (FASTA.replace("Y", "7"), "row 1, site 2: unknown letter '7'"),
        ("ACD", "no sequences"),
    ],
)
def test_a_bad_alignment_is_named_with_its_row(text, message, tmp_path):
    (tmp_path / "a.fasta").write_text(text)
    with pytest.raises(eq.DataError, match=message):
        eq.bio.read_fasta(tmp_path / "a.fasta")


@pytest.mark.parametrize("sites", [10, 70])
def test_sequence_weights(sites, backend):
    rng = np.random.default_rng(0)
    msa = np.where(
        rng.random((700, sites)) < 0.12,
        rng.integers(0, 21, (700, sites)),
        rng.integers(0, 21, (3, sites))[rng.integers(3, size=700)],
    )
    assert np.array_equal(eq.bio.weights(msa), 1 / (5 * (msa[:, None] == msa).sum(2) >= 4 * sites).sum(1))


@pytest.mark.parametrize("text", ["couple v -- v", "hidden h: drelu[4];couple v -- h"])
def test_contacts_find_a_planted_pair_and_scores_follow_it(text, tmp_path):
    msa = np.random.default_rng(0).integers(1, 3, (1500, 6))
    msa[:, 4] = msa[:, 1] + 2
    compiled = model(f"visible v: categorical(21)[6];{text}")
    compiled.fit(msa, method="pcd", steps=3, epochs=25)
    contacts, scores = eq.bio.contacts(compiled), eq.bio.mutation_scores(compiled, "AAAADA")
    assert np.allclose(contacts, contacts.T, atol=1e-5) and divmod(int(np.triu(contacts).argmax()), 6) == (1, 4)
    assert scores[0, 1] == pytest.approx(0, abs=1e-4) and scores[1, 2] < scores[0, 2] - 1
    compiled.write_samples(tmp_path / "s.fasta", drawn := compiled.sample(5, steps=3))
    assert np.array_equal(eq.bio.read_fasta(tmp_path / "s.fasta"), drawn["v"])


# The second is the same model, written so that it takes the general path.
DROPPED = [
    "visible v: categorical(3)[4] with missing=drop;hidden h: binary[2];couple v -- h as W",
    "visible v: categorical(3)[4] with missing=drop;hidden h: binary[2];param W[12, 2];energy -flatten(v) @ W @ h",
]
RATINGS = np.array([[2, -1, 0, -1], [-1, -1, -1, 1], [0, 1, 2, 2], [-1, -1, -1, -1]])


def submodel(params, row):
    """-E for each state of h, with only the cells that the row has."""
    have, hidden = np.flatnonzero(row >= 0), all_states([0, 1], 2)
    field = params["h.bias"] + params["W"].reshape(4, 3, 2)[have, row[have]].sum(0)
    return params["v.bias"][have, row[have]].sum() + hidden @ field


def log_probability(params, row):
    others = np.tile(row, (3 ** (row >= 0).sum(), 1))
    others[:, row >= 0] = all_states(range(3), (row >= 0).sum())
    return logsumexp(submodel(params, row)) - logsumexp([submodel(params, other) for other in others])


@pytest.mark.parametrize("text", DROPPED)
def test_a_dropped_cell_is_no_part_of_its_rows_model(text):
    params = randomise(compiled := model(text))
    stored = sparse.coo_array((RATINGS[RATINGS >= 0], np.nonzero(RATINGS >= 0)), (4, 4))
    posterior = [softmax(submodel(params, row)) @ all_states([0, 1], 2) for row in RATINGS]
    for data in (RATINGS, stored):
        assert np.allclose(
            array(compiled.free_energy(data)), [-logsumexp(submodel(params, row)) for row in RATINGS], atol=1e-5
        )
        assert np.allclose(
            array(compiled.log_likelihood(data).rows), [log_probability(params, row) for row in RATINGS], atol=1e-5
        )
        assert np.allclose(array(compiled.infer(data)["h"]), posterior, atol=1e-5)
    drawn = compiled.sample(4000, given=RATINGS[0])
    assert list(drawn) == ["v", "h"] and (drawn["v"][:, 0] == 2).all()
    assert_mean(drawn["h"], posterior[0])


def test_a_dropped_cell_is_predicted_as_if_it_were_added():
    params = randomise(compiled := model(DROPPED[0]))
    expected = softmax([logsumexp(submodel(params, np.array([2, k, 0, -1]))) for k in range(3)])
    assert np.allclose(array(compiled.infer(RATINGS)["v"])[0, :2], [[0, 0, 1], expected], atol=1e-5)
    assert np.allclose(array(compiled.infer(RATINGS, cells=([2, 0], [1, 1]))["v"]), [[0, 1, 0], expected], atol=1e-5)


@pytest.mark.parametrize("text", DROPPED)
def test_the_gradient_under_drop(text, backend):
    params = randomise(compiled := model(text))
    exact = numeric_gradient(lambda at: np.mean([log_probability(at, row) for row in RATINGS]), params)
    found = one_step_gradient(compiled, np.tile(RATINGS, (2500, 1)), method="cd", steps=12)
    assert all(np.allclose(found[name], exact[name], atol=0.015) for name in exact)


def planted(users, items, each, strength=1.0):
    """Stars from three factors, as a sparse matrix with a few busy users and popular items, and other cells."""
    rng = np.random.default_rng(0)
    liking = strength * rng.normal(size=(users, 3)) @ rng.normal(size=(3, items)) + rng.normal(size=(users, items))
    chances = np.outer(*(rng.lognormal(-0.5, 1, n) for n in (users, items))) * each / items
    rated, asked = (rng.random(liking.shape) < chances for _ in range(2))
    return np.rint(2 + liking / 2).clip(0, 4), rated, asked & ~rated


@pytest.mark.parametrize(
    ("unit", "hidden", "coupling"),
    [
        ("gaussian", "binary[64]", "v -- h"),
        ("gaussian", "spin[2, 4]", "h -- v"),
        ("categorical(5)", "binary[32]", "v -- h"),
        ("binomial(4)", "binary[32]", "h -- v"),
    ],
)
def test_sparse_ratings_are_learned_in_one_epoch(unit, hidden, coupling):
    stars, rated, asked = planted(3000, 1000, 25)
    matrix = sparse.csr_array((stars[rated], rated.nonzero()), stars.shape)
    compiled = model(f"visible v: {unit}[1000] with missing=drop;hidden h: {hidden};couple {coupling}")
    compiled.fit(matrix, epochs=1)
    guess = array(compiled.infer(matrix, cells=asked)["v"])
    assert np.std((guess @ np.arange(5) if guess.ndim > 1 else guess) - stars[asked]) < 0.9 * np.std(stars[asked])


def test_ratings_without_factors_keep_their_small_random_weights():
    stars, rated, _ = planted(2000, 300, 20, strength=0)
    compiled = model("visible v: gaussian[300] with missing=drop;hidden h: binary[8];couple v -- h")
    before = array(compiled.params["v_h"]).copy()
    compiled.fit(np.where(rated, stars, np.nan), epochs=1, lr=1e-9)
    assert np.allclose(array(compiled.params["v_h"]), before, atol=1e-6)


@pytest.mark.parametrize("unit", ["gaussian", "binary", "categorical(2)"])
@pytest.mark.parametrize("rows", [np.where(np.eye(3), 1, np.nan), np.full((2, 3), np.nan), np.ones((1, 3)), np.eye(2)])
def test_the_least_of_ratings_train(unit, rows):
    compiled = model(f"visible v: {unit}[{rows.shape[1]}] with missing=drop;hidden h: binary[4];couple v -- h")
    compiled.fit(rows, epochs=2)
    assert all(value.isfinite().all() for value in compiled.params.values())


def test_chosen_cells_are_those_of_the_whole_layer():
    randomise(compiled := model("visible v: binary[2, 3];hidden h: binary[2];couple v -- h"))
    rows = np.where(np.random.default_rng(0).random((9, 2, 3)) < 0.4, np.nan, 1)
    whole, mask = compiled.infer(rows)["v"], np.isnan(rows)
    for cells in (mask, np.nonzero(mask), np.nonzero(mask.reshape(9, 6))):
        assert torch.allclose(compiled.infer(rows, cells=cells)["v"], whole[mask], atol=1e-6)
    with pytest.raises(eq.DataError, match="do not fit"):
        compiled.infer(rows, cells=([9], [0]))


def test_small_models_are_drawn_exactly_given_cells_and_inputs():
    params = randomise(
        compiled := model("input c: binary;visible v: binary[3];hidden h: spin[2];couple c, v -- h"), 1.5
    )
    v, h = np.hsplit(all_states([0, 1], 4) * [1, 1, 2, 2] - [0, 0, 1, 1], 2)
    v = np.column_stack([np.ones(16), v])
    probability = normalised(
        -v @ params["v.bias"] - ((v @ params["v_h"] + params["c_h"] + params["h.bias"]) * h).sum(1)
    )[0]
    drawn = compiled.sample(20_000, given={"c": 1, "v": [1, np.nan, np.nan]})
    assert_mean(torch.cat([drawn["v"], drawn["h"]], 1), probability @ np.hstack([v, h]))
