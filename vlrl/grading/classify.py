"""Reading a short text as a value of one kind. Truths and answers are read by the same rules."""

import datetime
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

from vlrl.grading.formulas import MAX_MATH_CHARS
from vlrl.grading.numbers import read_number
from vlrl.grading.spelling import plain_math, plain_text
from vlrl.grading.units import Unit, split_unit
from vlrl.grading.words import APPROXIMATORS, CHANGES_THE_NEXT, FUNCTION_NAMES, GRAMMAR, MONTHS, QUALIFIERS


@dataclass(frozen=True)
class Quantity:
    """A number or a formula."""

    latex: str
    number: Fraction | None = None
    """It is None for a formula."""
    unit: Unit = frozenset()
    name: str = ""
    """What it is said to be, such as the x of "x = 3" or the route of "Route 66"."""
    equation: str = ""
    """The whole equation, if `latex` is its right side."""


@dataclass(frozen=True)
class Range:
    low: Fraction
    high: Fraction
    unit: Unit


@dataclass(frozen=True)
class Time:
    """A time of day, or a duration."""

    hour: int
    seconds: int
    """How many seconds it is past the hour."""
    half: str
    """It is "am", "pm" or empty."""


@dataclass(frozen=True)
class Text:
    text: str


Value = Quantity | Range | Time | datetime.date | bool | Text

_YES_OR_NO = dict.fromkeys(("yes", "true", "是", "是的"), True) | dict.fromkeys(("no", "false", "否", "不是"), False)
_TIME = re.compile(r"(\d{1,2}) ?: ?([0-5]\d)(?::([0-5]\d))? ?(?:([ap])\.? ?m\.?|o'clock)?", re.IGNORECASE)
_DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y年%m月%d日", "%B %d %Y", "%b %d %Y", "%d %B %Y", "%d %b %Y")
_RANGE = re.compile(r"between (.+?) and (.+)|(?:from )?(.+?) to (.+)|(.*?[\d%°]) ?- ?([\d$€£].*)", re.IGNORECASE)
_NAME = re.compile(r"(?:m? ?\\[a-zA-Z]+ ?)?[{|]?[^\W\d_]*[}|]?(?:_\{?[\w\\ ]+\}?)?(?:\(\w+\))?")
_INEQUALITY = re.compile(r"[<>]|!=|\\(?:[lg]eq?|neq?)\b")
_LETTERS = re.compile(r"\\[a-zA-Z]+|[^\W\d_]+")
# Digits that only look like arithmetic: "1 2 3", a version, a phone number, a day first or last, "1:2:3", "A1".
_CODE = re.compile(r".*\d \d.*|\d+([-./:])\d+(?:\1\d+)+|[a-zA-Z\d]*(?:[A-Z]|[a-z]\d)[a-zA-Z\d]*")


@lru_cache(maxsize=4096)
def _classify(text: str) -> Value:
    math = plain_math(text)
    if "\\" in math:
        math = " ".join(math.split())
    if "\n" not in math:
        for read in (_yes_or_no, _time, _date, _range, _quantity):
            value = read(math)
            if value is not None:
                return value
    return Text(plain_text(math))


def classify(text: str) -> Value:
    return _classify(text) if len(text) <= MAX_MATH_CHARS else Text(plain_text(text))


def _yes_or_no(text: str) -> bool | None:
    return _YES_OR_NO.get(text.lower().rstrip("!"))


def _time(text: str) -> Time | None:
    match = _TIME.fullmatch(text)
    if not match:
        return None
    hour, minutes, seconds, a_or_p = match.groups()
    half = f"{a_or_p.lower()}m" if a_or_p else ""
    return Time(int(hour), 60 * int(minutes) + int(seconds or 0), half)


def _date(text: str) -> datetime.date | None:
    """03/04/2021 is not among the formats, since countries read it differently. It stays text."""
    if len(text) < 32 and re.search(r"\d{4}\D+\d|\d\D+\d{4}", text):
        text = re.sub(r"(?<=\d)(?:st|nd|rd|th)\b|,|(?<=[a-z])\.| of\b", "", text)
        for layout in _DATE_FORMATS:
            with suppress(ValueError):
                return datetime.datetime.strptime(text, layout).date()
    return None


def _range(text: str) -> Range | None:
    if len(text) > 80:
        return None
    match = _RANGE.fullmatch(text)
    if not match:
        return None
    low, high = (_measure(end) for end in match.groups() if end is not None)
    if low.number is None or high.number is None or "/" in text.rpartition("-")[0] or "\\" in text:
        return None
    return Range(low.number, high.number, low.unit | high.unit)


