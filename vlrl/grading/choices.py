"""Which options of a multiple-choice question a truth or an answer means."""

import re

from vlrl.grading import prose
from vlrl.grading.classify import Text, classify
from vlrl.grading.compare import same_value
from vlrl.grading.extract import MAX_PROSE_CHARS, Answer
from vlrl.grading.options import LETTERS, Lettered, Options, read_letters
from vlrl.grading.spelling import bare, plain_math, plain_text
from vlrl.grading.truth import true_value
from vlrl.grading.words import DENIAL, GRAMMAR, LINKS

Letters = frozenset[str]
NOTHING: Letters = frozenset()
_USUAL_LETTERS = frozenset("ABCDEFGHIJ")  # These are offered where the options are not known.
_MAX_NAME_WORDS = 3  # Longer text after a letter is an explanation.
# A capital A before a word is the article, and I is the speaker.
_LETTER_IN_PROSE = re.compile(r"(?<![A-Za-z\d'\\_^])(?:[B-HJ]|A(?! (?!is\b|or\b|and\b)[a-z]))(?![A-Za-z\d'])")
# There are many ways to dismiss a letter and few to choose one, so a sentence must have one of these.
_AFFIRMATION = re.compile(
    r"\b(?:correct(?:ly)?|right|true|best|closest|most|answers?|choose|chose|choice|select|pick|go(?:ing)? (?:with|for)"
    r"|say|match(?:es)?|fits?|corresponds?|aligns?)\b"
    r"|\b(?:is|are|be|it's) (?:\w+ ){0,2}\(?(?-i:[A-J])\b|\b(?-i:[A-J])\)? is the\b"
    r"|(?:^|\b(?:so|thus|hence|therefore)\b)\W*(?:option )?\(?(?-i:[A-J])\b(?! (?:are|\w+ld|must|can|\w+s)\b)"
    r"|正确|符合|答案|选(?!项)|[是为](?:选项)? ?(?-i:[A-J])",
    re.IGNORECASE,
)
_RETRACTION = re.compile(r"\b(?i:wait|actually|sorry|oops|i mean)\b[^.\n]{0,40}?\b([A-J])\W*$")
_ANOTHER_LETTER = re.compile(r"^(?:or|and)\b|\bor \(?[A-J]\b|(?<![\w\\])\([A-J]\)|^[A-J][.)]")
_PLACEHOLDER = re.compile(r"\W*(?:(?:option|figure|picture|image) ?)?(?:[a-z]|<image ?\d*>|)\W*", re.IGNORECASE)


def true_letters(written: str, options: Options, insist: bool = False) -> Lettered | None:
    """The options that a truth names, if any. With `insist`, letters count even where no options are known."""
    if len(written) > 1 and written in options:
        return Lettered(_with_text(written, options))
    truth = true_value(written)
    usual_letters = frozenset(LETTERS) if insist else _USUAL_LETTERS
    offered = _offered(options) or usual_letters
    is_a_choice = bool(options) or insist
    lettered = _read_letters(truth, options, joined=is_a_choice)
    if lettered and lettered.letters <= offered and (is_a_choice or not truth.islower()):
        return lettered
    named = _with_text(written, options) if len(written) > 1 else NOTHING
    named = named or _with_value(truth, options)
    return Lettered(named) if named else None


def is_chosen(truth: Lettered, answer: Answer, options: Options) -> bool:
    if not options and truth.text:  # A truth such as "C. 7" tells the text of its own option.
        own_letter = min(truth.letters)
        options = tuple(truth.text if letter == own_letter else "" for letter in sorted(_USUAL_LETTERS))
    chosen = _chosen(answer, options, several=len(truth.letters) > 1)
    if len(chosen) == len(truth.letters) == 1 and _text_of(chosen, options):  # An option may be listed twice.
        return _text_of(chosen, options) == _text_of(truth.letters, options)
    return chosen == truth.letters


def _chosen(answer: Answer, options: Options, several: bool) -> Letters:
    by_letter = _chosen_by_letter(answer.value, options, several)
    if by_letter is not None:
        return by_letter
    named = _with_text(answer.written, options) or _with_text(answer.stated, options)
    named = named or _with_value(answer.value, options) or _named_together(answer.value, options)
    if named or not (options or isinstance(classify(answer.value), Text)):
        return named
    sentence = prose.last_sentence(answer.stated[-MAX_PROSE_CHARS:])
    return _mentioned(sentence, options, several, is_conclusion=answer.stated != answer.whole)


def _chosen_by_letter(text: str, options: Options, several: bool) -> Letters | None:
    """The options that the text names by letter. It is None unless the text opens with a letter.

    Each lettered line counts, so a response that echoes the options does not pick a single one.
    """
    lines = prose.before_explanation(text).strip().split("\n", maxsplit=4 * len(LETTERS))
    offered = _offered(options) or frozenset(LETTERS)
    chosen = NOTHING
    for line in lines:
        lettered = _read_letters(line, options, joined=several)
        if lettered and lettered.letters <= offered:
            if not _text_agrees(lettered, options):
                return NOTHING
            chosen |= lettered.letters
        elif not chosen:
            return None
    return chosen


