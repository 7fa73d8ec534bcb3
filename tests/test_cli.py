"""The command line, as a user meets it."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import energyql as eq
from energyql import cli

CLASSES = 'const n = 2\nvisible v: binary[2, 2]\nvisible y: categorical("dark", "light")\nhidden h: binary[n]\ncouple v, y -- h\ntrain with method=exact\n'


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.eqm").write_text(CLASSES)
    labels = np.arange(200) % 2
    np.savez("d.npz", v=np.repeat(labels[:, None], 4, 1), y=labels)

    def command(line):
        monkeypatch.setattr(sys, "argv", ["energyql", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return command


def test_train_eval_and_sample(run):
    code, out, err = run("train m.eqm --data d.npz --out m.safetensors --set n=4 --epochs 300 --seed 1")
    assert code == 0 and "saved m.safetensors" in out and "100%" in err
    estimate = json.loads(run("eval m.safetensors --data d.npz --json")[1])
    assert estimate.keys() == {"value", "low", "high", "method"} and estimate["value"] > -0.9
    assert run("sample m.safetensors -n 50 --given y=light --out s.npz --seed 1")[0] == 0
    drawn = np.load("s.npz")
    assert drawn["h"].shape == (50, 4) and (drawn["y"] == 1).all() and drawn["v"].mean() > 0.9
    assert run("sample m.safetensors -n 9 --given y=0 --out s.PNG --seed 1")[0] == 0
    picture = np.asarray(Image.open("s.PNG"))
    assert picture.shape == (198, 198) and (picture == 0).mean() > 0.8


def test_resume(run):
    assert run("train m.eqm --data d.npz --out m.safetensors --epochs 100 --resume --seed 1")[0] == 0
    first = eq.load("m.safetensors").log_likelihood("d.npz").value
    assert run("train m.eqm --data d.npz --out m.safetensors --epochs 100 --resume")[0] == 0
    assert eq.load("m.safetensors").log_likelihood("d.npz").value > first
    assert "another model" in run("train m.eqm --data d.npz --out m.safetensors --resume --set n=3")[2]


def test_check_and_explain(run, tmp_path):
    (tmp_path / "bad.eqm").write_text("visible v: binry\nhidden h: spin[0]\n")
    code, out, err = run("check m.eqm bad.eqm rbm")
    assert code == 1 and out == "m.eqm: ok\nrbm: ok\n"
    assert "bad.eqm:1:12: error" in err and "bad.eqm:2:15: error" in err
    assert "h can be summed out" in run("explain m.eqm")[1]
    assert [block["layers"] for block in json.loads(run("explain m.eqm --json")[1])["blocks"]] == [["h"], ["v", "y"]]


def test_a_model_with_fixed_weights_is_sampled_from_its_file(run, tmp_path):
    (tmp_path / "ring.eqm").write_text("const G\nvisible file: spin[3]\ncouple file -- file: edges(G) with weight=9\n")
    np.save("g.npy", [[0, 1], [1, 2]])
    assert run("sample ring.eqm --set G=g.npy -n 5 --steps 50 --out s.npz")[0] == 0
    assert (np.abs(np.load("s.npz")["file"].sum(1)) == 3).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check rmb", "did you mean 'rbm'"),
        ("train m.eqm --data d.npz:x --out o", "no array 'x'"),
        ("train digits --data sklearn:digit --out o", "did you mean 'digits'"),
        ("train m.eqm --data m.eqm --out o", "data files are"),
        ("train m.eqm --data d.npz --out d.npz", "would overwrite"),
        ("train m.eqm --data d.npz --out m.eqm/o", "cannot write"),
        ("train m.eqm --data d.npz --out o --set k=1", "no const 'k'"),
        ("train m.eqm --data d.npz --out o --set n", "NAME=VALUE"),
        ("train m.eqm --data d.npz --out o --device tpu", "cannot use the device"),
        ("eval m.eqm --data d.npz", "train it first"),
        ("sample m.eqm --out s.gif", ".png or .npz"),
    ],
)
def test_mistakes_exit_with_a_message(run, tmp_path, line, message):
    code, _, err = run(line)
    assert code != 0 and message in err
    assert not (tmp_path / "o").exists()


def test_a_mistake_shows_no_traceback():
    done = subprocess.run([sys.executable, "-m", "energyql", "explain", "absent.eqm"], capture_output=True, text=True)
    assert done.returncode == 1 and "no such file" in done.stderr and "Traceback" not in done.stderr
