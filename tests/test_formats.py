"""Files as their tools write them: tables, workbooks, alignments and pictures."""

import bz2
import csv
import gzip
import io
import lzma

import numpy as np
import openpyxl
import pandas as pd
import pytest
from click.testing import CliRunner
from helpers import array, model
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import energyql as eq
from energyql.cli import commands
from energyql.io.binding import bind
from energyql.io.readers import read_data

NUMBERS = np.round(np.random.default_rng(0).normal(5, 1, (30, 3)), 2)
FRAME = pd.DataFrame(NUMBERS, columns=["x", "y z", "w"])
SPECIES = np.array(["setosa", "Iris virginica"])[np.arange(30) % 2]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def savetxt(**options):
    np.savetxt(stream := io.StringIO(), NUMBERS, **options)
    return stream.getvalue()


def from_r(separator, blank_name):
    """As write.csv and write.table: text and row names in quotes."""
    lines = [['""'] * blank_name + [f'"{name}"' for name in FRAME]]
    lines += [[f'"{number}"', *map(str, row)] for number, row in enumerate(NUMBERS, 1)]
    return "".join(separator.join(line) + "\n" for line in lines)


def cells(path, text=None):
    """What a model, by default the file's starter, reads from it."""
    compiled = model(text) if text else eq.compile_string(eq.starter_model(path))
    columns = bind(path, compiled._base(), training=True).columns
    return {name: array(column.cells) for name, column in columns.items()}


CLEAN = FRAME.to_csv(index=False)
NAMED = {
    "pandas.csv": FRAME.to_csv(),
    "read and saved again.csv": pd.read_csv(io.StringIO(FRAME.to_csv())).to_csv(),
    "shuffled index.csv": FRAME.set_axis(np.arange(30) * 7 % 30).to_csv(),
    "all quoted.csv": FRAME.to_csv(quoting=csv.QUOTE_ALL, index=False),
    "write.csv": from_r(",", True),
    "write.csv2": from_r(";", True).replace(".", ","),
    "write.table.tsv": from_r("\t", False),
    "write.table.txt": from_r(" ", False),
    "savetxt.csv": savetxt(delimiter=",", header="x,y z,w", footer="the end"),
    "comments.dat": "# made by a, b, c\n" + CLEAN,
    "joined": CLEAN[:-1]
    .replace("\n", "\nx,y z,w\n", 1)
    .replace("x,y z,w\n", "", 1)
    .replace("\n5.", "\nx,y z,w\n5.", 2),
    "rows end in a comma.csv": CLEAN.replace("\n", ",\n").replace("w,", "w", 1),
    "a.CSV.gz": gzip.compress(CLEAN.encode()),
    "a.bz2": bz2.compress(CLEAN.encode()),
    "a.data.xz": lzma.compress(CLEAN.encode()),
}
UNNAMED = {
    "pandas.csv": pd.DataFrame(NUMBERS).to_csv(),
    "pandas without its index.csv": pd.DataFrame(NUMBERS).to_csv(index=False),
    "savetxt.txt": savetxt(),
    "padded.txt": savetxt(fmt="%10.2f"),
    "savetxt header.txt": savetxt(header="a b c"),
    "savetxt title.txt": savetxt(header="three numbers, and some words"),
    "no header.data": savetxt(fmt="%g", delimiter=","),
    "years.csv": "2019,2020,2021\n" + savetxt(fmt="%g", delimiter=","),
}


@pytest.mark.parametrize("name", NAMED)
def test_a_table_with_names(name, tmp_path):
    path = saved(tmp_path, name, NAMED[name])
    np.testing.assert_array_equal(cells(path)["numbers"], NUMBERS)
    np.testing.assert_array_equal(cells(path, 'visible v: gaussian[2] with columns=["x", "y z"]')["v"], NUMBERS[:, :2])


