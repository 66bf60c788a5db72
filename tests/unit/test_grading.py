"""Grading: what must hold for every value in every spelling, and the helpers in `vlrl.grading`."""

import random
from fractions import Fraction

import pytest

import vlrl
from tests.support.grading import grade

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
FULL_WIDTH = str.maketrans("0123456789-", "０１２３４５６７８９−")
DRESSES = ["{}", "<answer>{}</answer>", r"\boxed{{{}}}", "**{}**", "The answer is {}.", "Final answer: {}"]
DRESSES += ["<think>Is it 77?</think>\n{}", "We have 77 parts.\n\nTherefore, the answer is {}"]
HEDGES = ["{} or {}", "{}, {}", "The answer is {} or {}.", r"\boxed{{{}}} or \boxed{{{}}}", "either {} or {}"]
HEDGES += ["{} and {}", "<answer>{}</answer><answer>{}</answer>", "<think>{}</think>{}", "{}\n{}", "{} = {}"]


def integer(number):
    words = [WORDS[number]] if number in range(len(WORDS)) else []
    return [str(number), f"{number:,}", f"{number}.0", str(number).translate(FULL_WIDTH), *words]


def values(rng):
    """Each value's spellings. No two values are equal, though many look alike or are equal as arithmetic."""
    a, b = rng.sample([3, 7, 11], 2)
    large = rng.randrange(1001, 10**7)
    small = rng.randrange(1, 9)
    return [
        *map(integer, (a, b, -a, a * b, large, large + 1, 2014, 0)),
        [f"{a}/{b}", rf"\frac{{{a}}}{{{b}}}", rf"\dfrac{{{2 * a}}}{{{2 * b}}}"],
        [f"{a}.5", str(a + Fraction(1, 2)), f"{a}½"],
        [f"{small}e-9", rf"{small} \times 10^{{-9}}", f"0.00000000{small}"],
        [f"{small + 1}e-9"],
        [f"{a}√{b}", rf"{a}\sqrt{{{b}}}", rf"\sqrt{{{a * a * b}}}"],
        [f"{a}π", rf"{a}\pi"],
        [f"{a}:30", f"{a:02d}:30"],
        [f"{2 * a}:00"],
        ["1:10"],
        ["2021-03-04", "March 4, 2021"],
        ["2021-04-03"],
        ["10-20", "10 to 20"],
        ["20-30"],
        ["yes", "Yes"],
        ["no", "NO"],
        ["dog", "Dog"],
        ["god"],
        ["hot dog"],
    ]


@pytest.mark.parametrize("seed", range(2))
def test_a_value_in_any_spelling_and_dress_is_that_value_and_no_other(seed):
    rng = random.Random(seed)
    known = values(rng)
    for spellings in known:
        for spelling in spellings:
            response = rng.choice(DRESSES).format(spelling)
            paid = [other for other in known if grade("accuracy", rng.choice(other), response)]
            assert paid == [spellings], response


@pytest.mark.parametrize("reward", ["accuracy", "math", "text"])
def test_no_response_scores_against_two_different_truths(reward):
    rng = random.Random(reward)
    known = values(rng)
    for _ in range(150):
        named = [rng.choice(spellings) for spellings in rng.sample(known, 2)]
        response = rng.choice(HEDGES).format(*named)
        assert sum(grade(reward, truth, response) for truth in named) <= 1, response


