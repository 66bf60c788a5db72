"""The report, used in headless Chromium as a person uses it."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support.browser import CHROMIUM, DESKTOP, PHONE, open_browser
from tests.support.reports import CAT, FAR, NEAR, boxes, evaluate, make_run
from tests.support.scored import group, media_of, outcome
from vlrl import RunError
from vlrl.commands.report import report
from vlrl.monitoring.metrics import step_metrics
from vlrl.rollout.source import StepGroups
from vlrl.runs.migrations import FORMAT_VERSION
from vlrl.types import Box, ToolCall, Turn

MARKUP = '</script><!--<script>document.title="ran"</script><img src=x onerror="document.title=`ran`">&amp;{{ 7*7 }}'
ODD_DOMAIN = '_$\\frac{} `<b id="markup">数$&#'  # a domain's name may hold anything but a slash
ARABIC = "كم عدد القطط في الصورة؟"
POINT = Box("", (300, 400, 300, 400))
PHOTO = np.random.default_rng(0).integers(0, 256, (75, 120, 3), np.uint8).repeat(16, 0).repeat(16, 1)


def scene(row, *outcomes):
    return group(*outcomes, domain="detection", row=row, images=(np.full((30, 60, 3), row, np.uint8),))


def quiz(step):
    """Two tags in one domain. The wrong rows lie far down the first."""
    for row in range(230):
        wrong = row in (215, 219) and step > 0
        scored = outcome(int(not wrong), response="It is <answer>7</answer>", answer="7")
        pixels = np.full((8, 8, 3), row, np.uint8)
        yield group(scored, domain="quiz", tag="ab"[row >= 220], row=row, images=(pixels,), ground_truth="8")


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    """Sixty steps with a reward error in the fifth, between two evaluations."""
    folder = tmp_path_factory.mktemp("run")
    names = {"domain": ODD_DOMAIN, "tag": MARKUP, "file": f"data/{ODD_DOMAIN}.parquet", "ground_truth": MARKUP}
    names["messages"] = ({"role": "user", "content": MARKUP},)
    labelled = (Box(MARKUP[:60], CAT.corners),)
    fields = {"response": MARKUP + "\ud800", "answer": MARKUP, "parts": {MARKUP: 0}}
    odd = outcome(0, true_boxes=labelled, predicted_boxes=labelled * 2, **fields)
    messages = ({"role": "user", "content": f"<image>{ARABIC}"},)
    others = [
        group(odd, **names),
        group(
            outcome(1, response=f"<think>{ARABIC}</think>\nThe answer is 3."), domain="arabic", row=2, messages=messages
        ),
        group(boxes(NEAR, POINT), domain="photo", tag="photo", images=(PHOTO,)),
    ]
    near = boxes(NEAR, correct=True)
    far = boxes(FAR)
    with make_run(folder, name=MARKUP) as records:
        records.evaluation(0, [scene(0, far, far), scene(1, boxes(), far), *quiz(0), *others], {"model": MARKUP}, 0)
        for step in range(1, 61):
            metrics = {"step": step, "reward/errors": int(step == 5), f"error_rate/{ODD_DOMAIN}": (step == 5) / 2}
            metrics |= {f"reward/{ODD_DOMAIN}": 0, "reward/detection": step / 64, "kl": 0.1, "grad_norm": np.nan}
            groups = [scene(step, near, far), group(odd, outcome(0, error=MARKUP) if step == 5 else odd, **names)]
            records.step(metrics, groups if step < 13 else [], {(0, 0): 0.75, (0, 1): -0.75})
        records.evaluation(60, [scene(0, near, far), scene(1, far, far), *quiz(60), *others], {"model": MARKUP}, 3)
    alone = tmp_path_factory.mktemp("alone")  # away from the run's images
    shutil.copy(folder / "report.html", alone)
    return alone


@pytest.fixture(scope="module")
def tab():
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium on PATH")
    with open_browser() as browser:
        browser.set_default_timeout(20_000)
        yield browser.pages[0]


@pytest.fixture
def visit(tab):
    """Opens a page. The test fails if a script does, or if the page asks for anything but itself."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: problems.append(message.text),
        "request": lambda request: request.is_navigation_request() or problems.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_page(path, fragment="", viewport=DESKTOP):
        tab.goto("about:blank")
        tab.set_viewport_size(viewport)
        tab.goto((path / "report.html" if path.is_dir() else path).as_uri() + fragment)
        settle(tab)
        return tab

    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not problems


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def texts(scope, selector):
    return [" ".join(text.split()) for text in scope.locator(selector).all_inner_texts()]


