"""The built-in rewards, and the checks made before a run."""

import json
import math
import random
import sys

import pytest

from tests.support.boxes import random_scene, reference_ap
from vlrl import Sample, Score, UserError
from vlrl.config.schema import Config
from vlrl.config.sections.domains import DomainConfig
from vlrl.grading import formulas
from vlrl.rewards import check_rewards, truth_problem
from vlrl.rewards.registry import load_reward

CAT = {"bbox_2d": [100, 100, 300, 300], "label": "cat"}
SIZES = {"original_sizes": ((1000, 1000),), "resized_sizes": ((1000, 1000),)}


def score(kind, response, truth=None, **options):
    """What a built-in reward with these options gives one response."""
    return load_reward(kind, options)(Sample(response=response, ground_truth=truth))


def tagged(boxes):
    return f"<think></think>\n<answer>\n{json.dumps(boxes, ensure_ascii=False)}\n</answer>"


def detect(response, truth, sample=None, **options):
    """The detection reward's score, on an image of 1000 x 1000 pixels. `sample` has further fields of the Sample."""
    reward = load_reward("detection", {"truth_frame": "pixels", **options})
    return reward(Sample(response=response, ground_truth=truth, **(SIZES | (sample or {}))))


@pytest.mark.parametrize(
    "answer",
    [
        *["2 or 3", "3 or 2", "2, 3", "1 2 3", "2 and 3", "between 2 and 3", "maybe 2, maybe 3", "- 2\n- 3", "2; 3"],
        *["two or 3", "3 or four", "3 or more", "x = 2 or x = 3", "The answer is 2 or 3", "2 cubes or 3 cubes"],
        *[r"2 or \boxed{3}", r"\boxed{2} \boxed{3}", "It could be 2. It could be 3.", "3 (or 4)", r"3\pi"],
        *["Possible answer: 2\nPossible answer: 3", "It could be 2.\nOr the answer could be 3", "2 or\n\\boxed{3}"],
    ],
)
def test_accuracy_gives_nothing_for_a_hedge(answer):
    assert score("accuracy", f"<answer>{answer}</answer>", "3") == 0


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("1 + 2 = 3", 3),
        ("6/2", 3),
        (r"\frac{1}{2}", 0.5),
        ("1,200", "1200"),
        ("There are 3 cubes or spheres.", 3),
        ("2 cubes and 1 ball, so 3 in total", 3),
        ("I see 2 cubes and 1 ball.\nThat makes $\\boxed{3}$.", 3),
        ("$(1, 2)$", "$(1,2)$"),
        (r"\sqrt{18}", r"3 \sqrt { 2 }"),
        *[("(1,2)", "(1, 2)"), ("y + 2x", "2x+y"), ("x = 3", 3), ("3.", 3), ("3 cm", 3), ("3cm", 3), ("**3**", 3)],
        *[("45°", 45), ("45", "45°"), ("50%", "50"), ("3个", 3), ("A: 3", 3), ("$12", 12), ("3", "There are 3.")],
        ("Answer: 1 + 2 = 3\nFinal answer: 3", 3),
    ],
)
def test_accuracy_accepts_working_and_other_spellings(answer, truth):
    assert score("accuracy", f"<answer>{answer}</answer>", truth) == 1


@pytest.mark.parametrize(
    ("part", "whole"),
    [
        *[("3", r"3 \sqrt { 2 }"), ("3", "3π"), ("2", "2x+y"), ("5", "x > 5"), ("7", "3, 5, 7")],
        *[("(5, 2)", "(1, 2)"), ("[9, 9, 9, 40]", "[10, 20, 30, 40]")],
    ],
)
def test_accuracy_does_not_read_a_formula_as_one_of_its_numbers(part, whole):
    assert score("accuracy", f"<answer>{part}</answer>", whole) == 0
    assert score("accuracy", f"<answer>{whole}</answer>", part) == 0


def test_lenient_detection_reads_a_whole_list_that_prose_follows():
    boxes = [CAT, CAT | {"bbox_2d": [400, 400, 500, 500]}]
    assert detect(f"Here: {json.dumps(boxes)} Done [1].", boxes, lenient=True).parts["accuracy"] == 1


