"""What model files mean, and what wrong ones are told."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import array, model, randomise
from hypothesis import given
from hypothesis import strategies as st
from lark import Lark
from scipy import signal, special

import energyql as eq
from energyql.language.check import check
from energyql.language.sources import GRAMMAR, bundled_models
from energyql.planning.layout import Structure
from energyql.planning.plan import Plan

WRONG = (Path(__file__).parent / "wrong_programs.txt").read_text(encoding="utf-8").strip().split("\n\n")[1:]


def planned(text):
    return Plan(Structure(check(text)))


@pytest.mark.parametrize("case", WRONG, ids=range(len(WRONG)))
def test_a_wrong_program(case):
    source, *expected = case.split("\n! ")
    with pytest.raises(eq.CompileError) as raised:
        planned(source)
    found = raised.value.diagnostics
    assert [f"{d.line}:{d.column}" for d in found] == [line.split()[0] for line in expected], str(raised.value)
    for diagnostic, line in zip(found, expected, strict=True):
        assert line.split(" ", 1)[1] in diagnostic.message


def test_an_error_shows_its_line_and_a_caret():
    with pytest.raises(eq.CompileError) as raised:
        check("visible 像素: binry[3]", "a.eqm")
    assert str(raised.value).split("\n") == [
        "a.eqm:1:13: error: unknown unit 'binry'; did you mean 'binary'?",
        "    visible 像素: binry[3]",
        "                  ^",
    ]


def test_the_grammar_has_no_conflict(caplog):
    with caplog.at_level("DEBUG", "lark"):
        Lark(GRAMMAR.read_text(encoding="utf-8"), parser="lalr", debug=True)
    assert "conflict" not in caplog.text.lower()


def test_files_as_people_save_them(tmp_path):
    text = "\ufeff# 注释\r\nconst n = [1,\r\n  2]  # (\r\n\r\nvisible\t可见: binary[n]\r\nhidden छिपा: spin\r\ncouple 可见--छिपा\r\n"
    (tmp_path / "m.eqm").write_bytes(text.encode())
    assert eq.compile(tmp_path / "m.eqm").params["可见_छिपा"].shape == (2, 1)


def test_keywords_and_attributes_can_be_names():
    odd = model(
        "visible input: binary; hidden energy: binary; param train; param keys; couple input -- energy; energy train * keys * input"
    )
    assert set(odd.params) == {"input.bias", "energy.bias", "train", "keys", "input_energy"}


def test_consts_can_be_set():
    text = "const n = 2; const G; visible s: spin[n * 2]; couple s -- s: edges(G)"
    assert model(text, consts={"n": 3, "G": torch.tensor([[0, 5]])}).params["s.bias"].shape == (6,)
    with pytest.raises(eq.CompileError, match="no const 'm' to set"):
        model(text, consts={"m": 3, "G": [[0, 1]]})


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("-x^2", lambda x, w: -(x**2)),
        ("2^-x^2", lambda x, w: 2 ** (-(x**2))),
        ("1 - x - x / 2 / 4", lambda x, w: 1 - x - x / 8),
        ("x @ w", lambda x, w: x @ w),
        ("transpose(w) @ x[0]", lambda x, w: w.T @ x[0]),
        ("reshape(x, 2, 1, 3) @ w", lambda x, w: x.reshape(2, 1, 3) @ w),
        ("x[:, None] * w[::-1, -1]", lambda x, w: x[:, None] * w[::-1, -1]),
        ("x[[1, 0, 1], [2, 2, 0]] + x[..., 1:][0, 0]", lambda x, w: x[[1, 0, 1], [2, 2, 0]] + x[0, 1]),
        (
            "mean(x, axis=0) * logsumexp(x) - logsumexp(w, axis=-1)",
            lambda x, w: x.mean(0) * special.logsumexp(x) - special.logsumexp(w, -1),
        ),
        ("roll(x, 1) + roll(x, -1, axis=1)", lambda x, w: np.roll(x, 1) + np.roll(x, -1, 1)),
        ("concat(x, transpose(w), axis=0)", lambda x, w: np.concatenate([x, w.T])),
        ("[x[0, 0], 2, w[1, 1]]", lambda x, w: np.array([x[0, 0], 2, w[1, 1]])),
        ('einsum("ai,bi,ij->jab", x, x, w)', lambda x, w: np.einsum("ai,bi,ij->jab", x, x, w)),
        ('einsum("ii", x[:, :2]) * einsum("ij,jk", x, w)', lambda x, w: np.trace(x[:, :2]) * (x @ w)),
        ('rearrange(x, "a b -> (b a)")', lambda x, w: x.T.ravel()),
        (
            "softplus(x) + relu(x) * silu(x) - sigmoid(x)",
            lambda x, w: np.logaddexp(0, x) + (np.maximum(x, 0) * x - 1) * special.expit(x),
        ),
        (
            "sqrt(abs(x)) * log(exp(x) + 1) + sin(x) / (2 + cos(tanh(x)))",
            lambda x, w: np.abs(x) ** 0.5 * np.logaddexp(0, x) + np.sin(x) / (2 + np.cos(np.tanh(x))),
        ),
    ],
)
def test_expressions_mean_what_they_do_in_numpy(written, expected):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(5, 2, 3)), rng.normal(size=(3, 4))
    probe = rng.normal(size=np.shape(expected(x[0], w)))
    consts = {"probe": probe, "start": w}
    text = f"const probe; const start; visible x: real(-9, 9)[2, 3]; param w[3, 4] with init=start; energy sum(probe * ({written}))"
    found = model(text, consts=consts, dtype=torch.float64).energy(x)
    np.testing.assert_allclose(array(found), [(probe * expected(row, w)).sum() for row in x], rtol=1e-9)


def _terms(depth):
    leaves = st.sampled_from(["a", "b", "roll(a, 1)", "b[::-1]", "w", "2", "a[0]", "(a @ M)", "(M @ b)", "sum(a)"])
    if not depth:
        return leaves
    parts = _terms(depth - 1)
    return st.one_of(
        leaves, st.builds("({} {} {})".format, parts, st.sampled_from("+-**"), parts), parts.map("({})^2".format)
    )


@given(_terms(3), st.sampled_from(["binary", "spin", "binomial(2)"]))
def test_lowering_keeps_the_energy(term, unit):
    text = f"visible a: {unit}[3] with bias=none; visible b: spin[3] with bias=none; param w[3]; param M[3, 3]; energy sum({term} + b)"
    compiled, rng = model(text, dtype=torch.float64), np.random.default_rng(0)
    p, a, b = randomise(compiled), rng.choice([-(unit == "spin"), 1], (6, 3)), rng.choice([-1, 1], (6, 3))
    python = {"roll": np.roll, "sum": np.sum, **p}
    expected = [np.sum(eval(term.replace("^", "**"), python | {"a": x, "b": y}) + y) for x, y in zip(a, b, strict=True)]
    counting = np.log(2) * a.sum(1) * ("binomial" in unit)
    np.testing.assert_allclose(array(compiled.energy({"a": a, "b": b})) + counting, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("arrow", ["v -- h", "h -> v"])
def test_a_strided_padded_convolution(arrow):
    net = model(
        f"visible v: binary[2, 6, 6] with bias=channel; hidden h: spin[3, 3, 3] with bias=none; couple {arrow}: conv(3, stride=2, padding=1) as W"
    )
    p, rng = randomise(net), np.random.default_rng(0)
    assert p["W"].shape == (3, 2, 3, 3) and p["v.bias"].shape == (2,)
    h = rng.choice([-1, 1], (3, 3, 3))

    def drive(v):
        padded = np.pad(v, ((0, 0), (1, 1), (1, 1)))
        return p["v.bias"] @ v.sum((1, 2)) + sum(
            (signal.correlate(padded, p["W"][c], "valid")[0, ::2, ::2] * h[c]).sum() for c in range(3)
        )

    expected = special.expit([drive(pixel.reshape(2, 6, 6)) for pixel in np.eye(72)])
    np.testing.assert_allclose(array(net.infer({"h": h[None]})["v"]).ravel(), expected, atol=1e-5)


def test_weights_as_the_energy_uses_them():
    net = model(
        "visible y: categorical(2)[2]; visible s: spin[2, 3]; param J with init=0.5; couple y -- y; couple s -- s: grid with weight=J"
    )
    raw = randomise(net)["y_y"]
    np.testing.assert_allclose(
        array(net.coupling("y_y")), (raw + raw.T) / 2 * np.kron(1 - np.eye(2), np.ones((2, 2))), rtol=1e-6
    )
    assert net.coupling("s_s").shape == (2, 2, 3) and "s_s" not in net.params


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        (
            "visible v: binary[9]; hidden a: spin[9]; hidden b: gaussian[9]; couple v -- a; couple a -- b",
            [("a", "gibbs", "affine"), ("v b", "gibbs", "share no term")],
        ),
        ("visible s: spin[8, 8]; couple s -- s: grid(periodic=true)", [("s", "gibbs", "2 colours")]),
        ("visible s: spin[99]; energy -sum(s * roll(s, 1))", [("s", "gibbs", "3 colours")]),
        ("visible s: spin[99]; energy -sum(s[2:] * s[1:-1] * s[:-2])", [("s", "gibbs", "3 colours")]),
        ("visible s: spin[99]; energy sum(s)^2", [("s", "gibbs", "unit by unit")]),
        ("visible v: binary[99]; energy sum(exp(v))", [("v", "gibbs", "separately")]),
        ("visible v: binary[5]; energy exp(sum(v))", [("v", "enumeration", "32 states")]),
        ("visible v: binary[99]; energy exp(sum(v))", [("v", "discrete_langevin", "line 2")]),
        ("visible x: gaussian[9]; param w[9]; energy x^2 @ exp(w)", [("x", "gibbs", "separately")]),
        ("visible x: gaussian[9]; energy sum(x)^2", [("x", "gibbs", "one exact Gaussian draw")]),
        ("visible x: rectified[9]; energy sum(x)^2", [("x", "gibbs", "unit by unit")]),
        ("visible x: gaussian[9]; energy sum(x^4)", [("x", "hmc", "more than quadratic")]),
        (
            "visible v: binary[9]; hidden h: binary[99]; couple h -> v",
            [("h", "gibbs", "affine"), ("v", "ancestral", "parents")],
        ),
    ],
)
def test_the_planner_reads_terms_as_it_reads_couplings(text, blocks):
    found = planned(text.replace("; ", "\n")).to_dict()["blocks"]
    assert [(" ".join(block["layers"]), block["kernel"]) for block in found] == [block[:2] for block in blocks]
    assert all(words in block["reason"] for block, (_, _, words) in zip(found, blocks, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "visible v: binary\nenergy " + "-" * 5000 + "v",
        "visible v: binary\nenergy " + "exp(" * 5000 + "v" + ")" * 5000,
        "visible v: binary\nlet a0 = v\n" + "".join(f"let a{i + 1} = exp(a{i})\n" for i in range(500)),
        "visible v: binary[40000, 40000]\nenergy sum(v[1:])",
        "#" * 3_000_000,
    ],
    ids=["signs", "calls", "lets", "elements", "text"],
)
def test_limits_are_stated(text):
    with pytest.raises(eq.CompileError, match="limit"):
        planned(text)


def test_a_let_that_doubles_sixty_times_costs_no_more_than_its_lines():
    lets = "".join(f"let a{i + 1} = (a{i} + a{i}) / 2; " for i in range(60))
    assert model(f"visible a0: binary; {lets} energy a60").log_partition().value == pytest.approx(np.log1p(np.exp(-1)))


_TOKENS = [
    *'[](),:=^*@-+.\n"',
    "--",
    "->",
    "0",
    "1",
    "-1",
    "2.5",
    "1e9",
    "v",
    "h",
    "s",
    "sum",
    "with",
    "couple",
    "energy",
    "grid",
    "None",
]


@given(st.data())
def test_any_edit_gives_a_plan_or_a_compile_error(data):
    text = data.draw(st.sampled_from(list(bundled_models().values()))).read_text(encoding="utf-8")
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(text)))
        text = (
            text[:start]
            + data.draw(st.sampled_from(_TOKENS) | st.text(max_size=2))
            + text[start + data.draw(st.integers(0, 4)) :]
        )
    with contextlib.suppress(eq.CompileError):
        assert planned(text).blocks


def test_checking_never_imports_torch():
    code = "import sys, energyql.cli as c; print(c._plan('conv_dbn', {})); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
