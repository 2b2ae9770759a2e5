"""Text output formats, and escaping that keeps a user's text from being interpreted as a formula or as markup."""

import html
import json
import re
import unicodedata
from typing import Any

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        **{character: f"\\{character}" for character in "&%$#_{}"},
    }
)
_LATEX_SYMBOLS = {"±": r"$\pm$", "|": r"\textbar{}", "`": r"\`{}", "−": "$-$"}
_LATEX_GREEK_LETTERS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"


def collapse_whitespace(text: str) -> str:
    """Return `text` as one line, with a single space between its words."""
    return " ".join(text.split())


def format_text_table(rows: list[list[str]]) -> str:
    """Format `rows` as a text table, with the first column aligned left and the others aligned right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for heading, *values in rows:
        padded_values = [heading.ljust(widths[0]), *map(str.rjust, values, widths[1:])]
        lines.append("  ".join(padded_values).rstrip())
    return "\n".join(lines)


def to_strict_json(content: Any) -> str:
    """Serialize `content` as standard JSON, in which infinity becomes "inf", and NaN and -infinity become null."""
    sanitized_content = json.loads(json.dumps(content), parse_constant={"Infinity": "inf"}.get)
    return json.dumps(sanitized_content, indent=1)


def escape_spreadsheet_text(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text


def escape_markdown(value: object) -> str:
    """Format `value` as one line, with Markdown and HTML syntax escaped."""
    line = collapse_whitespace(str(value))
    return re.sub(r"([\\`*_\[\]|~$])", r"\\\1", html.escape(line, quote=False))


def escape_latex(text: str) -> str:
    """Escape `text` for a `tabular` under pdfLaTeX's default encodings, which lack Greek letters and `|`."""
    text = collapse_whitespace(text).translate(_LATEX_ESCAPES)
    text = "".join(map(_convert_latex_character, text))
    text = re.sub(r"-(?=-)", "-{}", text)  # Two hyphens would become a dash.
    # The line break that ends the previous row would take these characters as its arguments.
    return "{}" + text if text.startswith(("[", "*")) else text


def _convert_latex_character(character: str) -> str:
    if character not in _LATEX_GREEK_LETTERS:
        return _LATEX_SYMBOLS.get(character, character)
    letter = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
    return f"$\\{letter.title() if character.isupper() else letter.lower()}$"
