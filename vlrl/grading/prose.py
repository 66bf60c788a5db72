"""The answer in plain sentences: a stated conclusion, or else the last value."""

import re
from itertools import zip_longest

from vlrl.grading.classify import Text, classify
from vlrl.grading.hedges import with_rivals
from vlrl.grading.marks import Span
from vlrl.grading.numbers import COUNTS, SCALES
from vlrl.grading.options import read_letters
from vlrl.grading.spelling import bare
from vlrl.grading.words import GRAMMAR, LINKS, QUALIFIERS

_MAX_VALUES = 12  # looked at, from the end
_CONCLUSION_MARK = re.compile(
    r"""
    (?: \b(?:answer | (?:correct|right|best)\ (?:option|choice)) (?:\ to\ [^.\n]{1,60}?)?
        \ ?(?:is\b | (?:would|should|will|must)\ be\b | [:：=])
      | \bfinal\ answer\ *\n
      | 答案(?:应该?)?[是为:：] | [故应]选
      | \#{4}(?=\s*\S+(?:\ \w+)?\s*$)  # GSM8K's mark, unlike a Markdown heading, ends the text
    ) [\s:：]*
    """,
    re.IGNORECASE | re.VERBOSE,
)
# These speak about an answer without giving one: "This answer is consistent with the figure".
_REMARK = re.compile(
    r"(?:this|that|our|my) answer is (?:correct|right|reasonable|valid|accurate)\b|answer is (?:as follows|"
    r"(?:based|rounded|given|expressed|derived|obtained|supported|confirmed|consistent) "
    r"(?:on|to|in|as|by|from|with)\b)",
    re.IGNORECASE,
)
_LIST_MARK = re.compile(r"^ {0,8}(?:\d{1,2}[.)]|[-*•]) +(?=\S)", re.MULTILINE)
_JSON_ANSWER = re.compile(r'"(?:final_)?answer" ?: ?(?:"([^"\n]{1,400})"|([-\w.]{1,40}))', re.IGNORECASE)
# A full stop after one letter is a label's or an abbreviation's.
_SENTENCE_END = re.compile(r"(?<!^\w)(?<![\s(.][A-Za-z])(?<!\b[DMS][rt])[.!?](?=\s+[^a-z\s]|\s*$)|[。\n]")
_NOT_CLAIMED = re.compile(r"\b(?:whether|unsure|unclear|doubt|(?:not|\w+n't) (?:sure|think|believe|know))\b[^,;.]*$")
_SOURCE = re.compile(r"(\d\D*?) (?:in|of|from) (?:image|picture|photo|figure|table|step) \d+$", re.IGNORECASE)
_YEAR = re.compile(r"(\b(?:is|are|was|were) \W?\d[\d.,]*%?(?: [a-z]+){0,2}) (?:in|for|during) (?:19|20)\d\d$")
_REASON = re.compile(r"(?<=\S),? (?:because|since|as shown|as seen)\b|, (?:and |but )?not\b|\s\((?=[a-z]{2}[^()]*\)$)")
_EXPLANATION = re.compile(r"(?<=\S)\s+(?:Explanation|Reason(?:ing)?|Justification):")
_LINK = re.compile(rf"\b(?:{'|'.join(sorted(LINKS))})\b:? |: |[是为]", re.IGNORECASE)
_VERDICT = re.compile(
    r"(?:^|[.,:;!] |\b(?:so|thus|hence) )(yes|no)(?=[,.!;:](?! ?\d)| [-–—]|\s*$|\n| (?:there|it|he|she|they|the)\b)",
    re.IGNORECASE,
)

_DELIMITED = r"\$\$[^$]{1,400}\$\$|\$(?=\S)[^$\n]{1,400}(?<=\S)\$(?!\d)|\\\(.{1,400}?\\\)|\\\[.{1,400}?\\\]"
_MATH_CHARACTER = r"[-−–+*/^=\\{}()\[\]_.,:%°$€£¥₹√π⁰¹²³⁴-⁹⁻¼-¾⅐-⅞a-zA-Z\d]"
_UNSPACED = rf"(?<!{_MATH_CHARACTER})(?={_MATH_CHARACTER}*?[\d\\√π¼-¾⅐-⅞]){_MATH_CHARACTER}+(?<![.,:(])"
_OPERAND = rf"(?:{_DELIMITED}|[(\[][-\d., /]{{3,80}}[)\]]|{_UNSPACED}(?: \d+/\d+)?)"
_OPERATOR = r" ?[-+*/=×÷≈<>] ?"
_IN_DIGITS = rf"(?:\b[A-Za-z]{_OPERATOR}){{0,4}}{_OPERAND}(?:{_OPERATOR}(?:{_OPERAND}|[a-z]\b))*"
_COUNT_WORD = rf"\b(?:{'|'.join([*COUNTS, *SCALES])})\b"
_PRONOUN = r"one\b(?! (?:or|hundred|thousand))"
_IN_WORDS = rf"(?i:(?:minus |negative )?(?!{_PRONOUN}){_COUNT_WORD}(?:(?:[- ]|(?<=hundred) and ){_COUNT_WORD})*)"
_VALUE = re.compile(rf"{_IN_DIGITS}(?: (?:{'|'.join(SCALES)})\b)?|{_IN_WORDS}|\([A-H]\)")
_COUNT = re.compile(rf"\b(?:is|are|see|shows|contains|has) (?:\d+|{_COUNT_WORD}) ")
_NONE_THERE = re.compile(r"\bthere (?:are no|(?:are not|aren't) any) [a-z][a-z ]{0,80}$", re.IGNORECASE)
_NOUN_WORD = re.compile(r" ?([^\W\d_]+(?:/[a-z]+)?(?:\^\d)?)")


