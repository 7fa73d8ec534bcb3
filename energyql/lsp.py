"""The language server: diagnostics as one types, completion, definitions, hovers and formatting."""

import functools
import re
from typing import Any, NamedTuple

import energyql
from energyql.errors import CompileError, Diagnostic
from energyql.extras import require
from energyql.language.check import PARAM_OPTIONS, analyse
from energyql.language.couplings import KINDS
from energyql.language.expr import show
from energyql.language.formatter import formatted
from energyql.language.functions import FUNCTIONS
from energyql.language.layers import LAYER_OPTIONS
from energyql.language.nets import STAGES
from energyql.language.settings import KERNELS, METHODS, OPTIMIZERS, PRETRAINING, SETTINGS
from energyql.language.spec import UNITS, Spec
from energyql.language.syntax import KEYWORDS, ROLES, statements
from energyql.planning.layout import Structure
from energyql.planning.plan import Plan

types, _server = require("lsprotocol.types", "the language server"), require("pygls.lsp.server", "the language server")

_WORD = re.compile(r"[^\W\d]\w*(\.\w+)*")
_OPTIONS = {
    **dict.fromkeys(ROLES, LAYER_OPTIONS),
    **dict.fromkeys(("param", "net"), PARAM_OPTIONS),
    "couple": ("weight", *PARAM_OPTIONS),
    "penalty": ("on",),
    "sample": ("kernel",),
    "train": tuple(SETTINGS),
}
_VALUES = {
    "kernel": KERNELS,
    "method": METHODS,
    "optimizer": OPTIMIZERS,
    "pretrain": PRETRAINING,
    "bias": ("unit", "channel", "none"),
    "missing": ("marginalize", "drop"),
    "on": ("data", "both"),
    **dict.fromkeys(("learn", "periodic"), ("true", "false")),
}
# What only the caller can supply is no mistake of the file's.
_SUPPLIED = re.compile(r"pass (consts|plugins)=")


class Analysis(NamedTuple):
    """All that could be read of a text, mistakes or not."""

    spec: Spec
    diagnostics: list[Diagnostic]
    plan: Plan | None


@functools.lru_cache(maxsize=16)
def _analysis(text: str) -> Analysis:
    spec, plan, mistakes = Spec("", ""), None, list[Any]()
    try:
        spec, mistakes = analyse(text)
        plan = Plan(Structure(spec)) if not mistakes else None
    except CompileError as error:
        return Analysis(spec, error.diagnostics, None)
    return Analysis(spec, spec.error(*mistakes).diagnostics, plan)


def _describe(found: Analysis, name: str) -> str | None:
    spec = found.spec
    if name in spec.layers:
        layer, blocks = spec.layers[name], found.plan.blocks if found.plan else []
        sampler = [f"Sampled by `{block.kernel}`: {block.reason}" for block in blocks if name in block.layers]
        return "\n\n".join([f"`{layer.role} {name}: {layer.units}`, of shape {show(layer.shape)}", *sampler])
    if name in spec.params:
        return f"`{name}`: a parameter of shape {show(spec.params[name].shape)}"
    if name in spec.nets or name in spec.values:
        value = spec.values.get(name) or spec.readouts.get(name)
        return f"`{name}`" + (f", of shape {show(value.shape)}" if value else "")
    return f"`{FUNCTIONS[name].usage}`" if name in FUNCTIONS else None


def _choices(before: str, spec: Spec) -> list[str]:
    """What may follow that much of the text."""
    last = [*statements(f"{before}_")]
    typed = re.sub(r"[\w.]*$", "", re.sub(r"\"[^\"]*\"|'[^']*'", "0", last[-1].source if last else "")).strip()
    first, options = next(iter(typed.split()), ""), re.search(r"\bwith\b(.*)$", typed, re.DOTALL)
    if not typed:
        return list(KEYWORDS)
    if "#" in typed.rpartition("\n")[2]:
        return []
    if (key := re.search(r"(\w+)\s*=$", typed)) and key[1] in _VALUES:
        return list(_VALUES[key[1]])
    nested = sum(map(typed.count, "([")) > sum(map(typed.count, ")]"))
    if options and not nested and options[1].strip()[-1:] in ("", ","):
        return list(_OPTIONS.get(first, ()))
    if typed.endswith(":") and not nested:
        return list(KINDS if first == "couple" else UNITS)
    if first == "net" and not options and typed.endswith(("=", "|", "residual(")):
        return list(STAGES)
    return [*spec.values, *spec.nets, *(FUNCTIONS if first not in ("couple", "sample") or options else ())]


