"""Telling a hedge ("2 or 3", "2, 3", "3 or more") from working that leads up to a result ("2 and 3 make 5")."""

import re
from collections.abc import Sequence

from vlrl.grading.classify import Quantity, classify
from vlrl.grading.marks import Span
from vlrl.grading.words import CHANGES_THE_NEXT, CONCLUDERS, DOUBTS, GRAMMAR, LINKS, PREPOSITIONS, QUALIFIERS

_MAX_GAP_CHARS = 80  # Values that lie further apart are not offered together.
_MAX_NOUN_WORDS = 3
_TOKEN = re.compile(r"[^\W\d_]+(?:'[a-z]+)?|[,;.、，\n]|[=+*/×:<>]")
_SEPARATORS = {",", ";", ".", "、", "，", "\n", "and", "to"}
_CHINESE_OR = re.compile("或者?|还是")
_RESULT_FOLLOWS = re.compile(
    rf"\W*(?:[a-z]+ )?(?:in all|in total|remain|left|{'|'.join(sorted(LINKS | CONCLUDERS))})\b"
)
_OPEN_ENDED = re.compile(
    rf"[\s$,.(*]*(?:\\[])] ?)?(?:or|或者?|还是|{'|'.join(sorted(DOUBTS))})\b"
    r"(?! (?:so|equivalently|about|approximately)\b)"
    r"[^\n.]{0,20}?(?:\d[\d./]*|\b(?:more|less|fewer|greater|higher|lower|(?-i:[A-H]))\b)",
    re.IGNORECASE,
)


def with_rivals(text: str, values: Sequence[Span], lists_count: bool = True) -> str:
    """The last of `values`, joined with whatever the text offers beside it, so that a hedge equals no single value."""
    offered = [values[-1]]
    joint = ", "
    for earlier in reversed(values[:-1]):
        later = offered[0]
        if later.start - earlier.end > _MAX_GAP_CHARS:
            break
        gap = _tokens(text[earlier.end : later.start])
        if _offers_an_alternative(gap):
            joint = " or "
        elif not (lists_count and _continues_a_list(gap, text, earlier, later)):
            break
        offered.insert(0, earlier)
    last = values[-1]
    rivals = [span.text for span in offered[:-1] if not _same(span.text, last.text)]
    answer = joint.join([*rivals, last.text])
    open_end = _OPEN_ENDED.match(text, last.end)
    if open_end:
        alternative = open_end[0].split()[-1]
        if not _same(alternative, last.text):
            answer += f" or {alternative}"
    qualifier = _qualifier(text[max(offered[0].start - 30, 0) : offered[0].start])
    return f"{qualifier} {answer}" if qualifier else answer


def _qualifier(before: str) -> str:
    """The words at the end of `before` that deny, bound or change the value after them."""
    change = CHANGES_THE_NEXT.search(before)
    if change:
        return change[0].strip(" \n$*")
    for word in reversed(_tokens(before)):
        if word not in ("be", "a", "an", "the", "equal", "to"):
            return word if word in QUALIFIERS - {"or", "either"} else ""
    return ""


def _tokens(text: str) -> list[str]:
    without_commands = re.sub(r"\\[a-zA-Z]+", " ", text.lower())
    return _TOKEN.findall(_CHINESE_OR.sub(" or ", without_commands))


def _same(first: str, second: str) -> bool:
    """Saying one value twice, as in "1/2, or 0.5", is no hedge."""
    return not _meanings(first).isdisjoint(_meanings(second))


def _meanings(text: str) -> set[object]:
    value = classify(text)
    if not isinstance(value, Quantity) or value.number is None:
        return {(value,)}  # In a tuple, yes does not equal the number 1.
    if "%" in value.unit:
        return {value.number, value.number / 100}
    return {value.number}


def _offers_an_alternative(gap: list[str]) -> bool:
    for index in reversed(range(len(gap))):
        if gap[index] in CONCLUDERS:
            return False
        # An "or" in the middle of the gap joins other words, as in "red or blue cubes".
        joins_the_values = index in (0, 1, len(gap) - 1) or gap[index - 1] in _SEPARATORS
        if (gap[index] == "or" and joins_the_values) or (gap[index] in DOUBTS and index >= len(gap) - 3):
            return True
    return False


def _continues_a_list(gap: list[str], text: str, earlier: Span, later: Span) -> bool:
    """Nothing lies between the two but a noun and separators, and nothing says that the later is a result."""
    first_separator = next((index for index, token in enumerate(gap) if token in _SEPARATORS), 0)
    noun = gap[:first_separator]
    rest = gap[first_separator:]
    if len(noun) > _MAX_NOUN_WORDS or not GRAMMAR.isdisjoint(noun) or not _SEPARATORS.issuperset(rest):
        return False
    sentence = re.split(r"[.\n]\s", text[max(earlier.start - _MAX_GAP_CHARS, 0) : earlier.start])[-1]
    first_word = next(iter(_tokens(sentence)), "")
    sets_the_scene = rest == [","] and first_word in PREPOSITIONS
    is_worked_out = re.search(r"[\d)}] ?=", later.text) or _RESULT_FOLLOWS.match(text, later.end)
    return not (sets_the_scene or is_worked_out)
