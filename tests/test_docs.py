"""The examples, and every model and Python block in the docs, run."""

import re
import runpy
import sys

import pytest
from conftest import ROOT

import energyql as eq

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in blocks(page, "eqm"):
        assert eq.compile_string(text).plan.blocks
    exec("\n".join(blocks(page, "python")), {})
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists()


def figures(name, tmp_path, monkeypatch, capsys, *arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return [float(figure) for figure in re.findall(r": (-?\d+\.\d+)", capsys.readouterr().out)]


@pytest.mark.filterwarnings("ignore::energyql.MixingWarning")
def test_the_demo(tmp_path, monkeypatch, capsys):
    # Independent pixels score -26.6.
    assert figures("digits.py", tmp_path, monkeypatch, capsys, "300")[0] > -25
    assert (tmp_path / "out" / "digits.png").exists()


def test_double_counting(tmp_path, monkeypatch, capsys):
    plain, corrected = figures("double_counting.py", tmp_path, monkeypatch, capsys)
    assert corrected > plain + 0.5


@pytest.mark.parametrize(("name", "count"), [("deep.py", 5), ("spike_and_slab.py", 1), ("bayes.py", 2)])
def test_other_examples(name, count, tmp_path, monkeypatch, capsys):
    assert len(figures(name, tmp_path, monkeypatch, capsys)) == count


def test_densities(tmp_path, monkeypatch, capsys):
    found = figures("densities.py", tmp_path, monkeypatch, capsys, "30")
    # One Gaussian scores -1.9 on the moons.
    assert found[0] > -1.5 and len(list((tmp_path / "out").glob("*.png"))) == 4


def test_images(tmp_path, monkeypatch, capsys):
    accuracy, separation = figures("images.py", tmp_path, monkeypatch, capsys, "10")
    assert accuracy > 0.8 and separation > 0.7 and (tmp_path / "out" / "jem.png").exists()


def test_imputation(tmp_path, monkeypatch, capsys):
    found = figures("imputation.py", tmp_path, monkeypatch, capsys, "sklearn:iris", "sklearn:wine")
    assert found[0] < min(found[1:3]) and found[3] < min(found[4:])


def test_ratings(tmp_path, monkeypatch, capsys):
    ours, item_means = figures("ratings.py", tmp_path, monkeypatch, capsys)
    assert ours < 0.8 * item_means


def test_features(tmp_path, monkeypatch, capsys):
    ours, *theirs = figures("features.py", tmp_path, monkeypatch, capsys)
    assert ours > max(theirs)


def test_proteins(tmp_path, monkeypatch, capsys, public_data):
    assert figures("proteins.py", tmp_path, monkeypatch, capsys, str(public_data("WW_domain.fasta")), "8")[0] > 0.9
    assert (tmp_path / "out" / "contacts.png").exists()