def choose(page, **filters):
    for name, value in filters.items():
        page.select_option(f"select[name={name}]", value)


def follow(page, link):
    link.click()
    settle(page)
    assert samples_in_view(page)


def samples_in_view(page):
    return 0 <= page.locator(".group").first.bounding_box()["y"] < page.viewport_size["height"] / 2


def chart(page, title):
    found = page.locator(".chart").filter(has=page.get_by_text(title, exact=True))
    found.scroll_into_view_if_needed()
    return found


def spot(figure, share):
    return {"x": share * figure.locator(".u-over").bounding_box()["width"], "y": 40}


def legend(figure):
    rows = figure.locator(".u-series:visible")
    return dict(zip(texts(rows, ".u-label"), texts(rows, ".u-value"), strict=True))


def pixels_of(figure):
    return figure.locator("canvas").evaluate("(canvas) => canvas.toDataURL()")


def corners(picture):
    """Of its boxes, on the image's scale of 0 to 1000."""
    image = picture.locator("img").bounding_box()
    found = [box.bounding_box() for box in picture.locator(".box").all()]
    ends = np.array([[box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]] for box in found])
    return 1000 * (ends - [image["x"], image["y"]] * 2) / ([image["width"], image["height"]] * 2)


@pytest.mark.parametrize(("gesture", "viewport"), [("hover", DESKTOP), ("tap", PHONE)])
def test_a_curve_gives_the_step_and_exact_values(visit, run_dir, gesture, viewport):
    figure = chart(visit(run_dir, viewport=viewport), "Reward: detection")
    getattr(figure.locator(".u-over"), gesture)(position=spot(figure, 45 / 60))
    settle(figure.page)
    assert legend(figure) == {"step": "45", "training": "0.703125", "held-out": "0.5 (0.500 to 0.500) at step 60"}


def test_curves_zoom_together(visit, run_dir):
    page = visit(run_dir)

    def middle_step():
        figure = chart(page, "KL")
        figure.locator(".u-over").hover(position=spot(figure, 0.4))
        figure.locator(".u-over").hover(position=spot(figure, 0.5))
        settle(page)
        return int(legend(figure)["step"])

    figure = chart(page, "Reward: detection")
    area = figure.locator(".u-over")
    area.drag_to(area, source_position=spot(figure, 10.5 / 60), target_position=spot(figure, 19.5 / 60))
    assert middle_step() == 15
    page.get_by_text("Whole run").click()
    assert middle_step() == 30
    page.get_by_label("First step").fill("40")
    page.keyboard.press("Enter")
    assert middle_step() == 50


def test_a_domain_or_a_line_switches_off(visit, run_dir):
    page = visit(run_dir)
    figure = chart(page, "Training reward")
    whole = pixels_of(figure)
    page.get_by_role("checkbox", name="detection").uncheck()
    without = pixels_of(figure)
    assert without != whole
    assert "Reward: detection" not in texts(page, ".chart:visible b")
    page.get_by_role("checkbox", name="detection").check()
    assert pixels_of(figure) == whole
    assert "Reward: detection" in texts(page, ".chart:visible b")
    figure.locator(".u-series:visible", has_text="detection").locator("th").click()
    assert pixels_of(figure) == without


def test_wrong_rows_come_from_all_rows_with_their_pictures_and_answers(visit, run_dir):
    page = visit(run_dir)
    choose(page, source="held-out", domain="quiz", result="wrong")
    assert [heading.split()[-1] for heading in texts(page, "h3")] == ["215", "219"]
    assert page.locator(".group img").evaluate_all("(all) => all.map((image) => image.naturalWidth)") == [8, 8]
    assert texts(page, ".against") == ["Answer 7 Truth 8"] * 2
    assert page.url.endswith("#source=held-out&domain=quiz&result=wrong")


