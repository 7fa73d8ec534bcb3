"""Finding and reading model files, the bundled ones included."""

import os
from pathlib import Path

from energyql.errors import CompileError, Diagnostic, suggest
from energyql.language import limits

_PACKAGE = Path(__file__).parent.parent
# An editable install holds stale copies of these folders, so a checkout's own come first.
_ROOT = _PACKAGE if (_PACKAGE / "grammar").is_dir() else _PACKAGE.parent
GRAMMAR = _ROOT / "grammar" / "eqm.lark"


def bundled_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_ROOT / "models").glob("*.eqm"))}


def read_model(path: str | os.PathLike[str]) -> tuple[str, str]:
    """The text and the file name of a model file, or of the bundled model with that bare name."""
    name, bundled = os.fspath(path), bundled_models()
    file = bundled[name] if name in bundled and not os.path.isfile(name) else Path(name)
    try:
        with file.open(encoding="utf-8-sig") as stream:
            return stream.read(limits.SOURCE_CHARACTERS + 1), name
    except FileNotFoundError:
        message = f"no such file, and no bundled model of that name{suggest(file.stem, bundled)}"
    except OSError as error:
        message = f"cannot read the file: {error.strerror}"
    except UnicodeDecodeError:
        message = "the file is not UTF-8 text; save it as UTF-8"
    raise CompileError([Diagnostic(1, 1, message)], filename=name)
