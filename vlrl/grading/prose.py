"""The answer in plain sentences: the value that they come to."""

import re

from vlrl.grading.classify import Text, classify
from vlrl.grading.hedges import with_rivals
from vlrl.grading.marks import Span
from vlrl.grading.numbers import COUNTS, SCALES
from vlrl.grading.options import read_letters
from vlrl.grading.spelling import bare
from vlrl.grading.words import CHANGES_THE_LAST, CONCLUDERS, GRAMMAR, LINKS, MONTHS, QUALIFIERS, any_of

_MAX_VALUES = 12  # Only so many values are looked at, counted from the end.
_LIST_MARK = re.compile(r"^ {0,8}(?:\d{1,2}[.)]|[-*•]) +(?=\S)", re.MULTILINE)
SENTENCE_END = re.compile(
    r"""
    [.!?]
    (?<!^\w.) (?<![\s(.][A-Za-z].)  # A full stop after one letter is a label's or an abbreviation's.
    (?<!\b[DMS][rts]\.) (?<!\b(?:Mrs|Gen|Sen|Rev|Gov|Hon)\.) (?<!\b(?:Prof|Capt|Dept)\.)
    (?! (?: (?<=\b[A-Z][a-z]\.) | (?<=\b[A-Z][a-z]{2}\.) ) (?<!Yes\.) \ \d )  # So is one in "No. 14" or "Aug. 3".
    (?= \s+[^a-z\s] | \s*$ )
    | [。\n]
    """,
    re.VERBOSE,
)
_NOT_CLAIMED = re.compile(r"\b(?:whether|unsure|unclear|doubt|(?:not|\w+n't) (?:sure|think|believe|know))\b[^,;.]*$")
_SOURCE = re.compile(r"(\d\D*?) (?:in|of|from) (?:image|picture|photo|figure|table|step) \d+$", re.IGNORECASE)
_YEAR = re.compile(r"(\b(?:is|are|was|were) \W?\d[\d.,]*%?(?: [a-z]+){0,2}) (?:in|for|during) (?:19|20)\d\d$")
_REASON = re.compile(r"(?<=\S),? (?:because|since|as shown|as seen)\b|, (?:and |but )?not\b|\s\((?=[a-z]{2}[^()]*\)$)")
_EXPLANATION = re.compile(r"(?<=\S)\s+(?:Explanation|Reason(?:ing)?|Justification):")
_LINK = re.compile(rf"\b{any_of(LINKS)}\b:? |: |[是为]", re.IGNORECASE)
_VERDICT = re.compile(
    r"(?:^|[.,:;!] |\b(?:so|thus|hence) )(yes|no|是的?|不是|否)"
    r"(?=[,.!;:](?! ?\d)|[，。！]| [-–—]|\s*$|\n| (?:there|it|he|she|they|the)\b)",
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
_MONTH = rf"\b(?=[A-Z])(?i:{any_of(MONTHS)})\.? (?=\d)"
_VALUE = re.compile(rf"(?:{_MONTH})?{_IN_DIGITS}(?: (?:{'|'.join(SCALES)})\b)?|{_IN_WORDS}|\([A-H]\)")
_COUNT = re.compile(rf"\b(?:is|are|see|shows|contains|has) (?:\d+|{_COUNT_WORD}) ")
# In "There are 4 bars that exceed 25" and "Two bars are below 25", what follows the count only says what is counted.
_HOW_MANY = rf"(?:\w+ly\ )?(?:\d+|{_COUNT_WORD})"
_WORKS_ON = rf"\b(?:or|each|making|giving|leaving|{any_of(CONCLUDERS)})\b|,\ |[=:;]|(?<!\d)\ and\ "
_COUNT_WITH_CONDITION = re.compile(
    rf"""
    (?: (?P<there> \b(?:there\ (?:is|are|was|were) | I\ (?:see|count))\ {_HOW_MANY} (?:\ [a-z]+){{1,3}}? )
        \ (?:that|which|who|whose|where|with|having|in|on|above|below|over|under|\w+\ than)
      | (?P<subject> ^{_HOW_MANY} (?:\ [a-z]+){{1,6}}? ) \ (?:above|below|exceeds?|\w+\ than)
    )
    \ (?!.*(?:{_WORKS_ON}))
    """,
    re.IGNORECASE | re.VERBOSE,
)
_NONE_THERE = re.compile(r"\bthere (?:are no|(?:are not|aren't) any) [a-z][a-z ]{0,80}$", re.IGNORECASE)
_NOUN_WORD = re.compile(r" ?([apAP]\.[mM]\b|[^\W\d_]+(?:/[a-z]+)?(?:\^\d)?)")


def value_in(text: str, *, is_conclusion: bool = False) -> str:
    """The value that `text` is, or ends in. A conclusion may go on after its value."""
    if is_a_value(text) or _opens_with_its_choice(text):
        return text
    text = _without_listing(before_explanation(text))
    verdict = _verdict(text)
    if verdict:
        return verdict
    sentence = last_sentence(text)
    if _NOT_CLAIMED.search(sentence):
        return sentence
    sentence_start = text.rfind(sentence)
    sentence = _without_circumstances(sentence)
    text = text[:sentence_start] + sentence
    values = last_values(text)
    if is_conclusion and values and values[0].start == 0:
        is_hedged = with_rivals(text, values) != values[-1].text
        return text if is_hedged else with_rivals(text, values[:1])
    links = list(_LINK.finditer(text, len(text) - len(sentence)))
    for link in reversed(links):  # "The date is March 4, 2021" ends in more than 2021.
        said = Span(link.end(), len(text), text[link.end() :])
        if is_a_value(said.text):
            earlier = [value for value in values if value.end <= said.start]
            return with_rivals(text, [*earlier, said])
    if values:
        return with_rivals(text, values)
    if _NONE_THERE.search(sentence):  # "There are no cats" counts them.
        return "0"
    if links and not re.search(r"\bor\b", sentence):
        return with_rivals(text, [Span(links[-1].end(), len(text), text[links[-1].end() :])])
    return text


def before_explanation(text: str) -> str:
    return _EXPLANATION.split(text, maxsplit=1)[0]


def _without_circumstances(sentence: str) -> str:
    """Cuts the numbers that only say where, when or what was counted."""
    counted = _COUNT_WITH_CONDITION.search(sentence)
    if counted:
        count_end = max(counted.end("there"), counted.end("subject"))
        if not _COUNT.search(sentence, counted.end()):  # "… in the box and there are 3 on the floor" is a list.
            return sentence[:count_end]
    sentence = _SOURCE.sub(r"\1", sentence)  # "3 cubes in image 1" says 3.
    return _YEAR.sub(r"\1", sentence)  # "It was 45% in 2019" says 45%.


def last_sentence(text: str) -> str:
    """The last sentence, without its full stop or the reason that it ends with."""
    sentences = [sentence for sentence in SENTENCE_END.split(text) if sentence.strip(" \t\r*`")]
    return without_reason(sentences[-1].strip()) if sentences else ""


def first_sentence(text: str) -> str:
    return without_reason(SENTENCE_END.split(text, maxsplit=1)[0].strip(" ,"))


def is_sentence(text: str) -> bool:
    return _LINK.search(text) is not None


def _without_listing(text: str) -> str:
    """Cuts "There are 2 dogs: 1. a pug, 2. a poodle", with an item to a line, to its count."""
    lead, *items = _LIST_MARK.split(text)
    describes = len(items) > 1 and not any(re.search(r"\d|\n\s*\S", item) for item in items)
    counts = describes and lead.rstrip().endswith(":") and _COUNT.search(last_sentence(lead))
    return lead.rstrip().removesuffix(":") if counts else text


def without_reason(sentence: str) -> str:
    """Cuts "5, because 2 + 3 = 5" to 5, but leaves "So, since 2 + 3 = 5, it is 5" whole."""
    reason = _REASON.search(sentence)
    if not reason:
        return sentence
    claim = sentence[: reason.start()]
    rest = sentence[reason.end() :]
    goes_on = claim.lower() in GRAMMAR or re.search(r"\b(?:so|thus|hence|therefore|or)\b", rest)
    return sentence if goes_on else claim


def is_a_value(text: str) -> bool:
    lettered = read_letters(bare(text))
    return bool(lettered and not lettered.text) or not isinstance(classify(text), Text)


def _opens_with_its_choice(text: str) -> bool:
    """Whether it opens as "B. dog" does. A review of the options one by one does not count."""
    first, _, rest = text.strip().partition("\n")
    return read_letters(bare(first)) is not None and not any(map(read_letters, rest.split("\n")))


def _verdict(text: str) -> str | None:
    """A yes or a no that opens or ends the text, unless the other is there too."""
    verdicts = list(_VERDICT.finditer(text))
    if len({classify(verdict[1]) for verdict in verdicts}) != 1:
        return None
    opens = verdicts[0].start() == 0
    ends = not text[verdicts[-1].end() :].strip(".! \n")
    return verdicts[0][1] if opens or ends else None


def last_values(text: str) -> list[Span]:
    """The text's last few values, in order. The last one has its noun or unit."""
    values: list[Span] = []
    for match in list(_VALUE.finditer(text))[-_MAX_VALUES:]:
        written = match[0]
        if written.count("(") != written.count(")") and "[" not in written:  # It is part of a remark in brackets.
            written = written.strip("()")
        if is_a_value(written):
            values.append(Span(match.start(), match.end(), written))
    if values:
        values[-1] = with_noun(text, values[-1])
    return values


def with_noun(text: str, value: Span) -> Span:
    """The value with its unit or noun, or with a word such as "squared" that changes it."""
    change = CHANGES_THE_LAST.match(text, value.end)
    if change:
        return Span(value.start, change.end(), value.text + change[0])
    end = value.end
    for _ in range(3):
        word = _NOUN_WORD.match(text, end)
        if not word or word[1].lower() in GRAMMAR | QUALIFIERS:
            break
        end = word.end()
    longer = value.text + text[value.end : end]
    return Span(value.start, end, longer) if is_a_value(longer) else value
