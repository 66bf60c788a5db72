"""Differences of spelling that never change an answer."""

import re
import unicodedata

_MAX_WRAPPERS = 4
_WRAPPERS = {*('""', "''", "``", "**", "__"), *("“”", "‘’", "„“", "«»", "「」", "『』", "《》")}
_BOLD = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])")  # The power in 2**3 is not bold.

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_SYMBOLS = str.maketrans(
    dict.fromkeys("−–—‐‑", "-")
    | dict.fromkeys("×✕", r" \times ")
    | dict.fromkeys("·⋅", r" \cdot ")
    | {"÷": r" \div ", "⁄": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "∠": r"\angle ", "∪": r" \cup "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∛": r"√[3]", "’": "'"}
)
_FONT = r"\\(?:text(?:bf|it|rm|sf|tt|normal|up)?|math(?:rm|bf|it|sf|tt|normal)|boldsymbol|mbox) ?\{"
_IN_A_FONT = re.compile(rf"\$?{_FONT}((?:[^{{}}\\]|\\[ &%$#_])*)\}}\$?")
_LATEX_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:left|right|displaystyle|rm|bf)(?![a-zA-Z])|(?<=\d,)\\! *|\\!", ""),
        (r"(?<=\d)\\,(?=\d{3})|\{,\}", ","),
        (r"(?<!\\)\\(?:[,;: ]|q?quad|thinspace|hspace\{[^{}]{0,12}\})|~", " "),
        (r"(?<!\\)\\[][()]", ""),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\^ ?(?:\{ ?\\circ ?\}|\\circ)|\\(?:text)?degree\b", "°"),
        (r"\\%", "%"),
        (rf"(?:{_FONT})+([^{{}}]*)\}}", r" \1 "),
        (r"\*\*", "^"),
        (
            r"(?:√|(?<![\\a-z])sqrt) ?(\[3\])?(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+(?:\.\d+)?|[a-zA-Z]))",
            r"\\sqrt\1{\2\3\4}",
        ),
        (r"√", r"\\sqrt"),
        (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
        (r"[ \t]+", " "),
    ]
]
_NESTED_FONT = re.compile(r"\\(?:textbf|mathbf|text) ?\{ ?(\\(?:text|textbf|mathrm) ?\{[^{}]*\}) ?\}")


def without_bold(text: str) -> str:
    return _BOLD.sub("", text)


def without_text_command(text: str) -> str:
    r"""The words of `\text{Main Street}`, if that is the whole text."""
    wrapped = _IN_A_FONT.fullmatch(text)
    return wrapped[1].replace("\\", "") if wrapped else text


def bare(text: str) -> str:
    """The text without the spaces, quotes, emphasis and full stop around it."""
    inner = text.strip()
    for _ in range(_MAX_WRAPPERS):
        inner = inner.rstrip(".。．").strip()
        if inner[:1] + inner[-1:] not in _WRAPPERS:
            break
        inner = inner[1:-1].strip()
    return inner or text.strip()


def plain_text(text: str) -> str:
    """One spelling for each letter case, Unicode normal form and run of spaces."""
    text = bare(unicodedata.normalize("NFKC", text))
    return " ".join(text.casefold().split())


def plain_math(text: str) -> str:
    """LaTeX with no delimiters, fonts or spacing commands, also for what was written in Unicode's math symbols."""
    text = bare(text)
    if not text.isascii():
        text = _VULGAR_FRACTION.sub(r" \g<0>", text)
        text = _SUPERSCRIPTS.sub(r"^{\g<0>}", text).replace("º", "°")
        text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    text = _NESTED_FONT.sub(r"\1", _without_dollar_delimiters(text))
    for pattern, replacement in _LATEX_REWRITES:
        text = pattern.sub(replacement, text)
    return bare(text)


def _without_dollar_delimiters(text: str) -> str:
    """Dollar signs in pairs delimit math. One that is escaped or alone is a currency."""
    pieces = text.replace(r"\textdollar", r"\$").split(r"\$")
    in_pairs = sum(piece.count("$") for piece in pieces) % 2 == 0
    if in_pairs:
        pieces = [piece.replace("$", "") for piece in pieces]
    return "$".join(pieces)
