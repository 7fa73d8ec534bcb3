"""`infer` changes no cell that was present, and no output replaces what it should not."""

import csv
import datetime
import os
import stat
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from helpers import model
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import energyql as eq
from energyql.cli import commands

TEXT = 'visible x: gaussian;visible region: categorical("NA", "EU", "01");visible ill: binary'
BIG = 2**62 + 1


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def filler():
    """It fills in 2.5, EU and yes."""
    compiled = model(TEXT)
    compiled.set_params({"x.mean": [2.5], "region.bias": [0, 1, 0], "ill.bias": [1]})
    return compiled


def through_infer(source, out, compiled=None):
    compiled = compiled or filler()
    compiled.write_samples(out, compiled.infer(source))
    return out


def rows_of(path, separator=","):
    with open(path, newline="", encoding="utf-8") as stream:
        return list(csv.reader(stream, delimiter=separator))


NOTES = ["007", str(BIG), "NA", "null", " padded ", "+44 20 7946 0958", "-", "@name", "-ve", 'a "b", c;\nd', "1e5", "é"]
ROW = st.tuples(
    st.sampled_from(["007", "1.50", str(BIG), "+3", "1e2", " 4 ", "-0", ""]),
    st.sampled_from(["NA", "eu", "EU", "01", ""]),
    st.sampled_from(["Yes", "no", "1", ""]),
    st.sampled_from(NOTES),
)


@given(st.lists(ROW, min_size=1, max_size=6), st.sampled_from(",;\t"), st.sampled_from(["", "index"]))
def test_every_cell_of_a_file_comes_back_as_it_was_written(rows, separator, index):
    rows = [
        [index, "X ", "region", "ill", "note"],
        *([f"r{n}", *row] for n, row in enumerate([("1", "EU", "1", "a"), *rows])),
    ]
    with open("in.txt", "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=separator).writerows(rows)
    filled = rows_of(through_infer("in.txt", "out.tsv" if separator == "\t" else "out.csv"), separator)
    assert len(filled) == len(rows)
    for old_row, new_row in zip(rows[1:], filled[1:], strict=True):
        guesses = [(), ("2.5",), ("EU", "eu"), ("Yes", "1"), ()]
        assert all(new == old if old else new in ok for old, new, ok in zip(old_row, new_row, guesses, strict=True))
    assert filled[0] == rows[0]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x;n\n1.200,50 €;1\n;2\n", "x;n\n1.200,50 €;1\n2,5 €;2\n"),
        ("x,n\n12%,1\nNA,2\n", "x,n\n12%,1\n2.5%,2\n"),
        ("x,n\n$3,=cmd()\n?,@SUM(1)\n", "x,n\n$3,'=cmd()\n$2.5,'@SUM(1)\n"),
        ('"x" "n"\n"1" 1.5 "a b"\n"2" NA "c"\n', ",x,n\n1,1.5,a b\n2,2.5,c\n"),
    ],
)
def test_a_guess_is_written_as_its_column_is(before, after):
    Path("in.csv").write_text(before, encoding="utf-8")
    compiled = model("visible x: gaussian")
    compiled.set_params({"x.mean": [2.5]})
    assert Path(through_infer("in.csv", "out.csv", compiled)).read_text(encoding="utf-8") == after


def test_a_row_of_missing_cells_moves_no_other_row():
    compiled = model("visible x: gaussian")
    pd.DataFrame({"x": [1.5, None, 2.5]}).to_csv("one.csv", index=False)
    assert rows_of(through_infer("one.csv", "out.csv", compiled)) == [["x"], ["1.5"], ["0"], ["2.5"]]
    Path("two.csv").write_text("x,n\n1.5,a\n\n,\n,b\n")
    assert rows_of(through_infer("two.csv", "out.csv", compiled))[1:] == [["1.5", "a"], ["", ""], ["0", "b"]]


