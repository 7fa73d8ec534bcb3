"""Tables as people save them, the starter models, and getting frames back."""

import io
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from click.testing import CliRunner
from helpers import array, assert_mean, model, randomise
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import energyql as eq
from energyql.cli import commands
from energyql.io.binding import by_layer

TEXT = 'visible kind: categorical("Red fox", "Wolf");visible size: gaussian[2] with columns=["mass (g)", "height"];hidden h: binary[2];couple kind, size -- h'
CLEAN = "id,kind,mass (g),height\na,Wolf,31500.5,0.75\nb,Red fox,NA,0.4\nc,,5200,-1.25\n"
CELLS = {"kind": [[1], [0], [np.nan]], "size": [[31500.5, 0.75], [np.nan, 0.4], [5200, -1.25]]}


def read(tmp_path, text, name="table.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return by_layer(tmp_path / name, model(TEXT).spec, complete=True)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("31500", "31.500").replace("5200", "5.200"),
        CLEAN.replace("31500.5", '"31,500.5"').replace("5200", '"5,200"'),
        CLEAN.replace("31500.5", "31 500.5").replace("-1", "−1"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,,\n  \n"),
        "Animals, 2024\n\n" + CLEAN,
        "Animals,,,\n,,,\n" + CLEAN,
        CLEAN.replace("NA", "?").replace(",,", ",n/a,"),
        CLEAN.replace(",", " , "),
        CLEAN.upper(),
        CLEAN.replace("\n", ",\n"),
        CLEAN.removeprefix("id"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_cells(text, tmp_path):
    found = read(tmp_path, text)
    for name, cells in CELLS.items():
        np.testing.assert_array_equal(found[name], cells)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "\n" + CLEAN.replace("Red fox", "Rad fox"),
            r"column 'kind', row 1 \(line 4\): unknown label 'Rad fox'; did you mean 'Red fox'",
        ),
        (CLEAN.replace("0.4", "tall"), r"column 'height', row 1 \(line 3\): 'tall' is not a number"),
        (CLEAN.replace("0.4", "0,4"), "line 3 has 5 cells, not 4"),
        (CLEAN.replace("height", "hieght"), "no column 'height' for layer 'size'; did you mean 'hieght'"),
        (CLEAN.replace("id", "KIND").replace("kind", "Kind"), "2 columns named 'kind'"),
        ('kind,mass (g),height\nWolf,"1,234",1\n', "decimal mark or a thousands separator"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (CLEAN.split("\n")[0], "no rows"),
        ("\n\n", "is empty"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(text, message, tmp_path):
    with pytest.raises(eq.DataError, match=message):
        read(tmp_path, text)


@given(
    st.lists(st.tuples(st.floats(-1e9, 1e9), st.floats(-1e9, 1e9)), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ",")]),
)
def test_numbers_survive_any_dialect(tmp_path_factory, rows, dialect):
    frame = pd.DataFrame([*rows, (0.5, 0.25)], columns=["mass (g)", "height"]).assign(kind="Wolf")
    found = read(tmp_path_factory.mktemp("dialect"), frame.to_csv(sep=dialect[0], decimal=dialect[1], index=False))
    np.testing.assert_array_equal(found["size"], frame.iloc[:, :2])


def frame():
    return pd.read_csv(io.StringIO(CLEAN)).set_axis([7, 8, 9])


def test_frames_and_parquet_give_the_same_answers(tmp_path):
    compiled = model(TEXT)
    randomise(compiled, 0.2)
    compiled.set_params({"size.log_scale": [9, 0]})
    frame().to_parquet(tmp_path / "table.parquet")
    expected = compiled.infer(CELLS)
    by_column = {"kind": ["wolf", "Red fox", None], "mass (g)": [31500.5, None, 5200], "height": [0.75, 0.4, -1.25]}
    sources = [frame(), frame().convert_dtypes(), frame().astype({"kind": "category"}), pl.from_pandas(frame())]
    for source in [*sources, frame().iloc[:, ::-1], tmp_path / "table.parquet", by_column]:
        found = compiled.infer(source)
        assert all(torch.equal(found[name], expected[name]) for name in expected)
        assert not found.to_frame().isna().any().any()


def test_a_frame_comes_back_with_only_its_gaps_changed():
    compiled, table = model(TEXT), frame()
    compiled.set_params(
        {"kind.bias": [0, 3], "size.mean": [6000, 0], "size_h": np.zeros((2, 2)), "kind_h": np.zeros((2, 2))}
    )
    expected = table.fillna({"kind": "Wolf", "mass (g)": 6000})
    pd.testing.assert_frame_equal(compiled.infer(table).to_frame(), expected)
    assert table.isna().sum().sum() == 2
    wider = compiled.infer(table.drop(columns="kind"), layers=["kind", "h"]).to_frame(probabilities=True)
    assert list(wider)[3:] == ["kind", "P(kind=Red fox)", "P(kind=Wolf)", "h_0", "h_1"]
    drawn = compiled.sample(5, given={"height": 2.5, "kind": "red fox"}).to_frame()
    assert (
        list(drawn) == ["kind", "mass (g)", "height"]
        and set(drawn["kind"]) == {"Red fox"}
        and set(drawn["height"]) == {2.5}
    )


def test_binary_columns_take_words_and_ranges_come_back_in_the_datas_scale():
    compiled = model("visible ill: binary;visible score: real(0, 1) with range=[0, 200]")
    compiled.set_params({"ill.bias": [2]})
    filled = compiled.infer(pd.DataFrame({"ill": ["Yes", "no", None], "score": [20, None, 50]})).to_frame()
    assert filled["ill"].tolist() == ["Yes", "no", "Yes"] and filled["score"].tolist() == pytest.approx([20, 100, 50])


def run(*arguments):
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def three_commands(path, folder):
    (folder / "m.eqm").write_text(run("init", path), encoding="utf-8")
    run("train", folder / "m.eqm", "--data", path, "--out", folder / "m.safetensors", "--seed", 0)
    run("infer", folder / "m.safetensors", "--data", path, "--out", folder / "filled.csv")
    run("sample", folder / "m.safetensors", "-n", 500, "--out", folder / "drawn.csv")
    return (pd.read_csv(folder / name, keep_default_na=False, na_values="") for name in ("filled.csv", "drawn.csv"))


@pytest.mark.parametrize("name", ["penguins.csv", "penguins_raw.csv", "votes.csv"])
def test_public_tables_need_no_editing(name, public_data, tmp_path):
    (filled, drawn), table = three_commands(public_data(name), tmp_path), pd.read_csv(public_data(name), na_values="?")
    used = [column for column in table if column in drawn]
    assert list(filled) == list(table) and list(drawn) == used and not filled[used].isna().any().any()
    assert (filled[used] == table[used])[table[used].notna()].fillna(True).all().all()
    assert set(table) - set(used) <= {"Sample Number", "Region", "Stage", "Individual ID", "Date Egg", "Comments"}
    for column in table[used].select_dtypes("number"):
        assert drawn[column].mean() == pytest.approx(table[column].mean(), abs=0.25 * table[column].std())


def test_text_stays_text_in_models_tables_and_reports(tmp_path):
    rng, labels = np.random.default_rng(0), ["=1+1", "<script>alert(1)</script>", 'it\'s "$x^{$"', "@a"]
    table = pd.DataFrame(
        {"=name\nenergy 1": rng.choice(labels, 60), "with": rng.normal(size=60), "身高": rng.normal(size=60)}
    )
    table.assign(id=range(60), notes="anything at all", day="2020-01-02").to_csv(tmp_path / "odd.csv", index=False)
    filled, drawn = three_commands(tmp_path / "odd.csv", tmp_path)
    assert "id (an identifier)" in (tmp_path / "m.eqm").read_text(encoding="utf-8")
    assert set(drawn.iloc[:, 0]) == {"'=1+1", *labels[1:3], "'@a"} and filled.columns[0].startswith("'=")
    run("eval", tmp_path / "m.safetensors", "--data", tmp_path / "drawn.csv")
    run("report", tmp_path / "m.safetensors", "--data", tmp_path / "odd.csv", "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (
        "<script" not in page and "&lt;script&gt;" in page and page.count("data:image/png") >= 5 and "http:" not in page
    )
    assert "<script" not in eq.load(tmp_path / "m.safetensors")._repr_html_()


def test_infer_does_not_overwrite_its_data(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN)
    model(TEXT).save(tmp_path / "m.safetensors")
    with pytest.raises(eq.EnergyQLError, match="would overwrite"):
        run("infer", tmp_path / "m.safetensors", "--data", tmp_path / "t.csv", "--out", tmp_path / "t.csv")


def test_a_typo_in_a_column_of_numbers_is_not_taken_for_text():
    with pytest.raises(eq.DataError, match="row 20: '2o' is not a number"):
        eq.starter_model(pd.DataFrame({"x": [*map(str, np.arange(20) * 1.5), "2o"]}))


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (np.eye(5), "binary[5]"),
        (2 * np.eye(5) - 1, "spin[5]"),
        (np.arange(40.0).reshape(10, 4) ** 0.5, "couple v -- v"),
        ("sklearn:digits", "range=[0, 16]"),
        ("sklearn:wine", 'target: categorical("0", "1", "2")'),
    ],
)
def test_starter_models_fit_their_data(data, line):
    text = eq.starter_model(data)
    assert line in text and eq.compile_string(text).fit(data, epochs=1)


