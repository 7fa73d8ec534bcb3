"""A value means the same in every batch and call: ranges, masks, and columns far from zero."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from helpers import array, model, randomise
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit

import energyql as eq
from energyql.io import binarising

QUICK = {"method": "pcd", "steps": 1, "epochs": 1}
BITS = np.random.default_rng(0).integers(0, 2, (20, 4))


def ranged(unit, low, high, size=4):
    """The mean of h is the sigmoid of the sum of the states."""
    return model(f"visible v: {unit}[{size}] with range=[{low}, {high}];hidden h: binary;couple v -- h with init=1")


def seen(compiled, rows):
    """The sum of each row's states, as the model read them."""
    return array(compiled.infer(rows, layers="h")["h"].double().logit())[:, 0]


@pytest.mark.parametrize(("low", "high"), [(1, 2), (1, 5), (0, 2), (0, 10), (-1, 1), (-1, 0), (2, 3)])
@pytest.mark.parametrize("unit", ["binary", "spin"])
def test_a_coded_answer_means_the_same_alone(unit, low, high):
    compiled = ranged(unit, low, high, size=1)
    answers = np.arange(low, high + 1)[:, None]
    chances = (answers[:, 0] - low) / (high - low)
    expected = chances if unit == "binary" else 2 * chances - 1
    np.testing.assert_allclose(seen(compiled, answers), expected, atol=1e-5)
    np.testing.assert_allclose([seen(compiled, row[None])[0] for row in answers], expected, atol=1e-5)


@given(st.lists(st.lists(st.sampled_from([0, 0, 1, 1, 7, 255]), min_size=4, max_size=4), min_size=1, max_size=7))
def test_a_few_rows_of_levels_are_read_as_levels_or_refused(rows):
    compiled = ranged("binary", 0, 255)
    if np.max(rows) == 1:
        with pytest.raises(eq.DataError, match=r"could be levels.*eq\.as_levels"):
            compiled.infer(rows)
        rows = eq.as_levels(rows)
    np.testing.assert_allclose(seen(compiled, rows), np.sum(np.asarray(rows), 1) / 255, atol=1e-4)


def test_a_binarised_data_set_is_scored_as_states(tmp_path):
    compiled = ranged("binary", 0, 255)
    np.save(tmp_path / "bits.npy", BITS)
    expected = compiled.log_likelihood(255 * BITS).rows
    for rows in (BITS, BITS.astype(float), tmp_path / "bits.npy", sparse.csr_array(BITS), pd.DataFrame(BITS)):
        assert torch.allclose(compiled.log_likelihood(rows).rows, expected)
    for row in (BITS[:1] == 1, torch.tensor(BITS[:1]).bool(), [[True] * 3 + [False]], eq.as_states({"v": BITS[:1]})):
        assert seen(compiled, row) == pytest.approx(3, abs=1e-5)


def test_one_binarised_picture_in_floats_is_states():
    compiled, picture = model("visible v: binary[64] with range=[0, 255]"), np.arange(64)[None] % 2
    randomise(compiled)
    assert compiled.free_energy(picture.astype(np.float32)) == compiled.free_energy(255 * picture)
    with pytest.raises(eq.DataError, match="could be levels"):
        compiled.free_energy(picture)


def test_a_model_remembers_what_such_rows_meant_in_training(tmp_path):
    on_bits, on_dark_rows = ranged("binary", 0, 255), ranged("binary", 0, 255)
    on_bits.fit(BITS, freeze=["v_h", "h"], valid=BITS[:3], **QUICK)
    on_dark_rows.fit(np.vstack([BITS, 200 * BITS]), freeze=["v_h", "h"], **QUICK)
    on_bits.save(tmp_path / "bits")
    assert seen(eq.load(tmp_path / "bits"), BITS[:1]) == pytest.approx(3, abs=1e-5)
    assert seen(on_dark_rows, BITS[:1]) == pytest.approx(3 / 255, abs=1e-5)
    assert seen(on_bits, [[0, 51, 255, 1]]) == pytest.approx(1.2 + 1 / 255, abs=1e-5)
    with pytest.raises(eq.DataError, match="row 1 holds only such values"):
        on_bits.infer([[0, 51, 255, 1], [0, 1, 1, 0]])
    with pytest.raises(eq.DataError, match="as_states"):
        on_dark_rows.infer(BITS)


@pytest.mark.parametrize(("unit", "low", "high"), [("binary", 0, 255), ("real(0, 1)", 0, 255), ("binary", 1, 2)])
def test_fractions_that_were_meant_for_the_unit_are_refused(unit, low, high):
    fractions = np.random.default_rng(0).random((30, 4))
    compiled = ranged(unit, low, high)
    with pytest.raises(eq.DataError, match="range.*as_states"):
        compiled.fit(fractions)
    np.testing.assert_allclose(seen(compiled, eq.as_states(fractions)), fractions.sum(1), atol=1e-4)