def test_filters_dim_other_completions_and_page_their_matches(visit, run_dir):
    page = visit(run_dir, "#source=training")
    assert (texts(page, "#count"), page.locator(".group").count()) == (["Matches: 24"], 10)
    page.click("#more")
    assert page.locator(".group").count() == 20
    choose(page, step="3", result="right")
    assert (texts(page, ".completion:not(.dimmed) .badge"), texts(page, ".dimmed .badge")) == (["right"], ["wrong"])
    assert {"advantage +0.750", "advantage -0.750", "math 0.500"} <= set(texts(page, "#groups .part"))
    choose(page, source="before and after", step="", result="", domain="detection")
    assert texts(page, ".completion > b")[:4] == ["Before training"] * 2 + ["After step 60"] * 2


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE])
def test_a_filtered_address_opens_on_its_samples(visit, run_dir, viewport):
    page = visit(run_dir, "#step=7&domain=detection", viewport)
    assert texts(page, "h3") == ["detection · training, step 7 t · test.parquet row 7"]
    assert samples_in_view(page)


def test_a_click_enlarges_a_photo_with_its_boxes_and_points(visit, run_dir):
    page = visit(run_dir, "#domain=photo")
    page.locator(".group .picture").first.click()
    large = page.locator("#enlarged .picture")
    assert large.bounding_box()["width"] > 1200
    assert large.locator("img").evaluate("(image) => image.naturalWidth") == 1024
    true, predicted, point = corners(large)
    np.testing.assert_allclose([true, predicted], [CAT.corners, NEAR.corners], atol=2)
    np.testing.assert_allclose((point[:2] + point[2:]) / 2, POINT.corners[:2], atol=2)
    assert large.locator(".point").bounding_box()["width"] >= 10
    page.keyboard.press("Escape")
    assert not large.is_visible()


def test_boxes_before_and_after_are_drawn_in_place(visit, run_dir):
    page = visit(run_dir)
    assert texts(page, "#strip .moment") == ["Before training", "After step 60"]
    before, after = page.locator("#strip .cell:nth-child(2) .picture").all()
    np.testing.assert_allclose(corners(before), [CAT.corners, (600, 0, 1000, 100)], atol=2)
    np.testing.assert_allclose(corners(after), [CAT.corners, NEAR.corners], atol=2)


def test_a_stopped_run_says_where_and_why(visit, tmp_path):
    with pytest.raises(RunError), make_run(tmp_path, train={"steps": 100}) as records:
        evaluate(records, 0, [1, 0])
        for step in (1, 2, 3):
            records.step({"step": step, "reward/d": 0}, [], {})
        raise RunError(f"the gradient was not finite {MARKUP}")
    page = visit(tmp_path)
    assert texts(page, ".status") == ["Stopped at step 3 of 100"]
    assert texts(page, ".stopped pre") == [f"the gradient was not finite {MARKUP}"]
    assert texts(page, ".tile") == ["d held-out reward before training 0.500"]
    assert "trained" not in page.inner_text("body").lower()


def test_a_reward_error_is_shown_though_few_groups_are_recorded(visit, tmp_path):
    groups = [group(outcome(1), outcome(0, error="boom" if row == 29 else None), row=row) for row in range(30)]
    with make_run(tmp_path) as records:
        records.step({"step": 1, "reward/errors": 1}, groups, {})
    page = visit(tmp_path, "#source=training")
    assert texts(page, "#count") == ["Matches: 16"]
    choose(page, result="error")
    assert [heading.split()[-1] for heading in texts(page, "h3")] == ["29"]
    assert "boom" in page.inner_text(".group")


def test_two_tags_of_one_domain_have_samples_and_a_filter(visit, run_dir):
    page = visit(run_dir, "#domain=quiz&step=60")
    for tag, rows in (("a", 220), ("b", 10)):
        choose(page, tag=tag)
        assert texts(page, "#count") == [f"Matches: {rows}"]
        assert all(f" {tag} · test.parquet" in heading for heading in texts(page, "h3"))