def _read_letters(text: str, options: Options, joined: bool) -> Lettered | None:
    """With `joined`, "AC" is two letters. An option's own text is never read as letters."""
    if len(text) > MAX_PROSE_CHARS or (len(text) > 1 and text in options):
        return None
    if "\\" in text or "$" in text or not text.isascii():
        text = plain_math(text).removeprefix("$")  # A prompt may ask for "Answer: $LETTER".
    text = bare(text)
    if len(text) > 1 and not _PLACEHOLDER.fullmatch(text) and _with_text(text, options):
        return None
    if joined and re.fullmatch("[A-Z]+", text) and len(set(text)) == len(text):
        return Lettered(frozenset(text))
    return read_letters(text)


def _offered(options: Options) -> Letters:
    return frozenset(LETTERS[: len(options)])


def _by_letter(options: Options) -> dict[str, str]:
    return {letter: option for letter, option in zip(LETTERS, options, strict=False) if option}


def _text_of(letters: Letters, options: Options) -> str:
    """The first option's text. It is empty where an option has none of its own, as when the options are pictures."""
    text = _by_letter(options).get(min(letters), "")
    return "" if _PLACEHOLDER.fullmatch(plain_math(text)) else text


def _with_text(text: str, options: Options) -> Letters:
    """The first option that has this text. One that has it letter for letter comes first."""
    if text and text in options:
        return frozenset(LETTERS[options.index(text)])
    wanted = plain_text(text)
    for letter, option in _by_letter(options).items():
        if plain_text(option) == wanted:
            return frozenset(letter)
    return NOTHING


def _with_value(text: str, options: Options) -> Letters:
    """The option that has this text, or else the only one that has this value."""
    exact = _with_text(text, options)
    if exact:
        return exact
    equal = frozenset(letter for letter, option in _by_letter(options).items() if same_value(option, text))
    return equal if len(equal) == 1 else NOTHING


def _named_together(text: str, options: Options) -> Letters:
    """The options of a list such as "cat and horse"."""
    parts = re.split(r",? and |[,;] ?", text, maxsplit=len(options))
    named = [_with_text(part, options) for part in parts]
    return NOTHING.union(*named) if all(named) else NOTHING


def _text_agrees(lettered: Lettered, options: Options) -> bool:
    """Whether the text after a letter leaves it standing: it is that option's, or a part of it, or an explanation."""
    text = prose.first_sentence(lettered.text)
    if not text or lettered.letters in (_with_text(lettered.text, options), _with_text(text, options)):
        return True
    retraction = _RETRACTION.search(lettered.text)
    if retraction and retraction[1] not in lettered.letters:
        return False
    if _ANOTHER_LETTER.search(text) or _lists_the_next_option(lettered, options):
        return False
    option = _text_of(lettered.letters, options)
    if option and same_value(option, text):
        return True
    if _with_value(text, options):
        return False
    words = plain_text(text).split()
    is_explanation = words[0] in (GRAMMAR | LINKS) - {"the", "an"} or "this" in words or "these" in words
    if not option or is_explanation:
        return True
    if not isinstance(classify(text), Text):
        return False
    shorter, longer = sorted([set(words), set(plain_text(option).split())], key=len)
    return shorter <= longer or len(words) > _MAX_NAME_WORDS


def _lists_the_next_option(lettered: Lettered, options: Options) -> bool:
    """Whether the line goes on with another option's label and text, as "A. cat B. dog" does."""
    for letter, option in _by_letter(options).items():
        if letter not in lettered.letters and re.search(rf"\b{letter}[.):] ?{re.escape(option)}", lettered.text):
            return True
    return False


def _mentioned(sentence: str, options: Options, several: bool, is_conclusion: bool) -> Letters:
    """The option that a sentence speaks of, by its letter or its words, if it denies nothing and names no other."""
    if "=" in sentence or "\\" in sentence:  # In working, a capital is a point or a variable.
        return NOTHING
    by_words, other_words = _mentioned_by_words(sentence, options)
    by_letter = frozenset(_LETTER_IN_PROSE.findall(sentence)) & (_offered(options) or _USUAL_LETTERS)
    if DENIAL.search(other_words):
        return NOTHING
    if not (by_words or is_conclusion or _AFFIRMATION.search(sentence)):
        return NOTHING
    mentioned = by_words | by_letter
    return mentioned if several or len(mentioned) == 1 else NOTHING


def _mentioned_by_words(sentence: str, options: Options) -> tuple[Letters, str]:
    """The options whose text the sentence holds, and the sentence without them.

    Longer options go first, since "light blue" does not mention "blue".
    """
    rest = plain_text(sentence)
    mentioned = set()
    for letter, option in sorted(_by_letter(options).items(), key=lambda pair: -len(pair[1])):
        value = classify(option)
        if isinstance(value, Text) and _text_of(frozenset(letter), options):
            rest, count = re.subn(rf"(?<![a-z\d]){re.escape(value.text)}(?![a-z\d])", " ", rest)
            if count:
                mentioned.add(letter)
    return frozenset(mentioned), rest
