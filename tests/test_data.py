"""Binding data, and checkpoints."""

import json
import math
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import array, model, parameters, randomise

import energyql as eq

RBM = "visible v: binary[2, 3]; hidden h: binary[4]; couple v -- h"
ROWS = np.random.default_rng(0).integers(0, 2, (9, 6))


def changed(value, row=4):
    data = ROWS.astype(float)
    data[row, 2] = value
    return data


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        (RBM, changed(200), r"layer 'v', row 4, cell 2 is 200.*range=\[0, 255\]"),
        (RBM, changed(math.inf), "row 4.*is inf.*NaN"),
        (RBM, ROWS * 2 - 1, "spin units"),
        (RBM, ROWS[:0], "no rows"),
        (RBM, ROWS[:, :5], r"needs data of shape \[rows, 2, 3\] or \[rows, 6\], not \[9, 5\]"),
        (RBM, ROWS.reshape(9, 3, 2), r"not \[9, 3, 2\]"),
        (RBM, ROWS.T, "transpose it"),
        (RBM, ROWS[0], r"data\[None\]"),
        (RBM, [[0, 1], [1]], "rows of one length"),
        (RBM, [["a"] * 6], "not an array of numbers"),
        (RBM, {"V": ROWS}, "did you mean 'v'"),
        (RBM, {"v": ROWS, "h": ROWS[:, :4]}, "'h' is hidden"),
        (RBM, None, "no data"),
        (RBM, "absent.npz", "cannot read 'absent.npz'"),
        ("visible v: binary[6] with range=[0, 16]", changed(17), "row 4.*0 to 16"),
        ("visible s: spin[6]", ROWS, r"takes -1 or \+1.*range=\[0, 1\]"),
        ("visible y: categorical(3)", [1, 2, 3], "row 2.*number the categories from 0"),
        ("visible y: categorical(3)", [0, 1.5], "row 1.*whole numbers"),
        ("visible y: categorical(3)", np.eye(3), "not one-hot"),
        ('visible y: categorical("cat", "dog")', ["cat", "dogg"], "row 1: unknown label 'dogg'; did you mean 'dog'"),
        ("visible n: poisson", [1, -1], "row 1.*from 0 up"),
        ("visible n: binomial(3)", [1, 5], r"declare binomial\(5\)"),
        ("visible n: multinomial(3)[2]", [[1, 2], [2, 2]], "row 1: the counts sum to 4, not 3"),
        ("visible x: rectified", [1, -0.1], "row 1.*0 and above"),
        ("visible x: gaussian", [1, 1e300], "row 1.*finite"),
        (
            "input x: gaussian; visible v: binary; couple x -- v",
            {"x": [1, math.nan], "v": [0, 1]},
            "row 1: an input cannot be missing",
        ),
        ("visible a: binary; visible b: binary", {"a": [0, 1], "b": [1]}, "a has 2, b has 1"),
        ("visible a: binary; visible b: binary", [0, 1], "say which layer"),
    ],
)
def test_wrong_data_is_named_and_changes_nothing(text, data, message):
    compiled = model(text)
    before = parameters(compiled)
    with pytest.raises(eq.DataError, match=message):
        compiled.fit(data)
    np.testing.assert_equal(parameters(compiled), before)


@pytest.mark.parametrize(
    ("weights", "message"), [([1] * 8, "9 rows"), ([0] * 9, "all weights"), ([1] * 8 + [-1], "row 8")]
)
def test_wrong_weights(weights, message):
    with pytest.raises(eq.DataError, match=message):
        model(RBM).fit(ROWS, weights=weights)


def test_every_form_of_the_same_data_scores_and_trains_alike(tmp_path, backend):
    np.save(tmp_path / "x.npy", ROWS.astype(np.uint8))
    np.savez(tmp_path / "named.npz", v=ROWS, other=1)
    np.savez_compressed(tmp_path / "two.npz", a=ROWS * 255, b=ROWS[:1])
    forms = [
        ROWS, ROWS.tolist(), ROWS.astype(bool), ROWS.astype(">f8"), ROWS.astype(np.uint16), ROWS.astype(np.float16),
        ROWS * 255.0, np.asfortranarray(ROWS), ROWS[::-1].copy()[::-1], ROWS.reshape(9, 1, 2, 3), torch.tensor(ROWS).bool(),
        {"v": ROWS}, tmp_path / "x.npy", tmp_path / "named.npz", f"{tmp_path}/two.npz:a",
    ]  # fmt: skip
    scores = []
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for form in forms:
            rbm = model(RBM.replace("[2, 3]", "[2, 3] with range=[0, 255]"))
            rbm.fit(form, method="exact", steps=1, epochs=3)
            scores.append(rbm.log_likelihood(form).value)
            rbm.fit(form, method="pcd", steps=1, epochs=3)
    np.testing.assert_allclose(scores, scores[0], atol=1e-5)


def test_grey_levels_are_probabilities_and_likelihoods_use_true_draws(backend):
    data = np.tile(np.array([0, 1, 64, 128, 255], np.uint8), (4000, 1))
    pixels = model("visible v: binary[5] with range=[0, 255]; hidden h: binary; couple v -- h")
    pixels.set_params({"v.bias": np.zeros(5)})
    pixels.fit(data, method="pcd", steps=1, epochs=20)
    np.testing.assert_allclose(array(pixels.infer(np.full((1, 5), np.nan))["v"])[0], data[0] / 255, atol=0.02)
    estimate = pixels.log_likelihood(data)
    chances = data[0, 1:4] / 255
    entropy = -(chances * np.log(chances) + (1 - chances) * np.log(1 - chances)).sum()
    assert estimate.value == pytest.approx(-entropy, abs=0.1)
    assert estimate.value == pytest.approx(pixels.log_likelihood(data[:1]).value, abs=1e-9)