def test_openml_names_go_through_scikit_learn(monkeypatch):
    from sklearn import datasets

    asked = []
    monkeypatch.setattr(
        datasets, "fetch_openml", lambda **options: asked.append(options) or datasets.load_iris(as_frame=True)
    )
    assert model("visible x: gaussian[4];visible y: categorical(3)").free_energy("openml:iris").shape == (150,)
    assert "petal width (cm)" in eq.starter_model("openml:61") and [*asked[0].values(), asked[1]["data_id"]] == [
        "iris",
        True,
        61,
    ]


def test_a_missing_extra_gives_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match="pip install pyarrow"):
        read(tmp_path, CLEAN)


MIXTURE = "visible x: gaussian[3];visible c: categorical(3);visible b: binary[2];hidden k: categorical(4);couple k -- x;couple c, b -- k;couple x -- x"


def planted(rows, seed):
    rng, covariance = np.random.default_rng(seed), np.array([[1, 0.999, 0], [0.999, 1, 0], [0, 0, 1]])
    k, means, shares = (
        (rng.random(rows) < 0.3).astype(int),
        np.array([[0, 0, 0], [3, 3, 2]]),
        np.array([[0.8, 0.1, 0.1], [0.1, 0.2, 0.7]]),
    )
    x = means[k] + rng.multivariate_normal([0, 0, 0], covariance, rows)
    c, b = (rng.random((rows, 1)) > shares[k].cumsum(1)).sum(1), rng.random((rows, 2)) < (0.2 + 0.5 * k[:, None])
    each = [
        p
        * stats.multivariate_normal(means[j], covariance).pdf(x)
        * shares[j, c]
        * stats.bernoulli(0.2 + 0.5 * j).pmf(b).prod(1)
        for j, p in enumerate([0.7, 0.3])
    ]
    return {"x": x * [1000, 1, 0.001] + 5, "c": c * 1.0, "b": b * 1.0}, np.log(sum(each)).mean()