@pytest.mark.parametrize("name", UNNAMED)
def test_a_table_of_numbers_alone(name, tmp_path):
    path = saved(tmp_path, name, UNNAMED[name])
    np.testing.assert_array_equal(cells(path)["numbers"], NUMBERS)
    np.testing.assert_array_equal(cells(path, "visible v: gaussian[3]")["v"], NUMBERS)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ([NUMBERS[:, 0], SPECIES], {}),
        ([SPECIES, np.roll(SPECIES, 1), np.sort(SPECIES)], {}),
        ([[f"s{n}" for n in range(30)], NUMBERS[:, 0], NUMBERS[:, 1]], {}),
        ([np.arange(30.0), np.arange(30.0) + 0.5, np.arange(30.0) ** 2 + 1], {}),
        ([NUMBERS[:, 0], *[[None, *NUMBERS[1:, 1]]] * 3], {}),
        ([NUMBERS[:, 0], SPECIES], {"sep": " "}),
        ([*[[None, *NUMBERS[1:, 1]]] * 3, SPECIES], {}),
        ([SPECIES, *[[None, *SPECIES[1:]]] * 3], {}),
        ([*[[None, *NUMBERS[1:, 1]]] * 2, [f"s{n}" for n in range(30)]], {"na_rep": "?"}),
        ([["#1", *SPECIES[1:]], NUMBERS[:, 0], NUMBERS[:, 1]], {}),
    ],
)
def test_a_first_row_of_data_is_no_header(columns, options, tmp_path):
    text = pd.DataFrame(dict(enumerate(columns))).to_csv(header=False, index=False, **options)
    table = read_data(saved(tmp_path, "t.data", text))
    assert len(table) == 30 and table.names == list(map(str, range(len(columns))))


@pytest.mark.parametrize("first", [SPECIES, [f"s{n}" for n in range(30)]])
def test_numbers_beside_a_name_are_a_header(first, tmp_path):
    text = pd.DataFrame(NUMBERS, pd.Index(first, name="sample"), ["4", "5.5", "6"]).to_csv()
    assert read_data(saved(tmp_path, "t.csv", text)).names == ["sample", "4", "5.5", "6"]