@pytest.mark.parametrize(
    ("layer", "cells", "guess"),
    [
        ("gaussian[2]", [368299058, 0.1234567890123], 0),
        ("binary[2] with range=[1, 5]", [2, 4], 1),
        ("binary[2]", [0.2, 0.9], 0),
    ],
)
def test_an_array_keeps_its_present_cells(layer, cells, guess):
    rows = np.array([cells, [cells[0], np.nan]])
    assert model(f"visible v: {layer}").infer(rows).to_frame().to_numpy().tolist() == [cells, [cells[0], guess]]


def test_an_index_may_be_a_column_of_the_model():
    compiled = model('visible x: gaussian;visible region: categorical("NA", "EU");couple region -- x')
    compiled.set_params({"region_x": [[-3], [3]]})
    frame = pd.DataFrame({"x": [None, None], "region": ["NA", "EU"]}).astype({"x": float}).set_index("region")
    assert rows_of(through_infer(frame, "out.csv", compiled)) == [["region", "x"], ["NA", "-3.0"], ["EU", "3.0"]]


def test_a_guess_that_its_column_cannot_hold():
    compiled = model("visible k: gaussian;visible price: gaussian")
    compiled.set_params({"k.mean": [-4], "price.mean": [123]})
    columns = {"k": pa.array([7, None], pa.uint8()), "price": pa.array([Decimal("1.10"), None], pa.decimal128(3, 2))}
    filled = pq.read_table(through_infer(pa.table(columns), "out.parquet", compiled))
    assert filled.to_pydict() == {"k": [7, 0], "price": [Decimal("1.10"), Decimal("123.00")]}


def test_a_file_without_a_header_gets_none():
    Path("in.data").write_text("1.50,7\n?,8\n")
    assert rows_of(through_infer("in.data", "out.csv", model("visible v: gaussian[2]"))) == [["1.50", "7"], ["0", "8"]]


def test_codes_survive_the_way_from_text_to_a_frame_and_to_parquet():
    Path("in.csv").write_text(f"x,region,ill,zip\n{BIG},NA,1,00501\n,,,02134\n")
    expected = {"x": [str(BIG), "2.5"], "region": ["NA", "EU"], "ill": [1, 1], "zip": ["00501", "02134"]}
    assert filler().infer("in.csv").to_frame().to_dict("list") == expected
    assert pq.read_table(through_infer("in.csv", "out.parquet")).to_pydict() == expected


def test_parquet_keeps_its_types():
    columns = {
        "x": pa.array([BIG, None]),
        "region": pa.array(["NA", None]).dictionary_encode(),
        "ill": pa.array([False, None]),
        "account": pa.array([None, BIG], pa.uint64()),
        "price": pa.array([Decimal("1.10"), None], pa.decimal128(9, 2)),
        "day": pa.array([datetime.date(2020, 1, 2), None]),
        "visits": pa.array([[BIG, None], None]),
    }
    pq.write_table(table := pa.table(columns), "in.parquet")
    expected = table.to_pydict() | {"x": [BIG, 2], "region": ["NA", "EU"], "ill": [False, True]}
    filled = pq.read_table(through_infer("in.parquet", "out.parquet"))
    assert filled.to_pydict() == expected and filled.schema.types == pq.read_table("in.parquet").schema.types
    assert [row[:4] for row in rows_of(through_infer("in.parquet", "out.csv"))[1:]] == [
        [str(BIG), "NA", "False", ""],
        ["2", "EU", "True", str(BIG)],
    ]
    assert filler().infer(pl.from_arrow(table)).to_frame()["account"].tolist() == [pd.NA, BIG]
    priced = pq.read_table(through_infer("in.parquet", "out.parquet", model("visible price: gaussian")))
    assert priced["price"].to_pylist() == [Decimal("1.10"), Decimal("0.00")]


