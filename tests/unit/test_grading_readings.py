"""Grading: which part of a response is its answer, and which words change it. The cases are model-labelled."""

import pytest

from tests.support.grading import grade

FRUIT = {"options": ["apple", "pear", "plum", "fig"]}


def paid(reward, truths, response, **context):
    return [truth for truth in truths if grade(reward, truth, response, **context)]


def chosen(response, row=FRUIT, **context):
    return " ".join(paid("choice", ["A", "B", "C", "D", "A,C"], response, row=row, **context))


@pytest.mark.parametrize(
    "response",
    [
        "The best answer is C: plum.\n\nAnswer: C",
        "The answer is B.\nOn reflection, it is purple.\n**Final Answer:** C",
        "It is one or more plums.\nAnswer: C",
        "Its mass is \\boxed{40} grams.\n\nAnswer: C",
        "It is purple.\n$$\\textbf{Answer: } C$$",
        "It is purple.\n\\[\n\\text{Final answer: (C)}\n\\]",
        "\\boxed{\\text{Answer: C}}",
        "A is red.\n### Answer\nC",
        "ANSWER: $C",
        "Answer: C</s>",
        "它重 40 克。\n【答案】 C",
        "A 项错误。正确选项为C。",
    ],
)
def test_the_last_explicit_mark_beats_all_before_it(response):
    assert chosen(response) == "C"


@pytest.mark.parametrize(
    "response",
    [
        "A. apple\nB. pear\nC. plum\nD. fig",
        "<answer>A. apple B. pear C. plum D. fig</answer>",
        "<answer>A. apple\nIt is red.\nB. pear\nIt is green.</answer>",
        "That eliminates C.",
        "So C is out.",
        "C would be a mistake.",
        "Option C is a distractor.",
        "C is out of the question.",
        "We should rule the plum out.",
        "Something other than a plum.",
        "It can't be C.",
        "C项错误。",
        "The answer is A, or maybe the answer is C.",
    ],
)
def test_an_option_that_is_only_listed_or_dismissed_is_not_chosen(response):
    assert chosen(response) == ""


@pytest.mark.parametrize(
    "response",
    [
        "I pick C.",
        "C is the fruit in the bowl.",
        "Option C is correct.",
        "The photo depicts a plum on a plate.",
        "<answer>C. plum\nExplanation:\nA. apple is red.\nB. pear is green.</answer>",
        "C plum",
    ],
)
def test_an_option_that_is_affirmed_is_chosen(response):
    assert chosen(response) == "C"


def test_several_lettered_lines_choose_all_their_options():
    assert chosen("<answer>A. apple\nC. plum</answer>") == "A,C"


@pytest.mark.parametrize("options", [["W", "X", "Y", "Z"], ["D", "C", "B", "A"], [f"<image {n}>" for n in "1234"]])
def test_a_letter_may_come_with_a_text_that_is_a_letter_or_a_picture(options):
    assert chosen(f"Answer: B. {options[1]}", {"options": options}) == "B"
    assert chosen(f"Answer: B. {options[2]}", {"options": options}) == ""


@pytest.mark.parametrize("options", [["(b)", "(a)"], ["The rod is 2 times longer.", "The rod is 2 metres."]])
def test_a_truth_that_is_an_options_own_text_is_that_option(options):
    assert paid("accuracy", options, "Option A", row={"options": options}) == options[:1]


@pytest.mark.parametrize("options", ["A. 4;B. 1.5;C. 9;D. 2", "A.4；B.1.5；C.9；D.2", "(A) 4,(B) 1.5,(C) 9,(D) 2"])
def test_options_in_a_prompt_need_no_spaces_between_them(options):
    assert chosen("1.5", {}, prompt=f"How far is it?{options}") == "B"


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("There are 3 towns whose population exceeds 8.", ["3"]),
        ("Three bars are taller than 8.", ["3"]),
        ("There are 3 cats on the mat and 5 on the sofa, so 8.", ["8"]),
        ("The tallest bar is **3**, ahead of the next ones, at 8 and 5.", ["3"]),
        ("I see **3** cats. Adding 5 dogs gives 8.", ["8"]),
        ("**3** or 8", []),
        ("Taking 5 away leaves us 3.", ["3"]),
        ("It is 3 kg + 5 kg = 8 kg.", ["8"]),
        ("Half of 16 is 8.", ["8"]),
        ("a third of 3", []),
        ("twice 8", []),
        ("It is 50% of 8.", []),
        ("3 cubed", []),
        ("It can't be 8.", []),
        ("小于3", []),
        ("8个以上", []),
        ("3个还是8个", []),
        ("结果是负3", ["-3"]),
        ("\\boxed{4y = 8}", []),
        ("\\boxed{y = 8}", ["8"]),
    ],
)
def test_the_words_around_a_number_decide_whether_it_is_the_answer(response, expected):
    assert paid("accuracy", ["3", "8", "-3"], response) == expected


def test_an_equation_is_solved_if_the_question_asks_for_its_left_side():
    assert grade("math", "8", "\\boxed{a+b=8}", prompt="Given $a - b = 2$ and $ab = 15$, find $a + b$.")
    assert not grade("math", "8", "\\boxed{a+b=8}", prompt="Given $a + b = 8$ and $b = 0$, find $a$.")


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        ("June 2021", "Visits were highest in Jun 2021.", "2021"),
        ("Oct. 3rd", "3 October", "3"),
        ("7:05 P.M.", "The shop closes at 7:05 p.m.", "The shop closes at 7:05 a.m."),
        ("10πcm", "10*pi", "10"),
        ("12500", "\\boxed{12,\\! 500\\textsf{ km}}", "\\boxed{12}"),
        ("否", "不是，桌上有 2 本书。", "是，桌上有 2 本书。"),
    ],
)
def test_a_value_keeps_its_meaning_in_another_spelling(truth, right, wrong):
    assert grade("accuracy", truth, right) == 1
    assert grade("accuracy", truth, wrong) == 0


@pytest.mark.parametrize("metric", ["anls", "cer", "wer"])
@pytest.mark.parametrize("second_guess", ["\\boxed{Oslo}", "Answer: Oslo"])
def test_a_second_guess_earns_nothing_under_edit_distance(metric, second_guess):
    response = f"The Royal Society for the Protection of Birds. {second_guess}"
    reward = {"type": "text", "metric": metric}
    assert grade(reward, "Oslo", response) == 1
    assert grade(reward, "The Royal Society for the Protection of Birds", response) < 0.1


@pytest.mark.parametrize(
    ("truth", "response"),
    [
        ("Mrs. Ada King", "The answer is Mrs. Ada King. She wrote it."),
        ("Vol. 2", "Answer: Vol. 2"),
        ("Fish & Chips", "\\boxed{\\textbf{Fish \\& Chips}}"),
        ("Keep out. Guard dogs.", "Answer: Keep out. Guard dogs."),
        ("Question 1. Answer: seven", "Question 1. Answer: seven"),
    ],
)
def test_text_is_read_whole(truth, response):
    assert grade("text", truth, response) == 1


def test_wer_counts_the_words_that_differ():
    assert grade({"type": "text", "metric": "wer"}, "the gate is shut", "the gates is shut") == 0.75


@pytest.mark.parametrize(
    "response",
    ['{"bbox_2d": [5, 5, 50, 30], "label": "bus 12,500"}', "upper left: (5, 5), lower right: (50, 30)"],
)
def test_a_box_is_found_among_other_words_and_numbers(response):
    reward = {"type": "grounding", "truth_frame": "pixels"}
    assert grade(reward, [5, 5, 50, 30], response, image_size=(100, 100)) == 1