@pytest.mark.parametrize(
    ("lines", "column"),
    [
        (['"big', "plain", '5" nail', '"big', 'say "hi"'], ['"big', "plain", '5" nail', '"big', 'say "hi"']),
        (['"big', "plain", '5"'], ['"big', "plain", '5"']),
        (['"two\nlines"', '"a ""b"" c"', '"x\ty"'], ["two\nlines", 'a "b" c', "x\ty"]),
        (['"a \\"b\\" c"', '"d"'], ['a "b" c', "d"]),
    ],
)
def test_quotes_swallow_no_row(lines, column, tmp_path):
    table = read_data(saved(tmp_path, "t.tsv", "item\tx\n" + "".join(f"{line}\t1.5\n" for line in lines)))
    assert table.frame["item"].tolist() == column


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x;y\n1.200;3,5\n980;2\n", [1200, 980]),
        ("x\ty\n1.200\t3\n2.500\t1.000.000\n", [1200, 2500]),
        ("x;y\n1.200;3.5\n0.980;2\n", [1.2, 0.98]),
        ("x,y\n1.200,1\n3.450,2\n", [1.2, 3.45]),
        ("x;y\n" + "1.200;3\n" * 600 + "1.300;3,5\n", [1200] * 600 + [1300]),
        ("x,y\n12%,1\n-3.5 %,2\n0,3\n", [12, -3.5, 0]),
        ('x,y\n"$1,200",1\n-$5,2\n$-6,3\n($7),4\n', [1200, -5, -6, -7]),
        ("x;y\n1.200,50 €;1\n1\u00a0300 €;2\n1.400 €;3\n", [1200.5, 1300, 1400]),
        ('x,y\n"₹12,34,567.5",1\n#DIV/0!,2\n', [1234567.5, np.nan]),
        ("x\n1,5\n1 200\n", [1.5, 1200]),
        ("x y\n1 200\n2 300\n", [1, 2]),
    ],
)
def test_amounts(text, expected, tmp_path):
    np.testing.assert_array_equal(cells(saved(tmp_path, "t.csv", text), "visible x: gaussian")["x"][:, 0], expected)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "x;y\n1.200;3\n3.450;2\n", "'1.200' could have a decimal mark or a thousands separator"),
        ("t.csv", "x,y\n1.200,3\n980,2\n", "'1.200' could have a decimal mark"),
        ("t.csv", "x,y\n$5,3\n€6,2\n", r"row 1 \(line 3\): '€6' is not in \$"),
        ("t.csv", "x,y\n5%,3\n0.06,2\n", "'0.06' could be a share or a percentage"),
        ("t.csv", "0,1\n1,1\n0,0\n", "could be a header or data"),
        ("t.csv", "x,y,z,w,u\n1.5,2,3\n2.5,3,4\n", "line 1 looks like a header of 5 names"),
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:-20], "cannot read"),
        ("t.csv", "n,x\na,1.5\nb,2\nTotal,3.5\n", "line 4 holds the totals"),
        ("t.csv.gz", CLEAN, "Not a gzipped file"),
        ("t.xlsx", CLEAN, "not an Excel workbook"),
        ("t.bin", bytes(range(64)), "data files are"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused(name, content, message, tmp_path):
    with pytest.raises(eq.DataError, match=message):
        cells(saved(tmp_path, name, content), "visible x: gaussian")


def test_a_workbook(tmp_path):
    FRAME.to_excel(tmp_path / "pandas.xlsx")
    np.testing.assert_array_equal(cells(tmp_path / "pandas.xlsx")["numbers"], NUMBERS)
    book = openpyxl.Workbook()
    for row in (["Sales"], [], [None, "share", "zip", "mass"], [None, 0.125, 2134, 1.234], [None, 0.07, 501, "#N/A"]):
        book.active.append(row)
    for row in (4, 5):
        book.active.cell(row, 2).number_format = "0%"
        book.active.cell(row, 3).number_format = "00000"
    book.create_sheet("Notes").append(["a note"])
    book.save(tmp_path / "b.xlsx")
    text = 'visible share: gaussian;visible zip: categorical("00501", "02134");visible mass: gaussian'
    expected = {"share": [[12.5], [7]], "zip": [[1], [0]], "mass": [[1.234], [np.nan]]}
    np.testing.assert_equal(cells(tmp_path / "b.xlsx", text), expected)
    book.create_sheet("Costs").append(["rent", 5])
    book.save(tmp_path / "b.xlsx")
    with pytest.raises(eq.DataError, match=r"sheets Sheet, Costs; pick one, as in .*b.xlsx:Sheet"):
        cells(tmp_path / "b.xlsx", text)
    np.testing.assert_equal(cells(f"{tmp_path}/b.xlsx:Sheet", text), expected)


@pytest.mark.parametrize(
    ("regions", "number", "labels"),
    [
        (["NA", "EU", "APAC"], "", ("APAC", "EU", "NA")),
        (["NA", "EMEA", "LATAM"], "1", ("EMEA", "LATAM", "NA")),
        (["NA", "EU", "AS", ""], "NA", ("AS", "EU", "NA")),
        (['"NA"', '"Europe"', "NA"], "NA", ("Europe", "NA")),
        (["Na", "Cl", "K"], "", ("Cl", "K", "Na")),
        (["NA", "AA", "AG"], "NA", ("AA", "AG")),
        (["NA", "male", "female"], "1", ("female", "male")),
        (["NA", "YES", "NO"], "1", ("NO", "YES")),
    ],
)
def test_na_is_a_label_where_it_looks_like_one(regions, number, labels, tmp_path):
    rows = [f"{regions[n % len(regions)]},{x if n else number}\n" for n, x in enumerate(NUMBERS[:, 0])]
    path = saved(tmp_path, "t.csv", "region,x\n" + "".join(rows))
    assert eq.compile_string(eq.starter_model(path)).spec.layers["region"].labels == labels
    known = [region.strip('"') in labels and (region != "NA" or '"NA"' not in regions) for region in regions]
    assert np.isfinite(cells(path)["region"][: len(regions), 0]).tolist() == known


def test_letter_case_tells_genotypes_apart_but_not_words():
    text = eq.starter_model(pd.DataFrame({"gene": ["AA", "Aa", "aa"] * 9, "sex": ["male", "Female", "Male"] * 9}))
    layers = eq.compile_string(text).spec.layers
    assert layers["gene"].labels == ("AA", "Aa", "aa") and layers["sex"].labels == ("Female", "male")
    assert 'another spelling of a label: "Male" in sex' in text


def test_init_says_what_it_read_as_missing(tmp_path):
    rows = [
        f"{'?' if n < 2 else kind},{'' if n < 3 else x},{['NA', 'EU'][n % 2]},{n}\n"
        for n, (kind, x) in enumerate(zip(SPECIES, FRAME.x, strict=True))
    ]
    result = CliRunner().invoke(commands, ["init", str(saved(tmp_path, "t.csv", "kind,x,region,id\n" + "".join(rows)))])
    notes = [
        "Left out: id (an identifier).",
        'Read as missing: "?" (2 in kind); empty cells (3 in x).',
        'Read as a label, not as missing: "NA" in region.',
    ]
    assert result.stderr.splitlines() == notes and all(f"# {note}\n" in result.stdout for note in notes)


POOLS = [
    ["01", "02", "03"],
    ["1.0", "2.00", "1e0", "-"],
    ["5%", "10 %", ""],
    ["$1,000", "$2,000"],
    ["True", "false", "NA"],
    ["a b", "A_B", "c", 'q"', "x,y", "é", "\\"],
    ["900719925474099301", "900719925474099302"],
    ["-0", "0", "+1"],
    ["=1+1", "'=1+1", "@a", "#b", "# c"],
    ["None", "null", "low", "."],
    ["1", "2", "two"],
    list(map(str, NUMBERS[:, 0])),
]
NAMES = [
    "x",
    "X",
    "x_",
    "a b",
    "with",
    "group",
    "numbers",
    "h",
    "1",
    'q"',
    "é",
    "sum",
    "a\nb",
    "answers",
    "v.bias",
    "# n",
]


@given(st.lists(st.tuples(st.sampled_from(NAMES), st.sampled_from(POOLS)), min_size=1, max_size=4, unique_by=lambda x: x[0]), st.integers(0, 99), st.sampled_from(",;\t"))  # fmt: skip
def test_what_init_writes_takes_the_same_file(tmp_path_factory, columns, seed, separator):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({name: rng.choice(pool, 30) for name, pool in columns}).assign(size=NUMBERS[:, 1])
    path = saved(tmp_path_factory.mktemp("init"), "t.csv", frame.to_csv(sep=separator, index=False))
    for source in (path, frame):
        assert {len(values) for values in cells(source).values()} == {30}


@pytest.mark.parametrize(
    "rows",
    [
        np.vstack([np.zeros((5000, 900), np.float32), np.full((1, 900), 0.5, np.float32)]),
        np.vstack([np.ones((4999, 900)), -np.ones((1, 900)), np.zeros((1, 900))]),
        np.where(np.eye(70), 300, 0),
    ],
)
def test_a_starter_model_takes_the_one_odd_row_of_an_array(rows):
    assert len(cells(rows)["v"]) == len(rows)


ALIGNMENTS = {
    "dots.a2m": ">a\nAC..DE\n>b\nA-gkDE\n",
    "dots.fasta": ">a\nAC..DE\n>b\nA-gkDE\n",
    "only dots.a2m": ">a\nAC..DE\n>b\nA-..DE\n",
    "even.a3m": ">a\nAwCDE\n>b\nA-DwE\n",
    "hhsuite.a3m": "#family\n>ss_dssp\nCHHE\n>ss_conf PSIPRED\n9876\n>a\nACDE\n>b\nA-gDE\n\0",
    "soft masked.fa.gz": gzip.compress(b">a\nacDE*\n>b\nA-DE\n"),
    "masked alike.fasta": ">a\nAcdE\n>b\nA-de\n",
    "muscle.aln": "MUSCLE (3.8) multiple sequence alignment\n\n\na    ACDE\nb    A-DE\n     * **\n",
    "lower case.txt": ">a\nacde\n>b\na.de\n",
    "pfam.sto": "# STOCKHOLM 1.0\n#=GF ID x\na/1-4 AC..DE\nb.1/1-4 A-.gDE\n#=GR b.1/1-4 SS ......\n//\n",
    "seed.sto": "# STOCKHOLM 1.0\r\na AC\r\nb A.\r\n\r\na DE\r\nb DE\r\n//\r\n",
    "hmmer": "# STOCKHOLM 1.0\na ACK-DE\nb A.-WDE\n#=GC RF xx..xx\n//\n",
    "ccmpred.aln": "ACDE\nA-DE\n\n",
    "clustal.aln": "CLUSTAL W (1.83) multiple sequence alignment\n\n\na    ACDE\nb    A-DE\n     * **\n",
}


@pytest.mark.parametrize("name", ALIGNMENTS)
def test_an_alignment_has_its_match_columns(name, tmp_path):
    path = saved(tmp_path, name, ALIGNMENTS[name])
    assert (
        eq.bio.sequences(eq.bio.read_fasta(path)) == eq.bio.sequences(cells(path)["v"].astype(int)) == ["ACDE", "A-DE"]
    )


def test_rare_and_ambiguous_letters_are_missing(tmp_path):
    protein = saved(tmp_path, "p.fa", ">a\nAUOBZJ*E\n>b\nACDEFGHE\n")
    assert cells(protein)["v"][0].tolist() == [1, -1, -1, -1, -1, -1, -1, 4]
    for base in "TU":
        nucleic = saved(tmp_path, "n.fa", f">a\n{'ACGT' * 6}RN\n>b\n{'ACGT' * 6}Y-\n".replace("T", base))
        assert f'"G", "{base}")[26]' in (text := eq.starter_model(nucleic)) and "missing: R (1), N (1), Y (1)" in text
        assert eq.bio.read_fasta(nucleic, "-ACGT")[0, -4:].tolist() == [3, 4, -1, -1]


def test_a_pfam_seed_alignment(public_data):
    lines = [line.split() for line in public_data("proteins/fn3.sto").read_text().splitlines()]
    expected = [line[1].replace(".", "-") for line in lines if len(line) == 2 and not line[0].startswith("#")]
    assert eq.bio.sequences(eq.bio.read_fasta(public_data("proteins/fn3.sto"))) == expected


LEVELS = np.array([[0, 51], [204, 255]], np.uint8)


def transparent(mode, ink):
    pixels = np.full((2, 2, 4), ink, np.uint8)
    pixels[..., 3] = LEVELS if ink else 255 - LEVELS
    return Image.fromarray(pixels).convert(mode)


def with_a_clear_colour():
    image = Image.fromarray(np.array([[0, 1], [2, 3]], np.uint8), "P")
    image.putpalette([0] * 3 + [51] * 3 + [204] * 3 + [0] * 3)
    image.info["transparency"] = 3
    return image


PICTURES = {
    "black ink.png": lambda: transparent("RGBA", 0),
    "grey and alpha.png": lambda: transparent("LA", 0),
    "white ink.png": lambda: transparent("RGBA", 255),
    "palette.png": with_a_clear_colour,
    "sixteen bits.png": lambda: Image.fromarray(LEVELS.astype(np.uint16) * 257),
    "sixteen bits.pgm": lambda: Image.fromarray(LEVELS.astype(np.uint16) * 257),
    "integers.tif": lambda: Image.fromarray(LEVELS.astype(np.int32)),
    "floats to 1.tif": lambda: Image.fromarray(LEVELS / np.float32(255)),
    "overshoot.tif": lambda: Image.fromarray(LEVELS / np.float32(255) + np.float32([[-0.02, 0], [0, 0.03]])),
    "floats to 255.tif": lambda: Image.fromarray(LEVELS.astype(np.float32)),
}


def states(compiled, folder):
    base = compiled._base()
    return array(bind(folder, base).batch(base)[0]["v"]).reshape(2, 2)


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_has_the_levels_that_a_viewer_shows(name, tmp_path):
    PICTURES[name]().save(tmp_path / name)
    texts = ["visible v: binary[2, 2] with range=[0, 255]", "visible v: real(0, 1)[2, 2]", eq.starter_model(tmp_path)]
    for text in texts:
        np.testing.assert_allclose(states(eq.compile_string(text), tmp_path), LEVELS / 255, atol=1e-6)


def test_pictures_that_fill_only_part_of_their_numbers(tmp_path):
    usual = model("visible v: binary[2, 2] with range=[0, 255]")
    Image.fromarray(LEVELS // 255).save(tmp_path / "a.png")
    assert states(usual, tmp_path).max() == pytest.approx(1 / 255)
    Image.fromarray(LEVELS.astype(np.uint16)).save(tmp_path / "a.png")
    with pytest.raises(eq.DataError, match="sixteen bits but no level above 255"):
        states(usual, tmp_path)
    Image.fromarray(LEVELS.astype(np.uint16) * 16).save(tmp_path / "a.png")
    np.testing.assert_allclose(
        states(eq.compile_string(eq.starter_model(tmp_path)), tmp_path), LEVELS / 4095 * 16, 1e-6
    )
    Image.fromarray(LEVELS - np.float32(1000.5)).save(tmp_path / "scan.tif")
    scan = eq.compile_string(eq.starter_model(tmp_path / "scan.tif"))
    np.testing.assert_array_equal(states(scan, tmp_path / "scan.tif"), LEVELS - 1000.5)


def test_a_folder_that_lacks_a_class_does_not_renumber_the_others(tmp_path):
    (tmp_path / "dog").mkdir()
    Image.fromarray(LEVELS).save(tmp_path / "dog" / "0.png")
    with pytest.raises(eq.DataError, match="1 classes and layer 'y' 2; name them"):
        model("visible v: binary[2, 2];visible y: categorical(2)").energy(tmp_path)
