"""The Pygments lexer, which the package registers as `eqm`."""

from pygments import token
from pygments.lexer import RegexLexer, words

from energyql.language.couplings import KINDS
from energyql.language.functions import FUNCTIONS
from energyql.language.nets import STAGES
from energyql.language.spec import UNITS
from energyql.language.syntax import KEYWORDS


class EnergyQLLexer(RegexLexer):  # type: ignore[misc]
    name, aliases, filenames = "EnergyQL", ["eqm", "energyql"], ["*.eqm"]
    tokens = {
        "root": [
            (r"#.*", token.Comment.Single),
            (r"\s+", token.Whitespace),
            (words(KEYWORDS, suffix=r"\b(?=\s+[^\s=,:])"), token.Keyword),
            (words(("with", "as"), suffix=r"\b"), token.Keyword),
            (words(("true", "false"), suffix=r"\b"), token.Keyword.Constant),
            (words((*UNITS, *KINDS), suffix=r"\b"), token.Keyword.Type),
            (words((*FUNCTIONS, *STAGES, "normal"), suffix=r"\b"), token.Name.Builtin),
            (r"\"[^\"\n]*\"|'[^'\n]*'", token.String),
            (r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", token.Number),
            (r"--|->|[-+*/@^=|]", token.Operator),
            (r"[()\[\],:.]", token.Punctuation),
            (r"[^\W\d](\w|[^\x00-\x7f\s])*", token.Name),
        ]
    }
