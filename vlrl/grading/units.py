"""The unit or noun beside a number: `5 cm`, `$18`, `3 red cubes`."""

import re

from vlrl.grading.numbers import NUMBER_WORDS
from vlrl.grading.words import CHANGES_THE_LAST, FUNCTION_NAMES, GRAMMAR, QUALIFIERS

Unit = frozenset[str]  # It holds the unit's words, each in one spelling, and is empty if there is no unit.

# The spellings of one unit, in the singular.
_SPELLINGS = (
    "mm millimeter millimetre 毫米, cm centimeter centimetre 厘米, dm decimeter decimetre, m meter metre 米, "
    "km kilometer kilometre 千米 公里, nm nanometer nanometre, inch in, ft foot feet, yd yard, mi mile, ha hectare, "
    "mg milligram, g gram 克, kg kilogram kilo 千克, lb pound £ gbp, oz ounce, ton tonne, "
    "ml milliliter millilitre, l liter litre 升, gal gallon, "
    "ms millisecond, s sec second 秒, min minute 分钟, h hr hour 小时, yr year, am, pm, o'clock, "
    "° deg degree 度, °c celsius, °f fahrenheit, rad radian, % percent, "
    "$ dollar usd, € euro eur, ¥ yuan yen 元, ₹ rupee, ¢ cent, km/h kph kmh, mi/h mph, "
    "newton N, joule J, watt W, volt V, ampere amp, ohm ω, kelvin K, pa pascal, hz hertz, kw kilowatt, kj kilojoule, "
    "kpa, kn, kb, mb, gb, mol mole, px pixel, person people, child children, leaf leave"
)
_UNITS = {name: names.split()[0] for names in _SPELLINGS.split(", ") for name in names.split()}
_POWERS = {"square": "^2", "sq": "^2", "cubic": "^3"}
_CURRENCY = re.compile(r"([-+]?) ?(?:US)?([$€£¥₹]) ?(.+)")
_UNIT_TOKEN = re.compile(r"(?<![\\a-zA-Z])(?:[a-zA-Z][a-zA-Z']*|[Ωω])|°|[%$€£¥₹¢]|[\u3040-\u9fff]|(?:[^\W\d_]){3,}")
_UNIT_TEXT = re.compile(r"(?:[^\W\d_]|[ '°%$€£¥₹¢/.-]|\^ ?[{]?[23][}]?)+")
_MAX_UNIT_CHARS = 60


def split_unit(text: str) -> tuple[str, Unit]:
    """The text before a trailing unit, and the unit. Text that has none comes back whole."""
    currency: Unit = frozenset()
    price = _CURRENCY.fullmatch(text)
    if price:
        sign, symbol, amount = price.groups()
        text = sign + amount
        currency = frozenset({_UNITS[symbol]})
    for token in _UNIT_TOKEN.finditer(text, max(1, len(text) - _MAX_UNIT_CHARS)):
        before = text[: token.start()]
        if _opens_a_unit(token[0], before):
            unit = _read_unit(text[token.start() :])
            if unit is not None:
                return before.strip(), unit | currency
    return text, currency


def agree(first: Unit, second: Unit) -> bool:
    """A unit or a word may be left out on either side, but two that differ disagree."""
    return first <= second or second <= first


def _opens_a_unit(word: str, before: str) -> bool:
    """Tells the unit in `2 m` and `2 apples` from the variables in `2x`, `x + m` and `2ab`."""
    body = before.strip()
    if word.lower() in NUMBER_WORDS | FUNCTION_NAMES or not body:
        return False
    if body.endswith(r"\pi") and len(word) == 1 and word.isalpha() and word.isascii():
        return word == "m"  # Any other letter after π is a radius or a height.
    ends_in_math = body[-1].isdigit() or body.endswith(("}", ")", r"\pi"))
    if not ends_in_math and re.split("[ -]", body)[-1].lower() not in NUMBER_WORDS:
        return False
    follows_a_space = before != body
    if len(word) == 1 and word.isascii() and word.isalpha():
        has_variables = re.search(r"(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z])", body)
        is_plain_number = body.replace(".", "").isdigit()
        return _known(word) is not None and not has_variables and (follows_a_space or is_plain_number)
    longest_product = 2 if follows_a_space else 3
    is_word = len(word) > longest_product and not word.isupper()
    return _known(word) is not None or is_word or not word.isascii()


def _read_unit(text: str) -> Unit | None:
    if not _UNIT_TEXT.fullmatch(text) or CHANGES_THE_LAST.match(text):
        return None
    text = re.sub(r"(?i)(?:°|degrees?) ?([cf])(?:elsius|ahrenheit)?\b", r"°\1", text).replace("per cent", "%")
    words = re.findall(r"\^ ?\{?[23]|/|[^ /^{}]+", text.replace(".", ""))
    if any(word.lower() in QUALIFIERS | NUMBER_WORDS for word in words):
        return None
    unit: list[str] = []
    power = ""
    for index, word in enumerate(words):
        is_last = index == len(words) - 1
        means_inches = word == "in" and (is_last or words[index + 1].startswith("^"))
        if word.lower() in GRAMMAR and not means_inches:
            break  # The rest is a remark, as in "5 in all".
        if word.lower() in _POWERS and not is_last:
            power = _POWERS[word.lower()]
        elif word.startswith("^") or word in ("squared", "cubed"):
            if not unit:
                return None
            unit[-1] += "^3" if word[-1] == "3" or word == "cubed" else "^2"
        elif word in ("/", "per"):
            numerator = unit.pop() if unit else ""
            unit.append(numerator + "/")
        else:
            before = unit.pop() if unit and unit[-1].endswith("/") else ""
            unit.append(before + (_known(word) or _singular(word.lower())) + power)
            power = ""
    return frozenset(unit)


def _known(word: str) -> str | None:
    """The usual spelling of the unit that this word names, if it names one."""
    unit = _UNITS.get(word) or _UNITS.get(word.lower())
    if not unit and len(word) > 2:
        return _UNITS.get(_singular(word.lower()))
    return unit


def _singular(noun: str) -> str:
    noun = re.sub("ies$", "y", noun)
    return re.sub(r"(?:(?<=[cs]h)|(?<=ss)|(?<=x))es$|(?<!s)s$", "", noun)