def _measure(text: str) -> Quantity:
    """The text with its unit set apart, and its value if it is one number."""
    number = read_number(text)
    if number is not None:
        return Quantity(text, number)
    body, unit = split_unit(text)
    return Quantity(body, read_number(body), unit)


def _quantity(text: str) -> Quantity | None:
    first_word, _, rest = text.partition(" ")
    if first_word.lower().rstrip(".") in APPROXIMATORS:
        text = rest
    side = _right_side(text)
    if side:
        name, right = side
        quantity = _unnamed_quantity(right)
        return replace(quantity, name=name, equation=text) if quantity else None
    return _unnamed_quantity(text) or _labelled_number(first_word, rest)


def _unnamed_quantity(text: str) -> Quantity | None:
    if text[:1] + text[-1:] in ("()", "[]", "{}"):
        inner = _measure(text[1:-1].strip())
        if inner.number is not None:
            return inner if "," not in text else Quantity(text)  # (1,200) is a point.
    quantity = _measure(text)
    if quantity.number is not None:
        if len(quantity.unit) == 1 and quantity.unit <= MONTHS:  # "14 August" is "August 14".
            return Quantity(quantity.latex, quantity.number, name=min(quantity.unit)[:3])
        return quantity
    members = re.split(r",? (?:or|and) ", quantity.latex)  # It may list several solutions.
    return replace(quantity, latex=", ".join(members)) if all(map(_is_formula, members)) else None


def _labelled_number(label: str, text: str) -> Quantity | None:
    """A number after a word that names it, as in "Route 66" or "March 2019"."""
    name = label.lower().rstrip(":.")
    if len(name) < 2 or not name.isalpha() or name in QUALIFIERS | GRAMMAR | FUNCTION_NAMES:
        return None
    if CHANGES_THE_NEXT.search(name) or text[:1] == "-" or text[:1].isalpha():
        return None
    quantity = _measure(text.removeprefix("#"))
    if quantity.number is None:
        return None
    if name in MONTHS:
        return replace(quantity, name=name[:3])
    return replace(quantity, name="" if label.endswith(":") else name)


def _right_side(text: str) -> tuple[str, str] | None:
    """The name and the value in "x = 3" or "1 + 2 = 3". In "2√3 ≈ 3.46" the value is the exact one."""
    if r"\approx" in text:
        text = _as_equation(*text.split(r"\approx", maxsplit=1))
    sides = [side.strip(" &") for side in text.split("=")]
    if len(sides) < 2 or _INEQUALITY.search(text):
        return None
    if any(re.search(r", |,\D|;| or | and ", side) for side in sides[1:-1]):  # These are several equations.
        return None
    left = sides[0]
    right = sides[-1]
    if _NAME.fullmatch(left):
        return left.lower().replace(" ", ""), right
    if _measure(right).unit:  # The terms of "6 m + 6 m = 12 m" have units, and not variables.
        left = re.sub(r"(?<=\d) [a-zA-Z]+", "", left)
    is_arithmetic = all(run.startswith("\\") for run in _LETTERS.findall(left)) and ", " not in left
    return ("", right) if is_arithmetic else None


def _as_equation(exact: str, rounded: str) -> str:
    """Rewrites "exact ≈ rounded" as an equation that ends in the better of the two values."""
    exact = exact.strip()
    if _NAME.fullmatch(exact):
        return f"{exact}={rounded}"
    return exact if "=" in exact else f"={exact}"


def _is_formula(text: str) -> bool:
    """math-verify reads words as products of letters, so it gets only text that has none."""
    if r"\begin{" in text:
        return True
    if not re.search(r"[\d\\+*/^=<>(-]", text) or _CODE.fullmatch(text):
        return False
    return not any(_is_word(run, text) for run in _LETTERS.finditer(text))


def _is_word(run: re.Match[str], text: str) -> bool:
    letters = run[0]
    before = text[max(run.start() - 2, 0) : run.start()]
    after = text[run.end() : run.end() + 2]
    if letters.startswith("\\") or letters in FUNCTION_NAMES:
        return False
    if not letters.isascii():
        return not all("Α" <= letter <= "ω" or letter.isascii() for letter in letters)
    if len(letters) == 1 or (letters.isupper() and "\\" in text):  # Capitals are points, as in \angle ABC.
        return False
    is_beside_operator = before.strip().endswith(("+", "=")) or after.strip().startswith(("+", "="))
    if letters.lower() in GRAMMAR | QUALIFIERS and not is_beside_operator:
        return True
    in_arithmetic = re.search(r"[\d{(_]$|[+*^=] ?$", before) or re.match(r"[}^_]| ?[+*=]", after)
    longest_product = 4 if in_arithmetic else 2
    return len(letters) > longest_product