@pytest.mark.parametrize(
    ("kind", "response", "truth"),
    [
        ("math", r"\boxed{12}", 12),
        ("math", r"\boxed{10^{-7}}", 1e-7),
        ("math", r"\boxed{\sqrt{18}}", r"3 \sqrt { 2 }"),
        ("math", "\\boxed{\n\\frac{1}{2}\n}", "0.5"),
        ("math", r"\boxed{\{1, 2\}} and then \boxed{3", r"\{2,1\}"),
        ("math", "Hm. " * 5000 + "The answer is 8.", "8"),
        ("math", r"\boxed{3}", r"\[3\]"),
        ("gsm8k", "#### 1200", 1200.0),
        ("gsm8k", "#### 1200", "4*300=1200\n#### 1,200"),
    ],
    ids=range(9),
)
def test_truths_and_answers_are_read_in_their_usual_spellings(kind, response, truth):
    assert score(kind, response, truth) == 1


def test_a_math_timeout_is_an_error_and_not_a_wrong_answer(monkeypatch):
    reward = load_reward("math", {})
    monkeypatch.setattr(formulas, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(TimeoutError):
        reward(Sample(response=r"\boxed{9^{9^{9^9}}}", ground_truth="1"))


@pytest.mark.parametrize(("frame", "truth"), [("pixels", [480, 270, 960, 540]), ("grid_1000", [250, 250, 500, 500])])
@pytest.mark.parametrize(("model", "box"), [("pixels", [252, 140, 504, 280]), ("grid_1000", [250, 250, 500, 500])])
def test_boxes_meet_under_every_declared_frame(frame, truth, model, box):
    sample = {"original_sizes": ((1920, 1080),), "resized_sizes": ((1008, 560),), "box_frame": model}
    scored = detect(tagged([CAT | {"bbox_2d": box}]), [CAT | {"bbox_2d": truth}], sample, truth_frame=frame)
    assert scored.value == 1
    assert scored.true_boxes[0].corners == scored.predicted_boxes[0].corners == (250, 250, 500, 500)


@pytest.mark.parametrize("write", [list, json.dumps, repr, tagged, lambda boxes: f"<answer>{boxes}</answer>"])
def test_a_truth_of_boxes_is_read_however_it_is_stored(write):
    truth = [{"bbox_2d": [100, 100, 300, 300], "label": "Café chair"}]
    scored = detect(tagged([{"bbox_2d": [100, 100, 300, 260], "label": "café chair"}]), write(truth), iou_threshold=0.5)
    assert scored.parts == pytest.approx({"accuracy": 0.7 * 0.8 + 0.3, "format": 1})
    assert scored.value == pytest.approx((0.86 + 0.1) / 1.1)


def test_an_option_beats_the_row_and_the_row_beats_the_default():
    weights = {"iou_max_label_first": 1.0, "iou_completeness": 0.5}
    row = {"reward_model": {"format_ratio": 1.0, "verifier_parm": {"det_reward_ratio": weights}}}
    response = tagged([CAT | {"bbox_2d": [100, 100, 300, 260]}])  # Its IoU with the truth is 0.8.
    by_the_row = detect(response, [CAT], {"row": row}, iou_threshold=0.5)
    assert by_the_row.value == pytest.approx((0.9 + 1) / 2)
    by_the_options = detect(response, [CAT], {"row": row}, iou_threshold=0.5, iou_completeness=0, format_ratio=0)
    assert by_the_options.value == 0.8


@pytest.mark.parametrize(
    "layout", ["```json\n{}\n```", "Here:\n```\n{}\n```\nDone.", "{}", "<answer>```json\n{}\n```</answer>"]
)
def test_lenient_reads_what_qwen_writes_unprompted(layout):
    response = layout.format(json.dumps([CAT], indent="\t"))
    assert detect(response, [CAT]).value == 0
    assert detect(response, [CAT], lenient=True).parts == {"accuracy": 1, "format": 0}


def test_per_sample_ap_matches_pycocotools(capsys):
    rng = random.Random(0)
    for _ in range(25):
        true, predicted = random_scene(rng)
        count_penalty = 0.6 ** abs(len(true) - len(predicted))
        reference_aps = reference_ap([(true, predicted)])
        for option, ap in zip(("map", "map50", "map75"), reference_aps, strict=True):
            scored = detect(tagged(predicted), true, iou_max_label_first=0, **{option: 1})
            assert scored.parts["accuracy"] == pytest.approx(count_penalty * ap)
    assert capsys.readouterr().out == ""


def test_the_boxes_that_are_kept_are_bounded():
    scored = detect(tagged([CAT | {"bbox_2d": [0, 0, 5, n]} for n in range(3000)]), [CAT])
    assert len(scored.predicted_boxes) == 1000


# Each is a reward that reads the response, its options, and a truth that it accepts.
PARSERS = [
    ("math", {}, "3"),
    ("accuracy", {}, "3"),
    ("gsm8k", {}, "3"),
    ("format", {}, None),
    ("accuracy", {"tolerance": 0.05}, "3"),
    ("format", {"strict": True}, None),
    ("choice", {}, "B"),
    ("text", {"metric": "anls"}, "cat"),
    ("text", {"metric": "cer"}, "cat"),
    ("grounding", {"truth_frame": "pixels"}, CAT["bbox_2d"]),
    ("point", {"truth_frame": "pixels"}, CAT["bbox_2d"]),
    ("detection", {"truth_frame": "grid_1000", "lenient": False, "map": 1}, [CAT]),
    ("detection", {"truth_frame": "grid_1000", "lenient": True, "map": 1}, [CAT]),
]
# Random responses are made of these.
PIECES = [
    *["<think>", "</think>", "<answer>", "</answer>", "\n<answer>\n", "\\boxed{", "\\frac{", "#### ", "```", " or "],
    *["'bbox_2d': ", "'label': ", '"cat"', "1e308", "1e999", "nan", "},", "\ud800", "\0", "猫", "٣", "²", "\\"],
    *"[]{}()$,.:-+'\" \n0123",
]


def assert_scores(reward, response, truth):
    """Assert that the reward gives a value from 0 to 1, and only finite boxes."""
    scored = reward(Sample(response=response, ground_truth=truth, **SIZES))
    value = scored.value if isinstance(scored, Score) else scored
    assert 0 <= value <= 1 + 1e-9, response[:200]
    boxes = getattr(scored, "predicted_boxes", None) or ()
    assert all(math.isfinite(corner) for box in boxes for corner in box.corners)


@pytest.mark.parametrize(("kind", "options", "truth"), PARSERS)
def test_arbitrary_text_gets_a_finite_score(kind, options, truth):
    reward = load_reward(kind, options)
    rng = random.Random(1)
    numbers = ["0", "1", "-1e308", "1e308", "1e-320", "1e999", "9" * 400, "true", "300", "[]"]
    well_formed = [tagged([CAT, CAT]), r"<think>a</think><answer>\boxed{\frac{6}{2}}</answer>#### 3"]
    for _ in range(150):
        noise = "".join(rng.choices(PIECES, k=rng.randint(0, 25)))
        damaged = list(rng.choice(well_formed))
        damaged[rng.randrange(len(damaged))] = rng.choice(PIECES)
        corners = ", ".join(rng.choices(numbers, k=4))
        extreme_box = f"<answer>[{{'label': 'cat', 'bbox_2d': [{corners}]}}]</answer>"
        for response in (noise, f"<answer>{noise}</answer>", "".join(damaged), extreme_box):
            assert_scores(reward, response, truth)


@pytest.mark.timeout(120)  # A parser that is not linear would take hours.
@pytest.mark.parametrize(("kind", "options", "truth"), PARSERS)
def test_megabytes_of_nesting_get_a_finite_score(kind, options, truth):
    reward = load_reward(kind, options)
    pairs = [("[", "]"), ("{", "}"), ("\\boxed{", "}"), ("<answer>", ""), ("</think> ", ""), ("[{'a':", "}]")]
    for size in (1500, 150_000, 2_000_000):
        for opening, closing in [*pairs, ("(", ")"), ("-", ""), ("9", ""), ("1+", ""), ("1,", "")]:
            depth = size // len(opening + closing)
            nest = opening * depth + "1" + closing * depth
            assert_scores(reward, f"<think></think><answer>[{nest}]</answer>", truth)
        assert_scores(reward, "\\boxed{" + "{" * (size // 2) + "}" * (size // 2 + 1), truth)


@pytest.mark.timeout(120)
@pytest.mark.parametrize(("kind", "options", "truth"), PARSERS)
def test_a_megabyte_of_one_phrase_gets_a_finite_score(kind, options, truth):
    reward = load_reward(kind, options)
    for phrase in (
        " ",
        "*",
        "$",
        "1,",
        "A. ",
        "(1, ",
        "2 or ",
        "\\boxed ",
        "answer is ",
        "<|",
        "twenty ",
        '<point x="',
    ):
        assert_scores(reward, phrase * (1_000_000 // len(phrase)) + "x", truth)


@pytest.mark.parametrize(("kind", "options", "truth"), PARSERS)
def test_a_response_is_never_run(kind, options, truth, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reward = load_reward(kind, options)
    code = "open('ran','w')"
    for layout in ("[%s]", r"\boxed{%s}", r"\boxed{\{\text{%s}, 1\}}", r"$\begin{pmatrix}\text{%s}\end{pmatrix}$"):
        assert_scores(reward, f"<answer>{layout % code}</answer>", truth)
    assert list(tmp_path.iterdir()) == []


BOXES = {"type": "detection", "truth_frame": "pixels"}


@pytest.mark.parametrize(
    ("reward", "truth", "images", "why"),
    [
        ("math", None, 0, "missing"),
        ("math", " ", 0, "empty"),
        ("math", r"\boxed{}", 0, "box is empty"),
        ("math", r"\frac{1}{2", 0, "braces"),
        ("math", "1+" * 2000, 0, "2000 characters"),
        ("math", float("nan"), 0, "nan"),
        ("accuracy", {"a": 1}, 0, "not dict"),
        ("accuracy", "<answer> </answer>", 0, "block is empty"),
        ("gsm8k", "a dozen eggs or so", 0, "not a number"),
        (BOXES, "a cat", 1, "should be a list"),
        (BOXES, [{"box": [1, 2, 3, 4]}], 1, "no item has"),
        (BOXES, [CAT] * 1001, 1, "limit is 1000"),
        (BOXES, [CAT], 0, "no image"),
        ("detection", [CAT], 1, "truth_frame"),
    ],
    ids=range(14),
)
def test_unreadable_truths_are_explained(reward, truth, images, why):
    row = Sample(response="", ground_truth=truth, original_sizes=((9, 9),) * images)
    assert why in truth_problem(DomainConfig(rewards=["format", reward]), row)


@pytest.mark.parametrize(
    ("reward", "truth"),
    [("math", r"\boxed{6}"), ("math", 0), ("math", r"\left\{x\right."), ("detection", "[]"), ("mine.py:f", None)],
)
def test_readable_truths_pass(reward, truth):
    columns = {"reward_model": {"verifier_parm": {"det_verifier_normalized": True}}}
    row = Sample(response="", ground_truth=truth, row=columns, **SIZES)
    assert truth_problem(DomainConfig(rewards=[reward]), row) is None


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Checks one reward, in a folder of user code that fails if imported."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_package").mkdir()
    for name in ("mine.py", "own_package/__init__.py", "own_package/inner.py"):
        (tmp_path / name).write_text("raise SystemExit('imported')\ndef brevity(sample): ...")
    (tmp_path / "broken.py").write_text("def (")

    def check_reward(reward):
        config = Config(model={"path": "m"}, domains={"d": {"rewards": ["format", reward]}})
        check_rewards(config)

    return check_reward


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("maths", "type: unknown reward 'maths'; did you mean math?"),
        ({"type": "math", "require_box": True}, "require_box: .*did you mean require_boxed?"),
        ({"type": "math", "require_boxed": "yes"}, "require_boxed: should be true or false"),
        ({"type": "math", "per": "group"}, "per: "),
        ({"type": "detection", "iou_threshold": 50}, "iou_threshold: "),
        ({"type": "detection", "truth_frame": "pixel"}, "truth_frame: "),
        ({"type": "detection", "map": True}, "map: "),
        ("absent.py:f", "type: cannot read .*absent.py"),
        ("broken.py:f", "type: broken.py is not valid Python"),
        ("mine.py:brevty", "type: .*did you mean brevity?"),
        ("own_package.absent:f", "type: there is no module own_package.absent"),
        ("mine.py:", "type: .*file.py:name"),
    ],
)
def test_config_mistakes_name_their_key(check, reward, message):
    with pytest.raises(UserError, match=f"^domains.d.rewards.1.{message}"):
        check(reward)


def test_the_check_imports_nothing_of_the_users(check):
    for reward in ("mine.py:brevity", "mine:brevity", {"type": "own_package.inner:brevity", "any_option": 1}):
        check(reward)
    assert not {"mine", "own_package"} & sys.modules.keys()