def test_pass_at_k_agrees_with_the_badges(visit, run_dir):
    page = visit(run_dir)
    line = page.locator(".held-out tr", has_text="domain detection")
    assert "pass@2 0.500" in texts(line, ".part")
    assert texts(line, "[data-label=Right]") == ["25.0%"]
    follow(page, line.locator("a"))
    assert [texts(row, ".badge") for row in page.locator(".group").all()] == [["right", "wrong"], ["wrong", "wrong"]]


def test_each_line_of_text_runs_in_its_direction(visit, run_dir):
    page = visit(run_dir, "#domain=arabic&step=60")
    directions = "(lines) => lines.map((line) => getComputedStyle(line).direction)"
    assert page.locator(".prompt .line, .response .line").evaluate_all(directions) == ["rtl", "rtl", "ltr"]
    assert page.text_content(".prompt") == f"user: <image>{ARABIC}"


def fits(page):
    outside = "(cells) => cells.filter((cell) => cell.getBoundingClientRect().right > innerWidth).length"
    widest = page.evaluate("document.documentElement.scrollWidth")
    return widest <= page.viewport_size["width"] and not page.locator("section > table td").evaluate_all(outside)


def test_tables_fit_a_phone(visit, run_dir):
    page = visit(run_dir, viewport=PHONE)
    cell = page.locator(".held-out td[data-label=Truncated]").first
    assert fits(page)
    assert cell.evaluate("(cell) => getComputedStyle(cell, '::before').content") == '"Truncated"'


def test_model_and_data_text_stays_text(visit, run_dir):
    page = visit(run_dir)
    finding = page.locator(".finding", has_text="Reward errors")
    assert f"domains.{ODD_DOMAIN}.rewards" in texts(finding, "code")
    assert MARKUP in finding.inner_text()
    follow(page, finding.locator("a"))
    assert (page.title(), page.locator("#markup, img[src=x]").count()) == (f"{MARKUP} · vlrl report", 0)
    assert texts(page, "h3") == [f"{ODD_DOMAIN} · training, step 5 {MARKUP} · {ODD_DOMAIN}.parquet row 0"]
    shown = set(page.locator("#groups pre, #groups .part, #groups .box").all_text_contents())
    assert {f"user: {MARKUP}", MARKUP, MARKUP[:60], f"{MARKUP} 0.000"} <= shown


def test_the_diagnosis_names_each_fault_its_key_and_its_samples(visit, tmp_path):
    def pair(domain, *rewards, truncated=0, error=None, repeat=False):
        outcomes = [outcome(rewards[0], response="a"), outcome(rewards[1], response="ab"[not repeat], error=error)]
        return group(*outcomes, domain=domain, truncated=truncated)

    with make_run(tmp_path) as records:
        for step in range(1, 21):
            groups = [pair("easy", 1, 1, repeat=True), pair("hard", 0, 0), pair("long", 0, 1, truncated=1)]
            groups += [pair("broken", 1, 0, error="KeyError: 'x'" if step == 2 else None), pair("fine", 1, 0)]
            groups.append(pair("d", step / 20, 0))
            trained = {"entropy": 0.8**step, "tokens/trained": 1, "time/update": 1}
            records.step(
                step_metrics(step, StepGroups(groups, groups, {}), trained, {"generate": 1, "step": 1}), groups, {}
            )
        for step in (0, 20):
            evaluate(records, step, [1, 0] * 20)
    expected = {
        "broken · Reward errors": ("domains.broken.rewards", "broken", "KeyError"),
        "long · Truncated answers": ("rollout.max_completion_tokens", "long", "hit the length limit"),
        "easy · No signal: groups are all right": ("domains.easy.probability", "easy", "right"),
        "hard · No signal: groups are all wrong": ("rollout.completions_per_prompt", "hard", "wrong"),
        "d · Training reward rises, held-out reward does not": ("grpo.kl_coef", "d", "wrong"),
        "All domains · Entropy has collapsed": ("grpo.entropy_coef", "easy", "right"),
    }
    page = visit(tmp_path)
    assert texts(page, ".finding > b") == list(expected)
    assert texts(page, ".clear") == ["Nothing else stands out in fine."]
    assert page.locator(".finding").first.bounding_box()["y"] < 300
    for finding, (key, domain, sign) in zip(page.locator(".finding").all(), expected.values(), strict=True):
        assert key in texts(finding, "code")
        follow(page, finding.locator("a"))
        assert {heading.split()[0] for heading in texts(page, "h3")} == {domain}
        assert all(sign in card for card in texts(page, ".completion:not(.dimmed)"))


