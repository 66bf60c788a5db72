"""What a response in prose points out as its answer: the last "Answer: …", or else one value in bold."""

import re

from vlrl.grading import prose
from vlrl.grading.classify import Quantity, classify
from vlrl.grading.hedges import with_rivals
from vlrl.grading.marks import Span
from vlrl.grading.words import CONCLUDERS, DOUBTS, any_of

_MARK = re.compile(
    r"""
    (?: \b(?:answer | (?:correct|right|best)\ (?:option|choice)) (?:\ to\ [^.\n]{1,60}?)?
        \ ?(?:is\b | (?:would|should|will|must)\ be\b | [:：=])
      | (?:\bfinal\ |^\#*\ ?)answer\ *\n
      | (?:答案|正确的?选项)(?:应该?)?[是为选:：] | [故应]选 | 答案[】\]]
      # GSM8K's mark, unlike a Markdown heading, ends the text.
      | \#{4}(?!\#)(?=\s{0,40}\S{1,200}(?:\ \w{1,40})?\s{0,40}\Z)
    ) [\s:：]*
    """,
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)
_LABEL = r"(?:(?:final |correct )?answer ?[:：]|[【\[]答案[】\]]|答案[:：])"
_LABELLED_LINE = re.compile(rf"^[ #*]*{_LABEL}", re.IGNORECASE | re.MULTILINE)
_LABEL_IN_LATEX = re.compile(
    r"(?:(?:\\[\[(]|\$\$?)\s{0,40})?\\(?:text|math)[a-z]{0,6} ?\{ ?((?:final )?answer\b[^{}]{0,200})\}"
    r"([^\n]{0,200}?)\s{0,40}(?:\\[\])]|\$\$?|$)",
    re.IGNORECASE | re.MULTILINE,
)
_JSON_ANSWER = re.compile(r'"(?:final_)?answer" ?: ?(?:"([^"\n]{1,400})"|([-\w.]{1,40}))', re.IGNORECASE)
# These speak about an answer without giving one: "This answer is consistent with the figure".
_REMARK = re.compile(
    r"(?:this|that|our|my) answer is (?:correct|right|reasonable|valid|accurate)\b|answer is (?:as follows|"
    r"(?:based|rounded|given|expressed|derived|obtained|supported|confirmed|consistent) "
    r"(?:on|to|in|as|by|from|with)\b)",
    re.IGNORECASE,
)
_BOLD_SPAN = re.compile(r"(?<![\w)])\*\*([^*\n]{1,60})(?<!:)\*\*(?![:\w])")
# After a value in bold, these show that it was only a step, or one of several.
_GOES_ON = re.compile(
    rf"^\W*(?:\w+\W+)?\d|=|\b(?:or|but|{any_of(CONCLUDERS | DOUBTS)}|mak(?:es?|ing)|giv(?:es?|ing)|leav(?:es|ing)"
    r"|equals?|get|left|remain\w*|all|sum)\b",
    re.IGNORECASE,
)


def conclusion(text: str) -> str | None:
    """What follows the last "the answer is" or "Answer:", up to the end of that sentence."""
    text = _with_plain_labels(text)
    statements = _statements(text)
    if not statements:
        return None
    last = statements[-1]
    line_start = text.rfind("\n", 0, last.start) + 1
    label = _LABELLED_LINE.match(text, line_start)
    if label and label.end() > last.start:  # A line that opens with "Answer:" beats all that stands before it.
        return with_rivals(text, [last])
    # A sentence may offer its answer as an alternative: "It is 2, or the answer is 3".
    earlier = statements[:-1] or prose.last_values(text[: last.start])[-1:]
    return with_rivals(text, [*earlier, last], lists_count=False)


def has_labelled_line(text: str) -> bool:
    return _LABELLED_LINE.search(_with_plain_labels(text)) is not None


def after_last_mark(text: str) -> str:
    """All that follows the last "the answer is" or "Answer:", or the whole text if it has none."""
    marks = _marks(text)
    return text[marks[-1].end() :] if marks else text


def until_emphasis(text: str) -> str:
    """Cuts "It peaked in **2014**, and fell until 2018" after its one bold value, unless working follows."""
    emphasised = [bold for bold in _BOLD_SPAN.finditer(text) if _is_a_result(bold[1])]
    if len(emphasised) != 1:
        return text
    bold = emphasised[0]
    end = prose.with_noun(text, Span(bold.start(), bold.end(), bold[1])).end
    return text if _GOES_ON.search(text[end:]) else text[:end]


def _is_a_result(text: str) -> bool:
    """A heading such as "Step 1" or "1." is none."""
    value = classify(text)
    if text.endswith(".") or (isinstance(value, Quantity) and value.name and not value.equation):
        return False
    return prose.is_a_value(text)


def _with_plain_labels(text: str) -> str:
    """Rewrites a label in JSON or inside LaTeX's text command as a line "answer: …"."""
    text = _JSON_ANSWER.sub(r"\nanswer: \1\2\n", text)
    return _LABEL_IN_LATEX.sub(r"\n\1 \2\n", text)


def _marks(text: str) -> list[re.Match[str]]:
    in_remarks = {place for remark in _REMARK.finditer(text) for place in range(*remark.span())}
    return [mark for mark in _MARK.finditer(text) if mark.start() not in in_remarks]


def _statements(text: str) -> list[Span]:
    """Each mark with the sentence after it, which ends at the next mark at the latest."""
    marks = _marks(text)
    statements = []
    for index, mark in enumerate(marks):
        rest = text[mark.end() :]
        sentence = prose.SENTENCE_END.split(rest, maxsplit=1)[0]
        if index + 1 < len(marks) and mark.end() + len(sentence) > marks[index + 1].start():
            before_next = text[mark.end() : marks[index + 1].start()]
            sentence = re.split(r"\.\s|,? or\b", before_next, maxsplit=1)[0]  # "… is C. No, the answer is B"
        sentence = sentence.strip()
        if sentence:
            statements.append(Span(mark.start(), mark.end() + len(sentence), prose.without_reason(sentence)))
    return statements