@pytest.mark.parametrize(
    ("unit", "low", "high"),
    [
        ("binary", 0, 255),
        ("binary", 1, 2),
        ("binary", 0, 2),
        ("spin", 0, 1),
        ("spin", 1, 2),
        ("spin", 0, 16),
        ("real(0, 1)", 0, 255),
        ("real(-1, 1)", 0, 1),
        ("real(0, 1)", 0, 10),
        ("binary", -0.3, 0.3),
    ],
)
def test_what_sample_returns_goes_back_in(unit, low, high, tmp_path):
    compiled = ranged(unit, low, high, size=2)
    drawn = compiled.sample(6, steps=3)
    least = -1 if unit in ("spin", "real(-1, 1)") else 0
    states = np.interp(drawn.to_frame().to_numpy(float), (low, high), (least, 1))
    compiled.write_samples(tmp_path / "s.npz", drawn)
    compiled.write_samples(tmp_path / "s.csv", drawn)
    for rows in (drawn["v"], drawn["v"].cpu().numpy(), drawn.to_frame(), f"{tmp_path}/s.npz:v", tmp_path / "s.csv"):
        np.testing.assert_allclose(seen(compiled, rows), states.sum(1), atol=1e-4)
    if high < 16:
        np.testing.assert_allclose(seen(compiled, drawn["v"].double().clone()), states.sum(1), atol=1e-4)
    for row in range(6):
        one = drawn["v"][row : row + 1]
        assert torch.allclose(compiled.sample(1, given={"v": one}, steps=1)["v"], one)
        assert torch.allclose(compiled.sample(1, init={"v": one}, steps=0)["v"], one)
    assert torch.allclose(compiled.energy(drawn), compiled.energy(tmp_path / "s.npz"))
    means = compiled.infer({"h": [[1]]})["v"]
    assert seen(compiled, means) == pytest.approx(float(means.sum()), abs=1e-4)


def test_pyro_and_an_estimator_read_a_range_as_other_calls_do():
    compiled = ranged("binary", 1, 2, size=1)
    for answer in (1, 2, True):
        trace = pyro.poutine.trace(compiled.to_pyro("h")).get_trace(v=[answer])
        assert trace.log_prob_sum().item() == pytest.approx(-compiled.free_energy([[answer]]).item())
    for low, high in ((1, 2), (0, 255)):
        text = ranged("binary", low, high).spec.source
        fitted = eq.Estimator(text, fit_args=QUICK).fit(np.where(BITS, high, low))
        expected = fitted.transform(np.where(BITS[:1], high, low))
        for row in (BITS[:1] == 1, eq.as_states(BITS[:1])):
            np.testing.assert_allclose(fitted.transform(row), expected)


def test_a_label_that_is_a_number():
    compiled = model('visible y: categorical("1", "2", "3")')
    randomise(compiled)
    column, expected = pd.DataFrame({"y": [1, 3, None]}), compiled.free_energy(np.array([0, 2, -1]))
    for data in (column, {"y": column}, {"y": column.y}, ["1", "3", None]):
        assert torch.equal(compiled.free_energy(data), expected)
    assert compiled.sample(1, given={"y": 3})["y"].item() == 2
    with pytest.raises(eq.DataError, match='could be the label "1", or position 1'):
        compiled.sample(1, given={"y": 1})


def test_a_coded_column_is_filled_with_its_codes():
    compiled = model("visible smoker: binary with range=[1, 2];visible ill: binary with range=[1, 2]")
    compiled.set_params({"smoker.bias": [1], "ill.bias": [-1]})
    filled = compiled.infer(pd.DataFrame({"smoker": [1, None], "ill": [None, "yes"]})).to_frame()
    assert filled["smoker"].tolist() == [1, 2] and filled["ill"].tolist() == ["1", "yes"]
    assert set(compiled.sample(200)["smoker"].flatten().tolist()) == {1, 2}


@given(st.integers(0, 2**32), st.sampled_from(["binary", "spin"]))
def test_a_grey_rows_likelihood_ignores_its_place_and_its_batch(seed, unit):
    compiled, rng = ranged(unit, 0, 255, size=9), np.random.default_rng(seed)
    rows, order = rng.integers(2, 256, (6, 9)), rng.permutation(6)[:3]
    whole = compiled.log_likelihood(rows).rows
    assert torch.allclose(compiled.log_likelihood(rows[order].astype(np.float32)).rows, whole[order], atol=1e-9)