def test_a_share_that_stays_at_one_has_an_axis_that_ends_there(visit, tmp_path):
    with make_run(tmp_path) as records:
        for step in (1, 2, 3):
            records.step({"step": step, "reward/d": step / 4, "length/truncated_share": 1}, [], {})
    scale = visit(tmp_path).evaluate("drawn.find(({ chart }) => chart.title === 'Truncated').plot.scales.y")
    assert (scale["min"], scale["max"]) == (0, 1)


def test_runs_are_compared(visit, tmp_path):
    rewards = {"slow": np.array([0, 0, 0, 1, 1, 0, 1, 0]), "fast": np.array([1, 1, 0, 0, 1, 1])}
    for (name, held_out), rate in zip(rewards.items(), (0.25, 0.5), strict=True):
        with make_run(tmp_path / name, name=name, train={"learning_rate": rate}) as records:
            for step in (1, 2):
                records.step({"step": step, "reward/d": rate * step}, [], {})
            evaluate(records, 2, held_out, temperature=rate)
    path = report([tmp_path / name for name in rewards], tmp_path / "both.html")
    page = visit(path)
    figure = chart(page, "Reward: d")
    figure.locator(".u-over").hover(position=spot(figure, 0.5))
    settle(page)
    assert {"slow training": "0.25", "fast training": "0.5"}.items() <= legend(figure).items()
    differing = ["name slow fast", "output_dir output/slow output/fast", "train.learning_rate 0.25 0.5"]
    assert texts(page, "#config-differences tbody tr") == differing
    changes = rewards["fast"] - rewards["slow"][:6]
    low, high = changes.mean() + np.array([-1, 1]) * 1.959964 * changes.std(ddof=1) / np.sqrt(6)
    line = f"d 6 0.333 0.667 +0.333 {low:+.3f} to {high:+.3f} 3 1 no clear difference"
    assert texts(page, ".comparison tbody tr") == [line]
    assert texts(page, ".comparison .error") == ["The evaluations differ in temperature."]
    for link, rows in zip(page.locator(".comparison a").all(), (["0", "1", "5"], ["3"]), strict=True):
        follow(page, link)
        assert [heading.split()[-1] for heading in texts(page, "h3")] == rows
    assert (texts(page, ".completion > b"), texts(page, ".group .badge")) == (
        ["slow, step 2", "fast, step 2"],
        ["right", "wrong"],
    )
    assert fits(visit(path, viewport=PHONE))


def test_the_best_checkpoint_is_marked(visit, tmp_path):
    with make_run(tmp_path) as records:
        for step, reward in enumerate([0.2, 0.9, 0.4], 1):
            records.step({"step": step, "reward/d": 0.5}, [], {})
            evaluate(records, step, [reward])
    unmarked = pixels_of(chart(visit(tmp_path), "Reward: d"))
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "kind": "train", "id": "x"}))
    (best := tmp_path / "checkpoints/best").mkdir(parents=True)
    score = {"metric": "eval/d/reward", "value": 0.9}
    state = {"format_version": FORMAT_VERSION, "step": 2, "run_id": "x", "settings": {}, "score": score}
    (best / "state.json").write_text(json.dumps(state))
    page = visit(report([tmp_path], None))
    assert texts(page, ".best") == ["★ Best checkpoint: step 2, eval/d/reward 0.900, in checkpoints/best"]
    assert pixels_of(chart(page, "Reward: d")) != unmarked