@pytest.mark.parametrize("rows", [1500, 6000])
def test_em_reaches_the_true_likelihood_through_missing_cells(rows):
    compiled, (train, _), (test, truth) = model(MIXTURE), planted(rows, 0), planted(3000, 1)
    gaps = {
        name: np.where(np.random.default_rng(len(x.T)).random(x.shape) < 0.2, np.nan, x) for name, x in train.items()
    }
    assert compiled.fit(gaps, epochs=10)[-1]["method"] == "em"
    assert compiled.log_likelihood(test).value == pytest.approx(truth, abs=0.04)
    before = compiled.log_likelihood(gaps).value
    compiled.fit(gaps, epochs=1)
    assert compiled.log_likelihood(gaps).value == pytest.approx(before, abs=0.01)
    drawn = compiled.sample(3000)
    assert_mean(np.column_stack([array(drawn["b"]), array(drawn["c"]) == 2]), [0.35, 0.35, 0.28], slack=0.03)
    assert np.corrcoef(array(drawn["x"]).T)[0, 1] > 0.999


@pytest.mark.parametrize("rows", [[[1.0, 5.0]], [[1, 5], [2, 5], [3, 5]] * 4, [[1, np.nan], [2, np.nan]] * 6])
def test_em_survives_one_row_and_constant_or_empty_columns(rows):
    compiled = model("visible x: gaussian[2];hidden k: categorical(3);couple x, k -- x")
    compiled.fit(rows)
    assert np.isfinite(compiled.log_likelihood(rows).value) and compiled.sample(5)["x"].isfinite().all()
