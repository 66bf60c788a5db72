"""Whether an answer is a given truth, by the rule of the truth's kind."""

import re
from fractions import Fraction

from vlrl.grading import formulas, units
from vlrl.grading.classify import Quantity, Range, Text, Time, classify
from vlrl.grading.spelling import plain_text
from vlrl.grading.words import MONTHS

_SIX_PLACES = Fraction(5, 10**7)
_FIVE_FIGURES = Fraction(1, 10**5)
_ARTICLE = re.compile(r"^(?:a|an|the) ")
_SPACED_PUNCTUATION = re.compile(r" ?([,:;/()]) ?")
_MAY_BE_A_PRODUCT = re.compile(r"\d*[a-z]{1,2}")  # "x", "ab", "2R"
_VARIABLE = re.compile(r"(?<![\\a-zA-Z_])(?<!_\{)[a-z](?![a-zA-Z])")


def same_value(truth: str, answer: str, tolerance: float = 0.0) -> bool:
    """`tolerance` is relative to the truth, and applies to numbers."""
    if plain_text(truth) == plain_text(answer):
        return True
    match classify(truth), classify(answer):
        case Quantity() as expected, Quantity() as given:
            return _same_quantity(expected, given, tolerance)
        case Range() as expected, Range() as given:
            return (expected.low, expected.high) == (given.low, given.high) and units.agree(expected.unit, given.unit)
        case Time() as expected, Time() as given:
            return _same_time(expected, given)
        case (Time() as time, Quantity() as hour) | (Quantity() as hour, Time() as time):  # "3 pm"
            half = "".join(hour.unit - {"o'clock"})
            is_an_hour = bool(hour.unit) and half in ("am", "pm", "") and hour.number in range(25)
            return is_an_hour and _same_time(time, Time(int(hour.number or 0), 0, half))
        case Text(expected_text), Text(given_text):
            return _same_text(expected_text, given_text)
        case (Text(letters), Quantity(number=None) as formula) | (Quantity(number=None) as formula, Text(letters)):
            return bool(_MAY_BE_A_PRODUCT.fullmatch(letters)) and formulas.equal(letters, formula.latex)
        case expected_value, given_value:
            return expected_value == given_value


def _same_text(truth: str, answer: str) -> bool:
    truth = _SPACED_PUNCTUATION.sub(r"\1", truth)
    answer = _SPACED_PUNCTUATION.sub(r"\1", answer)
    return truth in (answer, _ARTICLE.sub("", answer), f"the {answer}")


def _same_time(first: Time, second: Time) -> bool:
    """As with a unit, am or pm may be left out."""
    same_as_written = first.hour == second.hour and not (first.half and second.half)
    return first.seconds == second.seconds and (same_as_written or _hour_of_day(first) == _hour_of_day(second))


def _hour_of_day(time: Time) -> int:
    if time.half == "am":
        return time.hour % 12
    if time.half == "pm":
        return time.hour % 12 + 12
    return time.hour


def _same_quantity(truth: Quantity, answer: Quantity, tolerance: float) -> bool:
    if not units.agree(truth.unit, answer.unit):
        return False
    if _is_unsolved(answer) and "=" not in truth.latex + truth.equation:
        return False
    if truth.number is not None and answer.number is not None:
        return _names_agree(truth, answer) and _same_number(truth, answer, Fraction(str(tolerance)))
    if tolerance:
        expected, given = (formulas.real_value(quantity.latex) for quantity in (truth, answer))
        if expected is not None and given is not None:
            return _names_agree(truth, answer) and abs(given - expected) <= tolerance * abs(expected)
    if "=" in truth.latex + answer.latex or not _names_agree(truth, answer):
        # One equation may be the other rearranged.
        return formulas.equal(truth.equation or _latex(truth), answer.equation or _latex(answer))
    return truth.latex == answer.latex or formulas.equal(_latex(truth), _latex(answer))


def _is_unsolved(quantity: Quantity) -> bool:
    """Whether it is an equation that is not solved, such as 2x = 6. math-verify would take its right side."""
    if quantity.latex.count("=") != 1:
        return False
    return _VARIABLE.search(quantity.latex.partition("=")[0]) is not None


def _names_agree(truth: Quantity, answer: Quantity) -> bool:
    """A name may be left out on either side, but the truth's month is a part of its value."""
    if truth.name in MONTHS:
        return answer.name == truth.name
    return truth.name == answer.name or not (truth.name and answer.name)


def _latex(quantity: Quantity) -> str:
    """A number in the one spelling that math-verify cannot misread. A decimal stays one, since it may be rounded."""
    if quantity.number is None or re.fullmatch(r"-?\d*\.\d+", quantity.latex):
        return quantity.latex
    numerator, denominator = quantity.number.as_integer_ratio()
    return str(numerator) if denominator == 1 else rf"\frac{{{numerator}}}{{{denominator}}}"


def _same_number(truth: Quantity, answer: Quantity, tolerance: Fraction) -> bool:
    assert truth.number is not None and answer.number is not None
    pairs = [(truth.number, answer.number)]
    if {truth.unit, answer.unit} == {frozenset("%"), frozenset()}:  # 25% is also 0.25.
        if truth.unit:
            pairs.append((truth.number / 100, answer.number))
        else:
            pairs.append((truth.number, answer.number / 100))
    return any(abs(given - true) <= tolerance * abs(true) or _is_rounding(true, given) for true, given in pairs)


def _is_rounding(first: Fraction, second: Fraction) -> bool:
    """0.333333 is 1/3, which no decimal can write. Two numbers that decimals can write must be equal."""
    if _is_finite_decimal(first) == _is_finite_decimal(second):
        return False
    return abs(first - second) <= min(_SIX_PLACES, _FIVE_FIGURES * abs(first))


def _is_finite_decimal(number: Fraction) -> bool:
    """It is one if its denominator divides a power of ten."""
    return pow(10, number.denominator.bit_length(), number.denominator) == 0