def test_a_run_in_format_1_gives_its_report(visit, tmp_path):
    stored = Path(__file__).parents[1] / "stored/format-1/run"
    page = visit(report([stored], tmp_path / "report.html"))
    assert re.search(r"step 2\b", texts(page, ".status")[0])
    assert texts(page, "#count") == [f"Matches: {2 * 6 + 2 * 2}"]
    assert page.locator("#rewards canvas").count() == 1
    assert texts(page, ".against")


def test_each_turn_is_shown_with_its_replies_and_crops(visit, tmp_path):
    crop = np.zeros((30, 90, 3), np.uint8)
    calls = ToolCall(name=MARKUP, reply=f"{MARKUP}<image>", image_count=1), ToolCall(error="not valid JSON")
    scored = group(outcome(1, response="It is red."))
    turns = Turn(text="Let me look.", calls=calls), Turn(text="It is red.")
    with make_run(tmp_path) as records:
        episode = replace(scored.completions[0], turns=turns, media=media_of([crop]))
        records.evaluation(0, [replace(scored, completions=(episode,))], {}, 0)
    page = visit(tmp_path)
    assert texts(page, ".response, .call pre") == ["Let me look.", MARKUP, "not valid JSON", "It is red."]
    assert page.locator(".call img").evaluate("(image) => [image.naturalWidth, image.naturalHeight]") == [90, 30]


def test_a_boxs_answer_and_its_truth_are_on_one_scale(visit, tmp_path):
    # The data counts in pixels of a photo of 2000 x 2000, and the model in those of its copy of 500 x 500.
    answer = '[{"bbox_2d": [60, 110, 260, 310], "label": "cat"}]'
    scored = outcome(1, response=answer, answer=answer, true_boxes=(CAT,), predicted_boxes=(NEAR,))
    truth = '[{"bbox_2d": [200, 400, 1000, 1200], "label": "cat"}]'
    with make_run(tmp_path) as records:
        records.evaluation(0, [group(scored, ground_truth=truth, images=(PHOTO,))], {}, 0)
    page = visit(tmp_path)
    assert texts(page, ".against pre") == ["[120, 220, 520, 620] cat", "[100, 200, 500, 600] cat"]
    assert "one scale" in page.inner_text(".against small")


CLIPPED_TEXTS = """(figure) => [...figure.querySelectorAll(".u-series:not(.companion)")].flatMap((entry) =>
  [...entry.querySelectorAll(".u-label, .u-value")].filter((part) => {
    const text = document.createRange();
    text.selectNodeContents(part);
    return text.getBoundingClientRect().right > entry.getBoundingClientRect().right + 1
      || part.parentNode.scrollWidth > part.parentNode.clientWidth + 1;
  }).map((part) => part.textContent))"""


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE])
@pytest.mark.parametrize("run_count", [1, 2])
def test_a_legend_shows_whole_names_and_values(visit, tmp_path, viewport, run_count):
    names = [f"qwen2.5-vl-7b-instruct-geometry3k-clip-higher-kl-0.01-seed-{seed}" for seed in range(run_count)]
    for name in names:
        with make_run(tmp_path / name, name=name) as records:
            for step in (1, 1000):
                rewards = {"reward/d": 0.123456, "reward/charts_and_documents": 0.654321}
                records.step({"step": step, "logprob_gap": 1.23456e-7, **rewards}, [], {})
            evaluate(records, 500, [1, 0, 0])
    page = visit(report([tmp_path / name for name in names], tmp_path / "page.html"), viewport=viewport)
    for title in ("Reward: d", "logprob_gap"):
        figure = chart(page, title)
        figure.locator(".u-over").hover(position=spot(figure, 0.95))
        settle(page)
        assert "–" not in legend(figure).values()
        assert figure.evaluate(CLIPPED_TEXTS) == []


def test_a_changed_filter_shows_its_list_from_the_start(visit, run_dir):
    page = visit(run_dir)
    page.locator(".group").nth(7).scroll_into_view_if_needed()
    choose(page, source="training")
    settle(page)
    assert samples_in_view(page)