def _span(document: Any, line: int, column: int) -> Any:
    """The word at that place, counted from 1, in the client's units."""
    text = document.lines[line - 1] if line <= len(document.lines) else ""
    start = column - 1 + (line == 1 and text.startswith("\ufeff"))
    word = _WORD.match(text, start)
    ends = (types.Position(line - 1, at) for at in (start, word.end() if word else start + 1))
    return types.Range(*(document.position_codec.position_to_client_units(document.lines, end) for end in ends))


def serve() -> None:
    server = _server.LanguageServer("energyql", energyql.__version__)

    def read(params: Any) -> tuple[Any, Analysis]:
        document = server.workspace.get_text_document(params.text_document.uri)
        return document, _analysis(document.source)

    def cursor(document: Any, params: Any) -> tuple[int, int]:
        if params.position.line >= len(document.lines):
            return len(document.lines), 0
        at = document.position_codec.position_from_client_units(document.lines, params.position)
        return at.line, at.character

    def word(document: Any, params: Any) -> str:
        line, column = cursor(document, params)
        words = _WORD.finditer("".join(document.lines[line : line + 1]))
        return next((found[0] for found in words if found.start() <= column <= found.end()), "")

    def publish(params: Any) -> None:
        (document, found), severity = read(params), types.DiagnosticSeverity
        diagnostics = [
            types.Diagnostic(
                range=_span(document, each.line, each.column),
                message=each.message,
                severity=severity.Information if _SUPPLIED.search(each.message) else severity.Error,
                source="energyql",
            )
            for each in found.diagnostics
        ]
        server.text_document_publish_diagnostics(
            types.PublishDiagnosticsParams(uri=document.uri, diagnostics=diagnostics, version=document.version)
        )

    def close(params: Any) -> None:
        server.text_document_publish_diagnostics(
            types.PublishDiagnosticsParams(uri=params.text_document.uri, diagnostics=[])
        )

    def complete(params: Any) -> Any:
        document, found = read(params)
        line, column = cursor(document, params)
        before = "".join(document.lines[:line]) + "".join(document.lines[line : line + 1])[:column]
        items = [types.CompletionItem(label=label) for label in _choices(before.replace("\r", ""), found.spec)]
        return types.CompletionList(is_incomplete=False, items=items)

    def define(params: Any) -> Any:
        document, found = read(params)
        name = word(document, params)
        place = found.spec.places.get(name) or found.spec.places.get(name.partition(".")[0])
        return place and types.Location(document.uri, _span(document, *place))

    def hover(params: Any) -> Any:
        document, found = read(params)
        text = _describe(found, word(document, params))
        return text and types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text))

    def tidy(params: Any) -> Any:
        document = read(params)[0]
        try:
            whole = types.Range(types.Position(0, 0), types.Position(len(document.lines) + 1, 0))
            return [types.TextEdit(whole, formatted(document.source))]
        except CompileError:
            return None

    server.feature(types.TEXT_DOCUMENT_DID_OPEN)(publish)
    server.feature(types.TEXT_DOCUMENT_DID_CHANGE)(lambda params: publish(params))
    server.feature(types.TEXT_DOCUMENT_DID_CLOSE)(close)
    server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=[":", "=", "|"]))(
        complete
    )
    server.feature(types.TEXT_DOCUMENT_DEFINITION)(define)
    server.feature(types.TEXT_DOCUMENT_HOVER)(hover)
    server.feature(types.TEXT_DOCUMENT_FORMATTING)(tidy)
    server.start_io()