@pytest.mark.parametrize("size", [3, 300])
def test_grey_rows_score_their_expected_likelihood(size):
    compiled = model(f"visible v: binary[{size}]")
    bias = randomise(compiled)["v.bias"]
    chances = np.random.default_rng(0).random((4000, size))
    expected = chances @ np.log(expit(bias)) + (1 - chances) @ np.log(expit(-bias))
    errors = array(compiled.log_likelihood(chances).rows) - expected
    assert abs(errors.mean()) < 5 * errors.std() / len(errors) ** 0.5


def test_the_noise_for_scoring_is_splitmix64():
    """The generator's first outputs from the seed 0."""
    states = binarising._GOLDEN * np.arange(1, 3, dtype=np.uint64)
    assert binarising._mixed(states).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


MASKED = np.ma.masked_equal([[1, -9999], [-9999, 0]], -9999)


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
@pytest.mark.parametrize("unit", ["gaussian", "binary", "categorical(3)"])
@pytest.mark.parametrize(
    "masked",
    [
        lambda: MASKED,
        lambda: MASKED.astype(np.float32),
        lambda: list(MASKED),
        lambda: {"v": MASKED},
        lambda: torch.masked.masked_tensor(torch.tensor(MASKED.data), torch.tensor(~MASKED.mask)),
        lambda: {"a": pd.array([1, None], "Int64"), "b": MASKED[:, 1]},
        lambda: [[1, pd.NA], [None, 0]],
    ],
)
def test_a_masked_cell_is_a_missing_one(unit, masked):
    compiled = model(f'visible v: {unit}[2] with columns=["a", "b"];hidden h: binary[2];couple v -- h')
    randomise(compiled)
    assert torch.equal(compiled.free_energy(masked()), compiled.free_energy([[1, np.nan], [np.nan, 0]]))


def test_masks_are_honoured_wherever_arrays_go():
    rows = np.ma.masked_equal(np.where(np.eye(20, 4), -9999, BITS), -9999)
    assert "binary[4]" in eq.starter_model(rows)
    estimator = eq.Estimator("visible v: binary[4]\nhidden h: binary[2]\ncouple v -- h", fit_args=QUICK).fit(rows)
    assert np.array_equal(estimator.transform(rows), estimator.transform(rows.astype(float).filled(np.nan)))
    assert eq.bio.sequences(MASKED) == ["AX", "X-"]
    for call in (
        lambda: model("visible v: binary[2]").set_params({"v.bias": MASKED[0]}),
        lambda: model("visible v: binary[2]").fit(np.eye(2), weights=MASKED[0]),
        lambda: model("const c;visible v: binary[2];energy v @ c", consts={"c": MASKED[0]}),
    ):
        with pytest.raises(eq.EnergyQLError, match="NaN|nan|finite"):
            call()


@pytest.mark.parametrize("origin", [1.7e9, -4e12])
@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("visible t: gaussian;visible y: gaussian;couple t -- y", {"method": "exact", "steps": 1, "epochs": 60}),
        ("input t: gaussian;visible y: gaussian;couple t -- y", {"method": "exact", "steps": 1, "epochs": 60}),
        (None, {}),
    ],
)
def test_a_column_far_from_zero_keeps_its_precision(origin, text, options, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    table = pd.DataFrame({"t": origin + 10 * x, "y": x + 0.3 * rng.normal(size=600)})
    compiled = model(text or eq.starter_model(table))
    compiled.fit(table, **options)
    compiled.save(tmp_path / "m")
    loaded = eq.load(tmp_path / "m")
    fresh = model(text or eq.starter_model(table))
    fresh.load_state_dict(compiled.state_dict())
    assert fresh.log_likelihood(table).value == loaded.log_likelihood(table).value
    assert (loaded.infer(table[["t"]]).to_frame().y - table.y).std() < 0.35
    if "input" not in (text or ""):
        assert loaded.sample(2000).to_frame().t.std() == pytest.approx(10, rel=0.15)


def test_usual_columns_stay_in_float32():
    compiled = model("visible v: gaussian[4]")
    compiled.fit(
        np.column_stack([2008 + BITS[:, 0], np.full(20, 1.7e9), 0.3 + 1e-16 * BITS[:, 0], BITS[:, 1]]), **QUICK
    )
    assert compiled.dtype == torch.float32


@pytest.mark.parametrize("unit", ["binary", "real(0, 1)"])
def test_a_range_far_from_zero_keeps_its_precision(unit, backend):
    offsets = np.array([[0, 25, 50, 100.0]] * 70)
    compiled = ranged(unit, 1_700_000_000, 1_700_000_100)
    np.testing.assert_allclose(seen(compiled, 1.7e9 + offsets), 1.75, atol=1e-4)