# Where on the screen each character of a text lies, from the left.
CHARACTER_PLACES = """(block, wanted) => {
  const places = [];
  const texts = document.createTreeWalker(block, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    for (let index = 0; index < texts.currentNode.length; index++) {
      const character = document.createRange();
      character.setStart(texts.currentNode, index);
      character.setEnd(texts.currentNode, index + 1);
      places.push(character.getBoundingClientRect().left);
    }
  }
  const start = block.textContent.indexOf(wanted);
  return places.slice(start, start + wanted.length);
}"""


def test_formulas_within_an_arabic_sentence_run_left_to_right(visit, tmp_path):
    formulas = [r"\frac{1}{2}", "-3", "7 - 2 = 5", "f(x)", "<answer>-4</answer>"]
    response = "\n".join(f"الجواب هو {formula}، كما نرى (تقريبا)." for formula in formulas)
    with make_run(tmp_path) as records:
        records.evaluation(0, [group(outcome(1, response=response))], {}, 0)
    block = visit(tmp_path).locator(".response")
    assert block.text_content() == response
    for formula in formulas:
        places = block.evaluate(CHARACTER_PLACES, formula)
        assert places == sorted(places), formula
    arabic_places = block.evaluate(CHARACTER_PLACES, "نرى (تقريبا).")
    assert arabic_places == sorted(arabic_places, reverse=True)


def test_a_phone_zooms_into_a_picture_and_back_closes_it(visit, run_dir):
    page = visit(run_dir, "#domain=photo", PHONE)
    small = page.locator(".group .picture").first
    small.tap()
    large = page.locator("#enlarged .picture")
    opening_width = large.bounding_box()["width"]
    assert opening_width >= 1.9 * small.bounding_box()["width"]
    page.get_by_text("Zoom in").tap()
    assert large.bounding_box()["width"] == pytest.approx(2 * opening_width, abs=2)
    assert page.evaluate("viewerArea.scrollLeft") > 0
    page.go_back()
    large.wait_for(state="hidden")
    assert page.url.endswith("report.html#domain=photo")


def test_a_closed_picture_leaves_no_step_in_the_history(visit, run_dir):
    page = visit(run_dir, "#domain=photo")
    page.locator(".group .picture").first.click()
    page.get_by_text("Close").click()
    page.wait_for_function("() => history.state === null")
    page.go_back()
    assert page.url == "about:blank"


def test_a_phone_shows_the_whole_reason_for_a_stop(visit, tmp_path):
    with pytest.raises(RunError), make_run(tmp_path) as records:
        records.step({"step": 1}, [], {})
        raise RunError("a line of the traceback\n" * 40 + "KeyError: 'answer'")
    reason = visit(tmp_path, viewport=PHONE).locator(".stopped pre")
    assert reason.inner_text().endswith("KeyError: 'answer'")
    assert reason.evaluate("(block) => block.scrollHeight - block.clientHeight") == 0


@pytest.mark.parametrize("source", ["held-out", "before+and+after"])
def test_a_row_has_an_address_that_opens_on_it_alone(visit, run_dir, source):
    page = visit(run_dir, f"#source={source}&domain=quiz&result=wrong")
    heading = texts(page, "h3")[1]
    page = visit(run_dir, page.get_by_role("link", name="row 219").get_attribute("href"))
    assert texts(page, "h3") == [heading]
    assert samples_in_view(page)


def test_a_button_clears_the_filters(visit, run_dir):
    every_match = texts(visit(run_dir), "#count")
    page = visit(run_dir, "#domain=quiz&row=3")
    page.get_by_text("Clear filters").click()
    assert texts(page, "#count") == every_match
    assert page.url.endswith("report.html#")


@pytest.mark.parametrize(
    ("first", "last", "message"),
    [
        ("100", "200", "The run has only steps 0 to 60."),
        ("0", "200", "The run has only steps 0 to 60."),
        ("40", "20", "The first step must be below the last."),
    ],
)
def test_a_range_of_steps_that_the_run_lacks_gets_a_message(visit, run_dir, first, last, message):
    page = visit(run_dir)
    page.get_by_label("First step").fill(first)
    page.get_by_label("Last step").fill(last)
    page.keyboard.press("Enter")
    assert texts(page, "#chart-controls output") == [message]
    page.get_by_text("Whole run").click()
    assert texts(page, "#chart-controls output") == [""]