def conclusion(text: str) -> str | None:
    """What follows the last "the answer is", up to the end of that sentence."""
    stated = []
    text = _JSON_ANSWER.sub(r"answer: \1\2\n", text)
    remarks = {place for remark in _REMARK.finditer(text) for place in range(*remark.span())}
    marks = [mark for mark in _CONCLUSION_MARK.finditer(text) if mark.start() not in remarks]
    for mark, following in zip_longest(marks, marks[1:]):
        end = _SENTENCE_END.search(rest := text[mark.end() :])
        if following and (not end or mark.end() + end.start() > following.start()):  # "… is C. No, the answer is B"
            end = re.search(r"\.\s|$", rest := text[mark.end() : following.start()])
        if sentence := rest[: end.start() if end else None].strip():
            stated.append(Span(mark.start(), mark.end() + len(sentence), _without_reason(sentence)))
    if not stated:
        return None
    if len(stated) > 1:
        return with_rivals(text, stated)
    return with_rivals(text, [*_values(text[: stated[0].start])[-1:], *stated], lists_count=False)


def value_in(text: str, *, is_conclusion: bool = False) -> str:
    """The value that `text` is, or ends in. A conclusion may go on after its value."""
    if _is_a_value(text) or _opens_with_its_choice(text):
        return text
    text = _without_listing(_EXPLANATION.split(text, maxsplit=1)[0])
    if verdict := _verdict(text):
        return verdict
    sentence = last_sentence(text)
    if _NOT_CLAIMED.search(sentence):
        return sentence
    start = text.rfind(sentence)
    sentence = _SOURCE.sub(r"\1", sentence)  # "3 cubes in image 1" says 3
    sentence = _YEAR.sub(r"\1", sentence)  # "it was 45% in 2019" says 45%
    text = text[:start] + sentence
    values = _values(text)
    if is_conclusion and values and values[0].start == 0:
        return with_rivals(text, values[:1]) if with_rivals(text, values) == values[-1].text else text
    links = list(_LINK.finditer(text, len(text) - len(sentence)))
    for link in reversed(links):  # "The date is March 4, 2021" ends in more than 2021
        if _is_a_value(said := text[link.end() :]):
            return with_rivals(text, [*(v for v in values if v.end <= link.end()), Span(link.end(), len(text), said)])
    if values:
        return with_rivals(text, values)
    if _NONE_THERE.search(sentence):  # "There are no cats" counts them
        return "0"
    if links and not re.search(r"\bor\b", sentence):
        return with_rivals(text, [Span(links[-1].end(), len(text), text[links[-1].end() :])])
    return text


def last_sentence(text: str) -> str:
    """Without its full stop, or the reason that it ends with."""
    sentences = [sentence for sentence in _SENTENCE_END.split(text) if sentence.strip(" \t\r*`")]
    return _without_reason(sentences[-1].strip()) if sentences else ""


def first_sentence(text: str) -> str:
    return _without_reason(_SENTENCE_END.split(text, maxsplit=1)[0].strip(" ,"))


def is_sentence(text: str) -> bool:
    return _LINK.search(text) is not None


def _without_listing(text: str) -> str:
    """Cuts "There are 2 dogs: 1. a pug, 2. a poodle", with an item to a line, to its count."""
    lead, *items = _LIST_MARK.split(text)
    describes = len(items) > 1 and not any(re.search(r"\d|\n\s*\S", item) for item in items)
    counts = describes and lead.rstrip().endswith(":") and _COUNT.search(last_sentence(lead))
    return lead.rstrip().removesuffix(":") if counts else text


def _without_reason(sentence: str) -> str:
    """Cuts "5, because 2 + 3 = 5" to 5, but leaves "So, since 2 + 3 = 5, it is 5" whole."""
    if not (reason := _REASON.search(sentence)):
        return sentence
    claim, rest = sentence[: reason.start()], sentence[reason.end() :]
    goes_on = claim.lower() in GRAMMAR or re.search(r"\b(?:so|thus|hence|therefore|or)\b", rest)
    return sentence if goes_on else claim


def _is_a_value(text: str) -> bool:
    lettered = read_letters(bare(text))
    return bool(lettered and not lettered.text) or not isinstance(classify(text), Text)


def _opens_with_its_choice(text: str) -> bool:
    """As in "B. dog", with or without an explanation; but not a review of the options one by one."""
    first, *later = (line for line in text.split("\n") if line.strip()) if text.strip() else [""]
    return read_letters(bare(first)) is not None and not any(read_letters(line) for line in later)


def _verdict(text: str) -> str | None:
    """A yes or a no that opens or ends the text, unless the other is there too."""
    found = list(_VERDICT.finditer(text))
    if len({verdict[1].lower() for verdict in found}) != 1:
        return None
    return found[0][1] if found[0].start() == 0 or not text[found[-1].end() :].strip(".! \n") else None


def _values(text: str) -> list[Span]:
    """The text's last few values, in order. The last one has its noun or unit."""
    values: list[Span] = []
    for found in reversed(list(_VALUE.finditer(text))[-_MAX_VALUES:]):
        written = found[0]
        if written.count("(") != written.count(")") and "[" not in written:  # part of a remark in brackets
            written = written.strip("()")
        if _is_a_value(written):
            values.insert(0, Span(found.start(), found.end(), written))
    return [*values[:-1], *(_with_noun(text, last) for last in values[-1:])]


def _with_noun(text: str, value: Span) -> Span:
    end = value.end
    for _ in range(3):
        word = _NOUN_WORD.match(text, end)
        if not word or word[1].lower() in GRAMMAR | QUALIFIERS:
            break
        end = word.end()
    longer = value.text + text[value.end : end]
    return Span(value.start, end, longer) if _is_a_value(longer) else value