@pytest.mark.parametrize("index", [pd.Index(["a", "b"], name="who"), pd.Index([7, 7]), pd.RangeIndex(5, 7)])
def test_a_frame_keeps_its_index_and_dtypes(index):
    columns = {"x": pd.array([BIG, None], "Int64"), "region": pd.Categorical(["NA", None]), "ill": [0.0, None]}
    frame = pd.DataFrame(columns, index=index)
    frame.to_parquet("in.parquet")
    expected = frame.assign(
        x=pd.array([BIG, 2], "Int64"), region=pd.Categorical(["NA", "EU"], ["NA", "EU"]), ill=[0.0, 1]
    )
    pd.testing.assert_frame_equal(filler().infer(frame).to_frame(), expected)
    for source in (frame, "in.parquet"):
        found = pd.read_parquet(through_infer(source, "out.parquet"))
        pd.testing.assert_frame_equal(found, expected, check_categorical=False)
        assert [row[0] for row in rows_of(through_infer(source, "out.csv"))] == [index.name or "", *map(str, index)]


def test_an_alignment_keeps_its_names_and_its_rare_letters():
    Path("in.fasta").write_text(">sp|P1 first\nAUXW\n>second\nA-BE\n")
    compiled = model("visible v: categorical(21)[4]")
    compiled.set_params({"v.bias": np.tile(np.arange(21) == 3, (4, 1))})
    assert Path(through_infer("in.fasta", "out.fasta", compiled)).read_text() == ">sp|P1 first\nAUDW\n>second\nA-DE\n"


@pytest.mark.parametrize(
    "line",
    [
        "sample ring.eqm --set G=g.npz:G --out g.npz",
        "sample m.npz --out m.npz",
        "sample m.npz --given v=d.npz:v --out d.npz",
        "train ring.eqm --set G=g.npz:G --data d.npz --out g.npz",
        "train m.eqm --data d.npz --valid g.npz:G --out g.npz",
        "train m.eqm --data d.npz --out m.eqm",
        "train m.eqm --data d.npz:v --out link.npz",
        "infer m.npz --data pictures --layers v --out pictures/0.png",
        "report m.npz --data d.npz --out link.npz",
    ],
)
def test_no_command_writes_over_an_input(line):
    np.savez("g.npz", G=[[0, 1]])
    np.savez("d.npz", v=[[0, 1, 1, 0]])
    os.symlink("d.npz", "link.npz")
    os.mkdir("pictures")
    Image.new("L", (2, 2)).save("pictures/0.png")
    Path("ring.eqm").write_text("const G\nvisible v: binary[4]\ncouple v -- v: edges(G)")
    Path("m.eqm").write_text("visible v: binary[2, 2]")
    eq.compile("m.eqm").save("m.npz")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    with pytest.raises(eq.EnergyQLError, match="would overwrite the input"):
        CliRunner().invoke(commands, line.split(), catch_exceptions=False)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_no_call_writes_over_an_input():
    Path("m.eqm").write_text("visible x: gaussian")
    Path("t.csv").write_text("x,n\n1.5,a\n,b\n")
    compiled = eq.compile("m.eqm")
    for call in (
        lambda: compiled.save("m.eqm"),
        lambda: compiled.fit("t.csv", checkpoint="./t.csv"),
        lambda: compiled.fit([1.0, 2.0], valid=Path("t.csv"), checkpoint="t.csv"),
        lambda: compiled.write_samples("t.csv", compiled.infer("t.csv")),
        lambda: compiled.write_samples("t.csv", compiled.sample(2, given="t.csv")),
    ):
        with pytest.raises(eq.EnergyQLError, match="would overwrite the input"):
            call()
    assert Path("m.eqm").read_text() == "visible x: gaussian" and Path("t.csv").read_text() == "x,n\n1.5,a\n,b\n"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_a_special_file_is_not_replaced():
    os.mkfifo("pipe.npz")
    os.symlink("pipe.npz", "link.npz")
    compiled = model("visible x: gaussian")
    for path in ("pipe.npz", "link.npz"):
        for call in (
            compiled.save,
            lambda out: compiled.fit([1.0, 2.0], checkpoint=out),
            lambda out: compiled.write_samples(out, compiled.sample(1)),
        ):
            with pytest.raises(eq.EnergyQLError, match="not a regular file"):
                call(path)
    assert stat.S_ISFIFO(os.stat("link.npz").st_mode) and os.path.islink("link.npz")
