"""A spreadsheet's number, date or time as its format shows it, but never rounded."""

import datetime
import re

from vlrl.data.problems import BadRow

_TOKEN = re.compile(r'"[^"]*"|\\.|[_*].|\[[^]]*\]|General|AM/PM|y+|m+|d+|h+|s+|.', re.IGNORECASE)
_SECTION = re.compile(r'(?:^|;)((?:"[^"]*"|\\.|[^;])*)')
_DIGITS = ("0", "#", "?", "general")
_DECORATION = " $€£¥₹()-+"  # Currency signs, and the marks of a negative number, do not change which number it is.


def number_text(value: float, style: str) -> str:
    """Zeros, a percent sign and the format's own words are kept. Grouping and currency signs are not."""
    if style == "General":
        return _digits(value, "")
    tokens = _tokens(value, style)
    places = [index for index, token in enumerate(tokens) if token.lower() in _DIGITS]
    if not places:
        return _literal(tokens).strip(_DECORATION + "@") or _digits(value, "")
    pattern = _literal(tokens[places[0] : places[-1] + 1])
    prefix = _literal(tokens[: places[0]])
    suffix = _literal(tokens[places[-1] + 1 :])
    if suffix.startswith(",") or re.search(r"/|[eE][+-]", pattern):  # These scale or round the number.
        return _digits(value, "")
    number = _digits(value * 100 if "%" in tokens else value, pattern)
    if not prefix.strip(_DECORATION):
        prefix = ""
    if not suffix.strip(_DECORATION + "."):
        suffix = ""
    return (prefix + number + suffix).strip()


def _tokens(value: float, style: str) -> list[str]:
    """A format may have one section each for positive numbers, negative numbers and zero."""
    sections = _SECTION.findall(style)
    if re.search(r"\[[<>=]", style) and '"' in style:
        raise BadRow(f"has the conditional format {style}; store what it shows as text")
    index = 0
    if value < 0:
        index = 1
    elif value == 0:
        index = 2
    tokens = _TOKEN.findall(sections[index] if index < len(sections) else sections[0])
    return [token for token in tokens if token[0] not in "[_*"]  # These set colours, locales and spacing.


def _literal(tokens: list[str]) -> str:
    return "".join(token.strip('"').removeprefix("\\") for token in tokens)


def _digits(value: float, pattern: str) -> str:
    number = float(f"{value:.15g}")  # A spreadsheet keeps 15 digits.
    text = str(int(number) if number.is_integer() else number)
    zeros = re.fullmatch(r"(0+)(?:\.(0+))?", pattern)
    if zeros:
        padded = f"{abs(number):0{len(pattern)}.{len(zeros[2] or '')}f}"
        sign = "-" if number < 0 else ""
        return sign + padded if float(padded) == abs(number) else text
    if re.fullmatch(r"0+([- ]0+)+", pattern) and text.isdigit() and len(text) <= pattern.count("0"):
        digits = iter(text.zfill(pattern.count("0")))  # This is a code, such as 000-0000.
        return re.sub("0", lambda _: next(digits), pattern)
    return text


def moment_text(value: datetime.datetime | datetime.time | datetime.timedelta, style: str) -> str:
    """A whole date is written as 2026-01-31. A time, a duration or a part of a date follows its format."""
    tokens = [token for token in _TOKEN.findall(style.split(";")[0]) if not re.match(r"\[[^hms]", token, re.I)]
    kinds = {token[0].lower() for token in tokens if token.isalpha()}
    if isinstance(value, datetime.timedelta):
        seconds = value.total_seconds()
        moment = datetime.datetime.min + abs(value)
    else:
        moment = value if isinstance(value, datetime.datetime) else datetime.datetime.combine(datetime.date.min, value)
        seconds = moment.hour * 3600 + moment.minute * 60 + moment.second
    is_rounded = moment.microsecond or (moment.second and "s" not in kinds)
    if {"y", "d"} <= kinds or not kinds or is_rounded or "0" in tokens:
        return str(value).removesuffix(" 00:00:00")
    has_half_days = "AM/PM" in map(str.upper, tokens)
    is_clock = not kinds & {"y", "d"} and bool(kinds & {"h", "s"} or "[" in style)
    hour = (moment.hour + 11) % 12 + 1 if has_half_days else moment.hour
    numbers = {
        "y": moment.year % 100,
        "m": moment.minute if is_clock else moment.month,
        "d": moment.day,
        "h": hour,
        "s": moment.second,
        "[h": int(abs(seconds) // 3600),
        "[m": int(abs(seconds) // 60),
        "[s": int(abs(seconds)),
    }
    names = {"yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    text = "-" if seconds < 0 else ""
    for token in tokens:
        code = token.lower()
        key = code[:2] if code.startswith("[") else code[0]
        if code in names:
            text += moment.strftime(names[code])
        elif key in numbers:
            text += str(numbers[key]).zfill(len(code.strip("[]")))
        else:
            text += _literal([token])
    return text.strip()
