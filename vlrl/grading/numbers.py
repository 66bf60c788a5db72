"""The exact value of a number, in digits or in words."""

import re
import struct
from decimal import Decimal
from fractions import Fraction

_SMALL_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS_WORDS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINAL_WORDS = "first second third fourth fifth sixth seventh eighth ninth tenth"

COUNTS = {word: value for value, word in enumerate(_SMALL_WORDS.split())}
COUNTS |= {word: 10 * value for value, word in enumerate(_TENS_WORDS.split(), 2)}
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALES |= {"万": 10**4, "亿": 10**8}
_ORDINALS = {word: value for value, word in enumerate(_ORDINAL_WORDS.split(), 1)}
_DENOMINATORS = {word: value for word, value in _ORDINALS.items() if value > 2} | {"half": 2, "quarter": 4}
_DENOMINATORS |= {f"{word}s": value for word, value in _DENOMINATORS.items()}
_CHINESE_COUNTS = {digit: value for value, digit in enumerate("零一二三四五六七八九十")} | {"两": 2}
NUMBER_WORDS = frozenset({*COUNTS, *SCALES, *_DENOMINATORS, *_CHINESE_COUNTS})

# Digits are grouped in threes, or as in India: 12,34,567.
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?:[ ']\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}"
_DECIMAL = rf"(?:(?:{_GROUPED}|\d+)(?:\.\d*)?|\.\d+)"
_SIGN = re.compile(r"(?:([-+]) ?|(minus |negative |负))?(.*)", re.DOTALL)
_SCIENTIFIC = re.compile(rf"({_DECIMAL})(?:e([-+]?\d{{1,3}})|st|nd|rd|th)?")
_POWER_OF_TEN = re.compile(rf"(?:({_DECIMAL}) ?(?:\\times|\\cdot|[x*]) ?)?10 ?\^ ?[{{(]? ?([-+]?\d{{1,3}}) ?[}})]?")
_LATEX_FRACTION = re.compile(r"\\frac ?(?:\{ ?([^{}]*?) ?\}|(\d)) ?(?:\{ ?([^{}]*?) ?\}|(\d))")
_FRACTION = re.compile(rf"(?:(\d+) +(?=\d+ ?/))?({_DECIMAL}) ?/ ?({_DECIMAL})")
_SCALED = re.compile(rf"({_DECIMAL}) ?({'|'.join(SCALES)})")
MAX_NUMBER_CHARS = 400


def read_number(text: str) -> Fraction | None:
    """The value of `text`, which `plain_math` has tidied. It is None unless all of the text is one number."""
    if len(text) > MAX_NUMBER_CHARS:
        return None
    signed = _SIGN.fullmatch(text.lower())
    if not signed:
        return None
    symbol, minus_word, rest = signed.groups()
    value = _in_digits(rest.strip())
    if value is None:
        value = _in_words(rest.replace("-", " ").split())
    if value and (symbol == "-" or minus_word):
        return -value
    return value


def _in_digits(text: str) -> Fraction | None:
    match = _SCIENTIFIC.fullmatch(text) or _POWER_OF_TEN.fullmatch(text)
    if match:
        return _decimal(match[1] or "1") * Fraction(10) ** int(match[2] or 0)
    match = _SCALED.fullmatch(text)
    if match:
        return _decimal(match[1]) * SCALES[match[2]]
    with_slash = _LATEX_FRACTION.sub(r" \1\2/\3\4", text, count=1).strip()
    match = _FRACTION.fullmatch(with_slash)
    if match:
        whole, numerator, denominator = (_decimal(part or "0") for part in match.groups())
        return whole + numerator / denominator if denominator else None
    return None


def _decimal(text: str) -> Fraction:
    return Fraction(Decimal(re.sub("[ ,']", "", text)))


def _in_words(words: list[str]) -> Fraction | None:
    if len(words) == 1 and words[0] in _ORDINALS | _CHINESE_COUNTS:
        return Fraction((_ORDINALS | _CHINESE_COUNTS)[words[0]])
    if "point" in words[:-1]:
        place = words.index("point")
        units = _count(words[:place] or ["zero"])
        digits = [COUNTS.get(word, 10) for word in words[place + 1 :]]
        if units is None or max(digits) > 9:
            return None
        decimals = "".join(map(str, digits))
        return Fraction(f"{units}.{decimals}")
    if words[-3:] == ["and", "a", "half"]:
        whole = _in_digits(" ".join(words[:-3])) or _count(words[:-3])
        return whole + Fraction(1, 2) if whole else None
    if words and words[-1] in _DENOMINATORS:
        numerator = 1 if words[:-1] in ([], ["a"]) else _count(words[:-1])
        return Fraction(numerator, _DENOMINATORS[words[-1]]) if numerator and numerator < 20 else None
    count = _count(words)
    return None if count is None else Fraction(count)


def _count(words: list[str]) -> int | None:
    """Each word must fit below the one before, so "twenty one" is a number and "two three" is not."""
    if words[:1] == ["a"] and words[1:2] and words[1] in SCALES:
        words = ["one", *words[1:]]
    total = 0
    part = 0  # This is the value of the words since the last "thousand" or "million".
    room = 100  # The next count must be below this.
    for index, word in enumerate(words):
        if COUNTS.get(word, room) < room:
            part += COUNTS[word]
            room = 10 if COUNTS[word] >= 20 else 0
        elif word == "hundred" and part:
            part *= 100
            room = 100
        elif word in SCALES and part:
            total += part * SCALES[word]
            part = 0
            room = 100
        elif not (word == "and" and 0 < index < len(words) - 1 and words[index - 1] in SCALES):
            return None
    return total + part if words else None


def float_as_written(value: float) -> str:
    """The decimal that someone typed, before float32 or arithmetic added digits to it: 0.1 for 0.10000000149."""
    text = repr(value) if value.is_integer() else f"{value:.15g}"
    if not value.is_integer() and len(Decimal(text).as_tuple().digits) > 9 and _as_float32(value) == value:
        roundings = (f"{value:.{digits}g}" for digits in range(1, 10))
        text = next(rounding for rounding in roundings if _as_float32(float(rounding)) == value)
    return format(Decimal(text), "f")


def _as_float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]
