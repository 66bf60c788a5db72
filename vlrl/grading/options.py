"""A multiple-choice question's options, and the letters that stand for them."""

import re
import string
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from vlrl.grading.spelling import plain_text
from vlrl.system.literals import read_literal
from vlrl.types import Message

LETTERS = string.ascii_uppercase
OPTION_COLUMNS = ("options", "choices")
MAX_OPTIONS_CHARS = 20_000
Options = tuple[str, ...]  # The first is A.

_LABEL = r"[(（\[]([A-Za-z])[)）\]][.:]?|([A-Za-z])(?:\)|[.:](?![A-Za-z]\.)|[、．：]| +[-–] )"
_LABELLED = re.compile(rf"(?:{_LABEL})\s*(.*)", re.DOTALL)
_LABEL_IN_PROMPT = re.compile(rf"(?<![^\s:：;；,，。?？\u4e00-\u9fff])(?:{_LABEL})")
_INTRODUCTION = re.compile(r"(?:(?:the )?(?:option|choice|letter)s? |选项?)", re.IGNORECASE)
_LETTER_LIST = re.compile(
    r"[(\[]?['\"]?[A-Za-z]['\"]?[)\]]?(?:(?:[ ,;&/、+]|\band\b|和)+\(?['\"]?[A-Za-z]['\"]?[)\]]?)*"
)


class Lettered(NamedTuple):
    """An answer that names options by letter: `B`, `A and C`, `(B) dog`."""

    letters: frozenset[str]
    text: str = ""


def read_letters(text: str) -> Lettered | None:
    text = text.strip()
    introduction = _INTRODUCTION.match(text)
    if introduction:
        text = text[introduction.end() :]
    if len(text) < 100 and _LETTER_LIST.fullmatch(text):
        letters = re.findall(r"\b[A-Za-z]\b", text.replace("和", " "))
        return Lettered(frozenset(letter.upper() for letter in letters))
    labelled = _LABELLED.fullmatch(text)
    if not labelled:
        return None
    bracketed, bare, rest = labelled.groups()
    if bracketed or bare.isupper():
        return Lettered(frozenset((bracketed or bare).upper()), rest)
    return None


def options_of(row: Mapping[str, Any], messages: Sequence[Message]) -> Options:
    """From the row's column, or else from the lettered lines of its question. Empty if it has neither."""
    return column_options(row) or lettered_options(question_of(messages))


def question_of(messages: Sequence[Message]) -> str:
    return next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")


def column_options(row: Mapping[str, Any]) -> Options:
    for name in OPTION_COLUMNS:
        value = row.get(name)
        if isinstance(value, str):
            value = _options_in_text(value)
        if isinstance(value, Mapping) and _has_letter_labels(value):
            value = value["text"]
        if isinstance(value, Mapping) and [str(key).upper() for key in value] == list(LETTERS[: len(value)]):
            value = list(value.values())
        if not isinstance(value, list | tuple):
            continue
        options = _tidied(value)
        if options:
            return options
    return ()


def _has_letter_labels(value: Mapping[str, Any]) -> bool:
    """ARC and CommonsenseQA give the options as a list of labels beside a list of texts."""
    labels = value.get("label")
    return "text" in value and isinstance(labels, list) and labels == list(LETTERS[: len(labels)])


def _tidied(items: Sequence[Any]) -> Options:
    is_nested = len(items) == 1 and isinstance(items[0], list)
    items = list(items[0] if is_nested else items)
    while items and items[-1] in (None, ""):  # A table pads every row to the most options.
        items.pop()
    if not 2 <= len(items) <= len(LETTERS) or not all(isinstance(item, str | int | float) for item in items):
        return ()
    options = tuple(str(item).strip() for item in items)
    unlabelled = []
    for letter, option in zip(LETTERS, options, strict=False):
        labelled = _LABELLED.fullmatch(option)
        if not labelled or (labelled[1] or labelled[2]).upper() != letter:
            return options
        unlabelled.append(labelled[3] or option)
    return tuple(unlabelled)


def _options_in_text(text: str) -> Any:
    """A list as JSON, Python or NumPy prints it, or lettered lines."""
    text = text.strip()
    if len(text) > MAX_OPTIONS_CHARS:
        return None
    value = read_literal(text, numpy_lists=True)
    return lettered_options(text) if value is None else value


@lru_cache(maxsize=256)
def lettered_options(question: str) -> Options:
    """The last run of labels A, B, … in one style, on lines of their own or side by side."""
    runs: dict[tuple[bool, str], list[re.Match[str]]] = {}
    best: list[re.Match[str]] = []
    for label in _LABEL_IN_PROMPT.finditer(question):
        letter = label[1] or label[2]
        just_before = question[max(label.start() - 3, 0) : label.start()]
        opens_line = not just_before.rpartition("\n")[2].strip(" -*")
        punctuation = label[0].replace(letter, "").strip()
        run = runs.setdefault((letter.isupper(), punctuation), [])
        if letter.upper() == "A" and (opens_line or len(run) < 2 or "\n" in question[run[-1].end() : label.start()]):
            run[:] = [label]
        elif letter.upper() == LETTERS[len(run) : len(run) + 1] and run:
            run.append(label)
            best = list(run)
    if not best:
        return ()
    ends = [label.start() for label in best[1:]] + [len(question)]
    texts = (question[label.end() : end].strip() for label, end in zip(best, ends, strict=True))
    return tuple(text.partition("\n")[0].strip(" ,;，；") for text in texts)


def unshown_options(row: Mapping[str, Any], messages: Sequence[Message]) -> str:
    """Lettered lines for the options that a row has in a column, unless its prompt lists them already."""
    options = column_options(row)
    if not options:
        return ""
    prompt = "\n".join(message["content"] for message in messages)
    text = plain_text(prompt)
    lines = {plain_text(line.lstrip("-*•1234567890.) ")) for line in prompt.split("\n")}
    wanted = [plain_text(option) for option in options]
    listed = text
    if not lettered_options(prompt):
        _, *after_heading = re.split(r"(?:options|choices) ?:", text, maxsplit=1)
        listed = "".join(after_heading)
    if all(option in listed or option in lines for option in wanted):
        return ""
    return "".join(f"\n{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))
