"""The formatter, the language server, the highlighters, and a short fuzz."""

import asyncio
import json
import random
import re
import subprocess
import sys

import fuzzing
import pytest
from click.testing import CliRunner
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from lsprotocol import types
from pygls.lsp.client import LanguageClient
from pygments import token
from pygments.lexers import get_lexer_for_filename

from energyql.cli import commands
from energyql.language.couplings import KINDS
from energyql.language.formatter import formatted
from energyql.language.functions import FUNCTIONS
from energyql.language.nets import STAGES
from energyql.language.sources import bundled_models
from energyql.language.spec import UNITS
from energyql.language.syntax import KEYWORDS, parse, statements, tokens

MESSY = """\ufeff
\t# A title\r
visible   层 :real( -1,1 )[ 2,3 ]with bias = none# why


net f=( linear( 4 )|silu # first
   # between
  |residual (tanh) )
energy- sum (层 [ : ,1 : ] ^ - 2 , axis = 0) [0]- -f (层)[0,0]
const c=[
1 ,"#",

2]
"""
TIDY = """# A title
visible 层: real(-1, 1)[2, 3] with bias=none  # why

net f = (linear(4) | silu  # first
    # between
    | residual(tanh))
energy -sum(层[:, 1:]^-2, axis=0)[0] - -f(层)[0, 0]
const c = [
    1, "#",
    2]
"""


def test_the_layout():
    assert formatted(MESSY) == TIDY


@given(st.sampled_from(fuzzing.RIGHT), st.randoms(use_true_random=False))
def test_formatting_keeps_meaning_and_comments_and_is_idempotent(text, rng):
    messy, comments = "", 0
    for statement in statements(text):
        depth = 0
        for word in tokens(statement):
            depth += (word in ("(", "[")) - (word in (")", "]"))
            breaks = depth > 0 and rng.random() < 0.15
            comments += breaks
            messy += word + rng.choice([" ", "\t", "   "]) + f"# it's (no. {comments}\n\n" * breaks
        messy += rng.choice(["\n", "\r\n", "\n\n\n", ' # "end\n', "\n  # alone\n"])
    tidy = formatted(messy)
    assert [parse(s) for s in statements(tidy)] == [parse(s) for s in statements(text)]
    assert re.findall("#.*", tidy) == re.findall("#.*", messy) and formatted(tidy) == tidy


def test_fmt_rewrites_checks_and_leaves_broken_files(tmp_path):
    good, bad = tmp_path / "good.eqm", tmp_path / "bad.eqm"
    good.write_bytes(MESSY.encode())
    bad.write_text("visible  v binary")
    good.chmod(0o600)

    def run(*arguments):
        return CliRunner().invoke(commands, ["fmt", *map(str, arguments)])

    assert run("--check", good).exit_code == 1 and good.read_bytes() == MESSY.encode()
    result = run(bad, good)
    assert result.exit_code == 1 and "bad.eqm:1:12" in result.stderr and bad.read_text() == "visible  v binary"
    assert (
        good.read_bytes() == TIDY.encode()
        and good.stat().st_mode & 0o777 == 0o600
        and run("--check", good).exit_code == 0
    )


def test_the_quick_commands_never_import_torch():
    code = (
        "import sys; from energyql.cli import commands; import energyql.lsp\n"
        "for command in (['check', 'jem'], ['explain', 'conv_dbn'], ['fmt', '--check', sys.argv[1]]):\n"
        "    try: commands(command)\n    except SystemExit as end: assert not end.code\n"
        "assert not {'torch', 'numba', 'scipy', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, bundled_models()["jem"]], check=True)


async def converse():
    client, published, uri = LanguageClient("test", "1"), asyncio.Queue(), "file:///model.eqm"
    client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda params: published.put_nowait(params.diagnostics))
    await client.start_io(sys.executable, "-m", "energyql", "lsp", "--stdio")
    await client.initialize_async(types.InitializeParams(capabilities=types.ClientCapabilities()))
    client.initialized(types.InitializedParams())
    name = types.TextDocumentIdentifier(uri=uri)

    def at(line, character):
        return {"text_document": name, "position": types.Position(line, character)}

    async def change(text):
        changes = [types.TextDocumentContentChangeWholeDocument(text=text)]
        versioned = types.VersionedTextDocumentIdentifier(uri=uri, version=2)
        client.text_document_did_change(
            types.DidChangeTextDocumentParams(text_document=versioned, content_changes=changes)
        )
        return await published.get()

    async def offered(line, character):
        return {
            item.label
            for item in (
                await client.text_document_completion_async(types.CompletionParams(**at(line, character)))
            ).items
        }

    # The first name takes two UTF-16 units.
    text = "visible 𠮷: binary[28, 28]\r\nhidden  h: binary[8]\r\ncouple 𠮷 -- hh\r\n"
    item = types.TextDocumentItem(uri=uri, language_id="eqm", version=1, text=text)
    client.text_document_did_open(types.DidOpenTextDocumentParams(text_document=item))
    (found,) = await published.get()
    assert "did you mean 'h'" in found.message and found.range == types.Range(
        types.Position(2, 13), types.Position(2, 15)
    )
    assert (
        {"h", "𠮷"} <= await offered(2, 14)
        and await offered(1, 11) == set(UNITS)
        and await offered(3, 0) == set(KEYWORDS)
    )
    assert not await change(text.replace("hh", "h") + "sample h with kernel=gibbs")
    assert "nuts" in await offered(3, 21) and await offered(3, 14) == {"kernel"}
    hover = (await client.text_document_hover_async(types.HoverParams(**at(2, 7)))).contents.value
    assert "[28, 28]" in hover and "gibbs" in hover
    place = await client.text_document_definition_async(types.DefinitionParams(**at(2, 13)))
    assert place.range.start == types.Position(1, 8)
    assert await client.text_document_hover_async(types.HoverParams(**at(9, 0))) is None
    options = types.FormattingOptions(tab_size=4, insert_spaces=True)
    (edit,) = await client.text_document_formatting_async(
        types.DocumentFormattingParams(text_document=name, options=options)
    )
    assert "hidden h:" in edit.new_text
    assert "no term confines" in (await change("visible x: real"))[0].message
    await client.shutdown_async(None)
    client.exit(None)
    await client.stop()


def test_the_language_server():
    asyncio.run(asyncio.wait_for(converse(), 60))


def test_the_highlighters_know_every_word():
    lexer = get_lexer_for_filename("model.eqm")
    for path in bundled_models().values():
        kinds = {kind for kind, _ in lexer.get_tokens(path.read_text(encoding="utf-8"))}
        assert token.Error not in kinds and {token.Keyword, token.Keyword.Type, token.Comment.Single} <= kinds
    patterns = json.loads((ROOT / "editors" / "eqm.tmLanguage.json").read_text())["patterns"]
    for word in [*KEYWORDS, *UNITS, *KINDS, *FUNCTIONS, *STAGES, "# a", '"a"', "1.5e-3", "->"]:
        assert any(re.fullmatch(pattern["match"], word) for pattern in patterns)


@pytest.mark.parametrize("seed", range(2))
def test_any_text_gives_a_model_or_a_compile_error(seed):
    rng = random.Random(seed)
    assert 20 < sum(fuzzing.exercise(fuzzing.mutated(rng)) for _ in range(500)) < 480