def test_answers_equal_to_the_truth_that_scored_0_come_first(visit, tmp_path):
    wrong = outcome(0, answer="4")
    equal = outcome(0, answer="3")
    groups = [group(wrong, equal if row > 6 else wrong, row=row, ground_truth="3") for row in range(10)]
    with make_run(tmp_path) as records:
        records.step({"step": 1, "reward/d": 0}, groups, {})
    page = visit(tmp_path)
    assert texts(page, ".finding > b") == ["d · Answers equal to the truth scored 0"]
    follow(page, page.locator(".finding a"))
    assert texts(page, ".against") == ["Answer 3 Truth 3", "Answer 4 Truth 3"] * 3


def test_samples_that_no_reward_graded_are_neither_right_nor_wrong(visit, tmp_path):
    with make_run(tmp_path) as records:
        records.evaluation(0, [group(outcome(1, correct=None))], {}, 0)
    page = visit(tmp_path)
    assert texts(page, ".group .badge") == ["ungraded"]
    assert set(texts(page, "[data-label=Right]")) == {"–"}


def played(*turns, ending, images=(), reward=0, row=0):
    """A group of one episode."""
    scored = group(outcome(reward, response=turns[-1].text), row=row)
    episode = replace(scored.completions[0], turns=turns, ending=ending, media=media_of(images))
    return replace(scored, completions=(episode,))


def test_an_episodes_turns_are_numbered_and_show_their_observations(visit, tmp_path):
    views = np.zeros((20, 40, 3), np.uint8), np.zeros((20, 60, 3), np.uint8)
    turns = (
        Turn(text="left", observation=f"<image>{MARKUP}", image_count=1, reward=-0.1),
        Turn(text="down", observation="<image>", image_count=1),
        Turn(text="down", reward=1, done=True, success=True),
    )
    with make_run(tmp_path) as records:
        records.evaluation(0, [played(*turns, ending="done", images=views, reward=1)], {}, 0)
    page = visit(tmp_path)
    assert texts(page, ".turn") == [
        f"Turn 1 reward -0.100 left Observation {MARKUP}",
        "Turn 2 down Observation",
        "Turn 3 reward +1.000 success done down",
    ]
    assert page.locator(".turn img").evaluate_all("(all) => all.map((image) => image.naturalWidth)") == [40, 60]


@pytest.mark.parametrize(("symptom", "row"), [("failed call", "1"), ("out of turns", "2")])
def test_episodes_are_filtered_by_how_they_failed(visit, tmp_path, symptom, row):
    good_call = Turn(text="zoom", calls=(ToolCall(name="zoom", reply="done"),))
    bad_call = Turn(text="zoom", calls=(ToolCall(error="not valid JSON"),))
    episodes = [
        played(good_call, Turn(text="red"), ending="done", row=0),
        played(bad_call, Turn(text="red"), ending="done", row=1),
        played(good_call, Turn(text="zoom"), ending="max_turns", row=2),
    ]
    with make_run(tmp_path) as records:
        records.step({"step": 1}, episodes, {})
    page = visit(tmp_path)
    choose(page, symptom=symptom)
    assert [heading.split()[-1] for heading in texts(page, "h3")] == [row]


def test_turns_and_successes_are_drawn_over_time(visit, tmp_path):
    with make_run(tmp_path) as records:
        for step in (1, 2):
            metrics = {"reward/d": 0, "turns/d": 6 / step, "success/d": step / 4, "out_of_turns/d": 0.2 / step}
            records.step({"step": step, **metrics}, [], {})
    page = visit(tmp_path)
    for title, value in (("Turns", "3"), ("Successes", "0.5"), ("Out of turns", "0.1")):
        figure = chart(page, title)
        figure.locator(".u-over").hover(position=spot(figure, 0.95))
        settle(page)
        assert legend(figure) == {"step": "2", "d": value}
