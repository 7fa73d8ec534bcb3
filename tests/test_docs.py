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
    assert figures("digits.py", tmp_path, monkeypatch, capsys, "2")[0] > -25
    assert (tmp_path / "out" / "digits.png").exists()


def test_double_counting(tmp_path, monkeypatch, capsys):
    plain, corrected = figures("double_counting.py", tmp_path, monkeypatch, capsys)
    assert corrected > plain + 0.5


@pytest.mark.parametrize(("name", "count"), [("deep.py", 5), ("spike_and_slab.py", 1)])
def test_other_examples(name, count, tmp_path, monkeypatch, capsys):
    assert len(figures(name, tmp_path, monkeypatch, capsys)) == count
