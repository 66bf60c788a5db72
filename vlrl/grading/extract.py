"""The one answer that a response commits to: the last that it marks as such, or else its last value."""

import re
from functools import lru_cache
from typing import NamedTuple

from vlrl.grading import conclusions, prose
from vlrl.grading.hedges import with_rivals
from vlrl.grading.marks import Span, after_thinking, answer_part, last_boxes, opens_a_box
from vlrl.grading.spelling import bare, without_bold

MAX_PROSE_CHARS = 2000  # Of a longer text, only the end is read.
_MAX_BOXES = 12
_CONTROL_TOKEN = re.compile(r"<\|\w{1,40}\|>|</s>|<(?:eo[a-z]|end_of_\w{1,20})>")
_LABEL_IN_A_BOX = re.compile(r"(?<![a-z])(?:final )?answer ?: ?", re.IGNORECASE)
_DISPLAYED_MATH = re.compile(r"\$\$[^$]{1,400}\$\$|\\\[.{1,400}?\\\]", re.DOTALL)
_TICK = re.compile("[✅✔✓☑🎉]\ufe0f?")
_BRACELESS_BOX = re.compile(r"\\boxed +([\w.]{1,40})")
_LABEL_BEFORE = re.compile(r"\([A-H]\)(?=[ $]*$)")
_BEFORE_A_BOX = re.compile(r"(-?\d[\d./]*)[\s$]+or[\s$]+$")


class Answer(NamedTuple):
    """One answer. Each field is a narrower reading of the one before it."""

    whole: str
    """The `<answer>` block, or else all that follows the thinking."""
    written: str
    """The last box in `whole`, or else all of it."""
    stated: str
    """The conclusion in `written`, or else all of it."""
    value: str
    """The value in `stated`. A hedge is kept whole, as in "2 or 3", and so equals no single value."""
    is_boxed: bool = False


@lru_cache(maxsize=32)  # Each of a group's samples is read twice, for its score and for its answer.
def extract(response: str, box_first: bool = False) -> Answer | None:
    """The answer that the response commits to, or None if there is none.

    With `box_first`, a box outside the `<answer>` block counts too.
    """
    text = response.replace("<|begin_of_box|>", r"\boxed{").replace("<|end_of_box|>", "}")
    text = _CONTROL_TOKEN.sub("", text)
    text = _BRACELESS_BOX.sub(r"\\boxed{\1}", text)
    if box_first:
        part = after_thinking(text) or ""
        boxes = last_boxes(part, _MAX_BOXES)
        if boxes:
            return _in_boxes(part, boxes)
    part = answer_part(text) or ""
    boxes = last_boxes(part, _MAX_BOXES)
    if boxes:
        return _labelled_after(part, boxes[-1]) or _in_boxes(part, boxes)
    if not part or opens_a_box(part):
        return None
    return _in_prose(part)


def final_answer(text: str) -> str | None:
    """The answer that a response commits to, or None."""
    answer = extract(text)
    return answer.value if answer else None


def _labelled_after(text: str, box: Span) -> Answer | None:
    """A line such as "Answer: B" after the last box is the later mark, and so it wins."""
    rest = text[box.end :][-MAX_PROSE_CHARS:]
    if not conclusions.has_labelled_line(rest):
        return None
    answer = _in_prose(rest.strip())
    return answer._replace(whole=text, written=text) if prose.is_a_value(answer.value) else None


def _in_boxes(text: str, boxes: list[Span]) -> Answer | None:
    *earlier, last = (_tidied(box) for box in boxes)
    if not last.text:
        return None
    nearby = max(last.start - 40, 0)
    rival = _BEFORE_A_BOX.search(text, nearby, last.start)
    if rival:
        earlier.append(Span(rival.start(), rival.end(1), rival[1]))
    stated = with_rivals(text, [*earlier, last])
    label = _LABEL_BEFORE.search(text, nearby, last.start)
    if label:  # "(B) \boxed{12}"
        stated = f"{label[0]} {stated}"
    return Answer(text, stated, stated, bare(stated), is_boxed=True)


def _tidied(box: Span) -> Span:
    one_line = " ".join(box.text.split())
    return box._replace(text=_LABEL_IN_A_BOX.sub("", one_line))


def _in_prose(written: str) -> Answer:
    text = written
    if len(text) > MAX_PROSE_CHARS:
        text = text[-MAX_PROSE_CHARS:].partition(" ")[2]
    text = _TICK.sub("", text)
    text = _DISPLAYED_MATH.sub(lambda math: " ".join(math[0].split()), text)
    conclusion = conclusions.conclusion(without_bold(text))
    if conclusion is not None:
        return Answer(written, written, conclusion, bare(prose.value_in(conclusion, is_conclusion=True)))
    value = prose.value_in(without_bold(conclusions.until_emphasis(text)))
    return Answer(written, written, written, bare(value))
