"""The one answer that a response commits to: its last `<answer>` block or box, else its conclusion or last value."""

import re
from functools import lru_cache
from typing import NamedTuple

from vlrl.grading import prose
from vlrl.grading.hedges import with_rivals
from vlrl.grading.marks import Span, after_thinking, answer_part, last_boxes, opens_a_box
from vlrl.grading.spelling import bare, without_bold

MAX_PROSE_CHARS = 2000  # longer text is read from its end
_MAX_BOXES = 12
_CONTROL_TOKEN = re.compile(r"<\|\w{1,40}\|>")
_DISPLAYED_MATH = re.compile(r"\$\$[^$]{1,400}\$\$|\\\[.{1,400}?\\\]", re.DOTALL)
_TICK = re.compile("[✅✔✓☑🎉]\ufe0f?")
_BRACELESS_BOX = re.compile(r"\\boxed +([\w.]{1,40})")
_LABEL_BEFORE = re.compile(r"\([A-H]\)(?=[ $]*$)")
_BEFORE_A_BOX = re.compile(r"(-?\d[\d./]*)[\s$]+or[\s$]+$")


class Answer(NamedTuple):
    """One answer, ever more narrowly."""

    whole: str  # the block, or else all that follows the thinking
    written: str  # the last box in that, or all of it
    stated: str  # the conclusion in that, or all of it
    value: str  # the value in that. A hedge is kept whole, as in "2 or 3", and so equals no single value
    is_boxed: bool = False


@lru_cache(maxsize=32)  # each of a group's samples is asked for its score and for its answer
def extract(response: str, box_first: bool = False) -> Answer | None:
    """None if the response commits to nothing. With `box_first`, a box outside the `<answer>` block counts too."""
    text = _CONTROL_TOKEN.sub("", response.replace("<|begin_of_box|>", r"\boxed{").replace("<|end_of_box|>", "}"))
    text = _BRACELESS_BOX.sub(r"\\boxed{\1}", text)
    for part in (after_thinking(text) if box_first else None, answer_part(text)):
        if part and (boxes := last_boxes(part, _MAX_BOXES)):
            return _in_boxes(part, boxes)
    return _in_prose(part) if part and not opens_a_box(part) else None


def final_answer(text: str) -> str | None:
    """The answer that a response commits to, or None."""
    return answer.value if (answer := extract(text)) else None


def _in_boxes(text: str, boxes: list[Span]) -> Answer | None:
    *earlier, last = (box._replace(text=" ".join(box.text.split())) for box in boxes)
    if not last.text:
        return None
    nearby = max(last.start - 40, 0)
    if rival := _BEFORE_A_BOX.search(text, nearby, last.start):
        earlier.append(Span(rival.start(), rival.end(1), rival[1]))
    stated = with_rivals(text, [*earlier, last])
    if label := _LABEL_BEFORE.search(text, nearby, last.start):  # "(B) \boxed{12}"
        stated = f"{label[0]} {stated}"
    return Answer(text, stated, stated, bare(stated), is_boxed=True)


def _in_prose(written: str) -> Answer:
    text = written if len(written) <= MAX_PROSE_CHARS else written[-MAX_PROSE_CHARS:].partition(" ")[2]
    text = _DISPLAYED_MATH.sub(lambda math: " ".join(math[0].split()), without_bold(_TICK.sub("", text)))
    conclusion = prose.conclusion(text)
    value = prose.value_in(conclusion or text, is_conclusion=conclusion is not None)
    return Answer(written, written, conclusion or written, bare(value))
