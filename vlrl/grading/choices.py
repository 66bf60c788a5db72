"""Which options of a multiple-choice question a truth or an answer means."""

import re

from vlrl.grading import prose
from vlrl.grading.classify import Text, classify
from vlrl.grading.compare import same_value
from vlrl.grading.extract import MAX_PROSE_CHARS, Answer
from vlrl.grading.options import LETTERS, Lettered, Options, read_letters
from vlrl.grading.spelling import bare, plain_math, plain_text
from vlrl.grading.words import GRAMMAR, LINKS

Letters = frozenset[str]
NOTHING: Letters = frozenset()
_USUAL_LETTERS = frozenset("ABCDEFGHIJ")  # where the options are not known
_MAX_NAME_WORDS = 3  # longer text after a letter is an explanation
# A capital A before a word is the article, and I is the speaker.
_LETTER_IN_PROSE = re.compile(r"(?<![A-Za-z\d'\\_^])(?:[B-HJ]|A(?! (?!is\b|or\b|and\b)[a-z]))(?![A-Za-z\d'])")
_DENIAL = re.compile(r"\b(?:not|no|never|neither|nor|except|wrong|incorrect|cannot|or)\b|n't|不", re.IGNORECASE)
_RETRACTION = re.compile(r"\b(?i:wait|actually|sorry|oops|i mean)\b[^.\n]{0,40}?\b([A-J])\W*$")
_PLACEHOLDER = re.compile(r"\W*(?:(?:option|figure|picture|image) ?)?(?:[a-z]|<image ?\d*>|)\W*", re.IGNORECASE)


def true_letters(truth: str, options: Options, insist: bool = False) -> Lettered | None:
    """None if the truth is no option. With `insist`, letters count as such even where no options are known."""
    offered = frozenset(LETTERS[: len(options)]) or (frozenset(LETTERS) if insist else _USUAL_LETTERS)
    lettered = _read_letters(truth, options, joined=bool(options) or insist)
    if lettered and lettered.letters <= offered and (options or insist or not truth.islower()):
        return lettered
    return Lettered(named) if (named := _named(truth, options)) else None


def is_chosen(truth: Lettered, answer: Answer, options: Options) -> bool:
    if not options and truth.text:  # "C. 7" tells the text of its own option
        place = LETTERS.index(min(truth.letters))
        options = (*[""] * place, truth.text, *[""] * (len(_USUAL_LETTERS) - place - 1))
    chosen = _chosen(answer, options, several=len(truth.letters) > 1)
    if len(chosen) == len(truth.letters) == 1 and _text_of(chosen, options):  # an option may be listed twice
        return _text_of(chosen, options) == _text_of(truth.letters, options)
    return chosen == truth.letters


def _chosen(answer: Answer, options: Options, several: bool) -> Letters:
    lines = [line for line in answer.value.split("\n") if line.strip()] or [""]
    one_per_line = len(lines) > 1 and (second := read_letters(lines[1])) and not second.text
    lettered = _read_letters(", ".join(lines) if one_per_line else lines[0], options, joined=several)
    if lettered and (not options or lettered.letters <= {*LETTERS[: len(options)]}):
        return lettered.letters if _text_agrees(lettered, options) else NOTHING
    named = _named(answer.written, options, exactly=True) or _named(answer.stated, options, exactly=True)
    named = named or _named(answer.value, options) or _named_together(answer.value, options)
    if options or isinstance(classify(answer.value), Text):
        return named or _mentioned(prose.last_sentence(answer.stated[-MAX_PROSE_CHARS:]), options, several)
    return named


def _read_letters(text: str, options: Options, joined: bool) -> Lettered | None:
    """With `joined`, also "AC"; unless that is an option's own text."""
    if len(text) > MAX_PROSE_CHARS:
        return None
    text = plain_math(text) if "\\" in text or "$" in text or not text.isascii() else bare(text)
    if len(text) > 1 and not _PLACEHOLDER.fullmatch(text) and _named(text, options, exactly=True):
        return None
    if joined and text.isascii() and text.isalpha() and text.isupper() and len({*text}) == len(text):
        return Lettered(frozenset(text))
    return read_letters(text)


def _text_of(letters: Letters, options: Options) -> str:
    """Empty where an option has no text of its own, as when the options are pictures."""
    place = LETTERS.index(min(letters))
    text = options[place] if place < len(options) else ""
    return "" if _PLACEHOLDER.fullmatch(plain_math(text)) else text


def _named(text: str, options: Options, exactly: bool = False) -> Letters:
    """The option that has this text or, unless `exactly`, the only one that has this value."""
    lettered = [(letter, option) for letter, option in zip(LETTERS, options, strict=False) if option]
    wanted = plain_text(text)
    found = [letter for letter, option in lettered if option == text]
    found = found or [letter for letter, option in lettered if plain_text(option) == wanted]
    if found or exactly:
        return frozenset(found[:1])
    found = [letter for letter, option in lettered if same_value(option, text)]
    return frozenset(found) if len(found) == 1 else NOTHING


def _named_together(text: str, options: Options) -> Letters:
    """As in "cat and horse"."""
    parts = [_named(part, options, exactly=True) for part in re.split(r",? and |[,;] ?", text, maxsplit=len(options))]
    return NOTHING.union(*parts) if all(parts) else NOTHING


def _text_agrees(lettered: Lettered, options: Options) -> bool:
    """Whether the text after a letter leaves it standing: it is that option's, or a part of it, or an explanation."""
    text = prose.first_sentence(lettered.text)
    if not text:
        return True
    if (retraction := _RETRACTION.search(lettered.text)) and retraction[1] not in lettered.letters:
        return False
    if re.match(r"(?:or|and)\b", text) or re.search(r"\bor \(?[A-J]\b|(?<![\w\\])\([A-J]\)|^[A-J][.)]", text):
        return _named(text, options, exactly=True) == lettered.letters  # it goes on to another letter
    option = _text_of(lettered.letters, options)
    if option and same_value(option, text):
        return True
    if _named(text, options):
        return False
    words = plain_text(text).split()
    if not option or words[0] in (GRAMMAR | LINKS) - {"the", "an"} or {"this", "these"} & {*words}:
        return True
    if not isinstance(classify(text), Text):
        return False
    shorter, longer = sorted([{*words}, {*plain_text(option).split()}], key=len)
    return shorter <= longer or len(words) > _MAX_NAME_WORDS


def _mentioned(sentence: str, options: Options, several: bool) -> Letters:
    """The option that a sentence speaks of, by its letter or its words, if it denies nothing and names no other."""
    text = plain_text(sentence)
    worded = [(letter, _text_of(frozenset(letter), options)) for letter in LETTERS[: len(options)]]
    found = set()
    for letter, option in sorted(worded, key=lambda pair: -len(pair[1])):  # "light blue" does not mention "blue"
        if option and isinstance(value := classify(option), Text):
            text, count = re.subn(rf"(?<![a-z\d]){re.escape(value.text)}(?![a-z\d])", " ", text)
            found |= {letter} if count else set()
    found |= {letter for letter in _LETTER_IN_PROSE.findall(sentence) if not options or letter in dict(worded)}
    is_working = re.search(r"[=\\]", sentence)  # where a capital is a point or a variable
    return NOTHING if is_working or _DENIAL.search(text) or (len(found) > 1 and not several) else frozenset(found)