def test_energy_is_differentiable():
    rbm = model("visible x: gaussian[2]; hidden h: binary; couple x -- h with init=2")
    x = torch.tensor([[0.5, -1.0]], requires_grad=True)
    rbm.energy({"x": x, "h": [[1]]}).sum().backward()
    assert x.grad.tolist() == [[-1.5, -3]] and rbm.params["x_h"].grad.tolist() == [[-0.5], [1]]
    with pytest.raises(eq.DataError, match="'h' lacks"):
        rbm.energy(x)


def test_a_free_energy_out_of_reach_says_why():
    with pytest.raises(eq.EnergyQLError, match="2\\^500 states of h1"):
        eq.compile("dbm").free_energy(np.zeros((1, 784)))


def test_set_params_checks_all_before_setting_any():
    rbm = model(RBM)
    for wrong, message in (
        ({"v_h": np.ones((4, 6))}, "transpose it"),
        ({"w": 1}, "unknown parameter"),
        ({"v.bias": [math.nan] * 6}, "NaN"),
    ):
        with pytest.raises(eq.EnergyQLError, match=message):
            rbm.set_params({"h.bias": np.ones(4)} | wrong)
    assert not rbm.params["h.bias"].any()


def test_a_checkpoint_holds_the_whole_model(tmp_path):
    text = "const n = 1; const G; visible v: gaussian[n]; hidden a: spin[3]; hidden b: binary[2]; couple v -- a; couple a -- b: edges(G)"
    saved = model(text, consts={"n": 6, "G": [[0, 1], [2, 0]]}, dtype=torch.float64)
    saved.fit(ROWS, epochs=3)
    saved.save(tmp_path / "deep" / "model.safetensors")
    loaded = eq.load(tmp_path / "deep" / "model.safetensors")
    np.testing.assert_equal(parameters(loaded), parameters(saved))
    assert loaded.dtype == torch.float64 and loaded.history == saved.history
    for one in (saved, loaded):
        one.fit(ROWS, epochs=3)
    np.testing.assert_equal(parameters(loaded), parameters(saved))
    assert os.listdir(tmp_path / "deep") == ["model.safetensors"]


@pytest.mark.parametrize("top", ["", "; hidden g: binary[3]; couple h -- g"])
@pytest.mark.parametrize("stop", [2, 130, 260])
def test_an_interrupted_run_resumes_to_the_same_bits(tmp_path, backend, top, stop):
    calls, data = iter(range(10**6)), np.tile(ROWS, (12, 1))

    def interrupt(*_):
        if next(calls) == stop:
            raise KeyboardInterrupt

    settings = {"epochs": 300 if not top else 110, "batch_size": 108 if top else 36, "steps": 1}
    unbroken, broken = model(RBM + top), model(RBM + top)
    unbroken.fit(data, **settings)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(data, checkpoint=tmp_path / "run", callbacks=[interrupt], **settings)
    resumed = eq.load(tmp_path / "run")
    resumed.fit(data, **settings)
    np.testing.assert_equal(parameters(resumed), parameters(unbroken))


def test_a_failed_write_leaves_the_previous_file(tmp_path, monkeypatch):
    rbm = model(RBM)
    rbm.save(tmp_path / "m")
    before = (tmp_path / "m").read_bytes()
    randomise(rbm)

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(eq.CheckpointError, match="No space left"):
        rbm.save(tmp_path / "m")
    assert (tmp_path / "m").read_bytes() == before and os.listdir(tmp_path) == ["m"]


def test_files_that_are_no_checkpoint(tmp_path):
    model(RBM).save(tmp_path / "whole")
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:-9])
    torch.save({}, tmp_path / "pickle")
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "foreign")
    safetensors.torch.save_file({}, tmp_path / "newer", {"format": "energyql", "format_version": "99"})
    about = {
        "format": "energyql",
        "format_version": "1",
        "source": "visible v: binary",
        "details": json.dumps({"dtype": "float32"}),
    }
    safetensors.torch.save_file({}, tmp_path / "hollow", about)
    expected = {
        "cut": "truncated",
        "pickle": "not a checkpoint",
        "foreign": "not an EnergyQL",
        "newer": "version 99",
        "hollow": "missing",
        "none": "no such",
    }
    for name, message in expected.items():
        with pytest.raises(eq.CheckpointError, match=message):
            eq.load(tmp_path / name)


def test_a_scored_run_of_format_version_1_resumes():
    """Stopped in its second cycle, with a tenth of these rows set aside."""
    rows = np.tile(ROWS, (14, 1))
    loaded = eq.load(Path(__file__).parent / "checkpoints" / "version1_scored.safetensors")
    first_cycle, epochs = dict(loaded.history[0]), []
    history = loaded.fit(rows, epochs=1500, callbacks=[lambda _, record: epochs.append(record["epoch"])])
    assert epochs[0] == 301 and history[0] == first_cycle and loaded.log_likelihood(rows).value > -2.6


def test_format_version_1_still_opens():
    """A belief network, saved in the middle of its last stage."""
    loaded = eq.load(Path(__file__).parent / "checkpoints" / "version1.safetensors")
    assert loaded.log_likelihood(ROWS).value == pytest.approx(-4.070958, abs=1e-5)
    assert loaded.fit(ROWS, epochs=40)[0]["stage"] == 1