def test_no_response_chooses_two_different_options():
    rng = random.Random(0)
    row = {"options": ["a cat", "12", "B", "none of these"]}
    pieces = [*"ABCD", "(A)", "b", "C.", "**D**", *row["options"], "or", "and", "not", ",", "\n", "Answer:", "option"]
    for _ in range(400):
        response = " ".join(rng.choices(pieces, k=rng.randint(1, 5)))
        assert sum(grade("choice", truth, response, row=row) for truth in ["A", "B", "C", "D", "AB"]) <= 1, response


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("The answer is C. Wait, no, the answer is B.", "B", "C"),
        ("The answer is C. Actually, it is B.", None, "C"),
        ("<answer>C\nD</answer>", "CD", "C"),
        ("<answer>C\nA horse has a mane.</answer>", "C", "A"),
        ("I can't tell whether it is a horse.", None, "C"),
        ("I don't think it is a horse", None, "C"),
        ("I was not sure at first, but it is a horse.", "C", "A"),
        ("The answer is B. This is because A and C are larger.", "B", "C"),
        ("The answer is B. Hope this helps!", "B", "A"),
        ("Answer: B\n\nTo check that this answer is correct, look at its tail.", "B", "A"),
        ("The answer is B. Wait, that answer is wrong.", None, "B"),
        ('{"reason": "A cat is smaller.", "answer": "B"}', "B", "A"),
    ],
)
def test_only_the_last_choice_that_is_claimed_counts(response, right, wrong):
    row = {"options": ["cat", "dog", "horse", "sheep"]}
    assert not grade("choice", wrong, response, row=row)
    assert right is None or grade("choice", right, response, row=row)


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("I count 3 cubes in image 1.", "3", "1"),
        ("The cube is in image 2.", "2", "1"),
        ('```json\n{"answer": 3, "confidence": 0.9}\n```', "3", "0.9"),
        ("<answer>three point one four</answer>", "3.14", "4"),
        ("There are 4 dogs:\n\n1. A pug\n2. A poodle\n3. Two puppies", "4", "3"),
        ("I see three fruits:\n- an apple\n- two pears", "3", "2"),
        ("There are 2 steps:\n1. Add the sides.\n2. That gives 14.", "14", "2"),
        ("There are 2 kinds:\n- cats\n- dogs\n\nSo there are five animals.", "5", "2"),
        ("The share was 45% in 2019.", "45", "2019"),
        ("The peak of 45% was in 2019.", "2019", "45"),
        ("The answer is 3.14.\n\nNote: the answer is rounded to 2 decimals.", "3.14", "2"),
        ("The answer is 42. This answer is consistent with figure 2.", "42", "2"),
        ("It is 6 by 7. The answer is as follows:\n\n42", "42", "7"),
        ("**Answer**: 42 ✅", "42", "4"),
        ("There are no red cubes in the image.", "0", "1"),
        ("<answer>~1200</answer>", "1200", "-1200"),
    ],
)
def test_a_number_is_told_from_those_around_it(response, right, wrong):
    assert grade("accuracy", right, response)
    assert not grade("accuracy", wrong, response)


def test_a_yes_or_a_no_may_go_on_to_a_sentence():
    spellings = [["yes", "Yes it is", "Yes, the car is red."], ["no", "No there is none", "No, it has 2 doors."]]
    for same, other in (spellings, spellings[::-1]):
        for response in same:
            assert grade("accuracy", same[0], response)
            assert grade("accuracy", same[2], response)
            assert not any(grade("accuracy", truth, response) for truth in other)


def test_the_public_helpers():
    grading = vlrl.grading
    answer = grading.final_answer("<think>3?</think> So there are **four** cubes.")
    assert grading.matches("4", answer)
    assert not grading.matches("3", answer)
    assert grading.final_answer(r"<think>\boxed{3}</think> It is \boxed{4}.") == "4"
    assert grading.final_answer("<think>It may be 3") is None
    assert grading.matches("1/2", "0.5")
    assert not grading.matches("2√3", "2")
    assert not grading.matches("2", None)
    assert grading.matches("B", "a dog", options=["a cat", "a dog"])
    assert grading.matches(100, "104", tolerance=0.05)

    sizes = {"original_sizes": ((200, 100),), "resized_sizes": ((100, 50),)}
    response = '```json\n[{"bbox_2d": [10, 10, 50, 40], "label": "Cat"}]\n```'
    assert grading.boxes(vlrl.Sample(response=response, **sizes)) == [{"bbox_2d": [20, 20, 100, 80], "label": "cat"}]
    on_grid = vlrl.Sample(response=response, box_frame="grid_1000", **sizes)
    assert grading.boxes(on_grid) == [{"bbox_2d": [2, 1, 10, 4], "label": "cat"}]
