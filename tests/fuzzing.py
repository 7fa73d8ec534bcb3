"""Mutating known programs. Any text must give a model or a CompileError.

python tests/fuzzing.py SECONDS [SEED] fuzzes for that long, and prints one text for each kind of crash.
"""

import random
import re
import sys
import time
import traceback
from pathlib import Path

import energyql as eq
from energyql.language.check import check
from energyql.language.formatter import formatted
from energyql.language.functions import FUNCTIONS
from energyql.language.sources import bundled_models
from energyql.planning.layout import Structure
from energyql.planning.plan import Plan

TOKEN = re.compile(r'"[^"\n]*"|\d+\.?\d*|\w+|--|->|\s+|.', re.DOTALL)
WRONG = re.sub(r"(?m)^!.*", "", (Path(__file__).parent / "wrong_programs.txt").read_text(encoding="utf-8"))
RIGHT = [re.sub(r"#.*", "", path.read_text(encoding="utf-8")).strip() for path in bundled_models().values()]
RIGHT = [re.sub(r"(?<== )\d{2,}\b", "12", text) for text in RIGHT]
RIGHT += [
    'visible x: gaussian[2, 3] with missing=drop\nhidden h: categorical("a", "b")[2]\nparam A[3, 2]\nlet u = x @ A\n'
    'energy logsumexp(u * h, axis=0)[0] + einsum("ij,jk,ik->", x.z, A, h) + sum(roll(x, 1, axis=1)[:, None, 0]^2)',
    "input n: real\nvisible v: multinomial(n)[4]\nvisible r: rectified[2, 5] with bias=channel\nhidden d: drelu[2, 3]\n"
    "net f = conv(2, 2) | residual(layernorm | tanh) | pool(2) | flatten | linear(1) with l2=0.1\n"
    "couple r -- d: conv(3)\ncouple v -- r with init=normal(0.1)\nenergy f(r, n) + mean(concat(v, [1, 2])^3)\n"
    "sample r with kernel=mala\ntrain with method=cd, steps=2, freeze=[f, v]",
]
PROGRAMS = [
    TOKEN.findall(text) for text in RIGHT * 6 + RIGHT[-2:] * 40 + [text for text in WRONG.split("\n\n") if text.strip()]
]
ODD = [
    "0",
    "1",
    "2",
    "-1",
    "0.5",
    "1e30",
    "1e999",
    "99999999999",
    "...",
    "None",
    "[]",
    "[0]",
    "[[1]]",
    '""',
    "\0",
    "\ufeff",
    "层",
    "\ud800",
    "\x0c",
]
WORDS = sorted({token for program in PROGRAMS for token in program} | set(ODD))


def mutated(rng):
    program = list(rng.choice(PROGRAMS))
    for _ in range(rng.choice([1, 1, 1, 2, 2, 3, 6])):
        # Most changes go to names and numbers inside expressions, where they often leave a model.
        inside = [
            n
            for n, word in enumerate(program)
            if word[0].isalnum() and set(program[max(0, n - 2) : n]) & set("([,*+@^")
        ]
        at, other = rng.choice(inside if inside and rng.random() < 0.7 else range(len(program))), rng.choice(PROGRAMS)
        start, token = rng.randrange(len(other)), program[at]
        alike = [
            word
            for word in program
            if word[0].isalpha() == token[0].isalpha() and word[0].isdigit() == token[0].isdigit()
        ]
        program[at : at + 1] = rng.choice(
            [
                [rng.choice(alike)],
                [rng.choice(alike)],
                [rng.choice(ODD[:8] if token[0].isdigit() else alike)],
                [rng.choice(WORDS)],
                [rng.choice(ODD)],
                [" "],
                [token, *other[start : start + rng.randrange(1, 12)]],
                [
                    rng.choice(list(FUNCTIONS)),
                    "(",
                    token,
                    rng.choice([")", ")", f", {rng.choice(alike)})", ", axis=-1)"]),
                ],
                ["(", token, rng.choice("+-*/@^"), rng.choice(alike + ODD[:6]), ")"],
                [token, rng.choice(["[0]", "[:1]", "[None]", "[..., ::-1]", "[[0, 0]]"])],
            ]
        )
    return "".join(program)


def exercise(text):
    """Whether the text is a model. It is formatted and planned, and compiled if it is small."""
    try:
        assert formatted(tidy := formatted(text)) == tidy
        spec = check(text)
        str(Plan(Structure(spec)))
        if sum(value.size for value in spec.values.values()) < 10**5:
            eq.compile_string(text, device="cpu")
    except eq.CompileError as error:
        assert str(error) and error.diagnostics
        return False
    return True


if __name__ == "__main__":
    rng, end = random.Random(int(sys.argv[2]) if len(sys.argv) > 2 else 0), time.time() + float(sys.argv[1])
    seen, tried, compiled = set(), 0, 0
    while time.time() < end:
        text, tried, began = mutated(rng), tried + 1, time.process_time()
        try:
            compiled += exercise(text)
            assert time.process_time() - began < 3, "slow"
        except Exception as error:
            own = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename
            ]
            if (kind := (type(error).__name__, Path(own[-1].filename).name, own[-1].lineno)) not in seen:
                seen.add(kind)
                print(kind, ascii(str(error))[:150], ascii(text), flush=True)
    print(f"{tried} texts, {compiled} models, {len(seen)} kinds of crash")
    sys.exit(bool(seen))
