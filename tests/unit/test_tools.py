"""Tools: their schemas, the calls that a model writes, and what comes back from their workers."""

import asyncio
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image
from transformers.utils import get_json_schema

from tests.support import tools
from tests.support.scored import group, make_config, outcome
from tests.support.tools import call
from vlrl import Sample, ToolContext, UserError
from vlrl.data.images import ImageRef, load_images
from vlrl.models.pixels import PixelRule
from vlrl.rewards import Router, check_rewards
from vlrl.rollout.tools.signature import Signature
from vlrl.rollout.tools.syntax import written_calls
from vlrl.rollout.tools.tool import Tool, ToolRequest, tool_schemas
from vlrl.rollout.tools.toolbox import Toolbox
from vlrl.types import Media, ToolCall, Turn

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (448, 5600, 3), np.uint8))
PIXELS = PixelRule(factor=28, min_pixels=28 * 28, max_pixels=10**6)


def domains(*listed, rewards=("format",), **fields):
    return make_config(domains={"d": {"rewards": list(rewards), "tools": list(listed), **fields}}).domains


@pytest.fixture(scope="module")
def box():
    listed = ["zoom", {"type": f"{tools.__file__}:measure", "unit": "mm"}]
    listed += [f"tests.support.tools:{name}" for name in ("act", "wait_for")]
    toolbox = Toolbox(domains(*listed, workers=1, concurrency=4, timeout_seconds=1.5), {"d": PIXELS}, "pixels")
    toolbox.workers.wait_ready()
    yield toolbox
    toolbox.workers.close()


@pytest.fixture(scope="module")
def prompt(tmp_path_factory):
    """The model sees the photo at a quarter of its size."""
    path = tmp_path_factory.mktemp("photo") / "photo.bmp"
    PHOTO.save(path)
    seen = group(outcome(0), domain="d", media=(Media.of_image(PHOTO.resize((1400, 112)), PHOTO.size),)).prompt
    return replace(seen, load_images=partial(load_images, [ImageRef(str(path))]))


@pytest.fixture
def run(box, prompt):
    return lambda text, max_images=2: asyncio.run(box.run(prompt, written_calls(text), max_images, 1000))


def test_a_schema_is_that_of_transformers_without_the_context_and_the_options():
    def plain(city: str, days: int | None = None, unit: str = "C"):
        """Give the weather.

        Args:
            city: Where.
            days: How far ahead.
            unit: Of the temperature. (choices: ["C", "F"])
        """

    def dressed(ctx: "ToolContext", city: str, key, days: int | None = None, unit: str = "C") -> Image.Image: ...

    dressed.__doc__ = plain.__doc__
    assert Signature(dressed, {"key": "secret"}).schema("plain") == get_json_schema(plain)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("def f(x: int): ...", {}, "needs a docstring"),
        ("def f(x): 'Doc.'", {}, "parameter x needs a type annotation"),
        ("def f(unit: str): 'Doc.'", {"units": 1}, "no parameter units.*unit"),
        ("def g(): 'Doc.'", {}, "does not define f"),
        ("f = 3", {}, "should be a function"),
        ("import not_installed\nf = 3", {}, "(?s)mine.py.*No module named 'not_installed'"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_refused_by_its_key(tmp_path, source, options, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message) as refusal:
        tool_schemas("d", domains({"type": f"{tmp_path}/mine.py:f", **options})["d"])
    assert str(refusal.value).startswith("domains.d.tools.0")


def test_zoom_crops_the_original_where_the_model_pointed(run):
    for name in ("zoom", "image_zoom_in_tool"):
        ((done, (crop,)),) = run(call(name, bbox_2d=[1386, -5, 2000, 28.0], label="the corner"))
        assert (done.error, done.reply, done.image_count) == (None, "<image>", 1)
        assert np.array_equal(crop.frames[0], PHOTO.crop((5544, 0, 5600, 112)))
    on_grid = ToolContext(original_sizes=((200, 100),), resized_sizes=((56, 28),), box_frame="grid_1000")
    assert on_grid.to_original([100, 500, 1200, 750]) == (20, 50, 200, 75)


def test_each_syntax_gives_the_same_call(run):
    tags = "<function=measure>\n<parameter=bbox_2d>\n[0, 0, 9, 5]\n</parameter>\n<parameter=side>\nheight\n</parameter>"
    nested = '{"name": "measure", "arguments": "{\\"bbox_2d\\": [0, 0, 9, 5], \\"side\\": \\"height\\"}"}'
    text = call("measure", bbox_2d=["0", 0, 9.0, 5], side="height")
    text += f"<tool_call>\n{tags}\n</function>\n</tool_call> and <tool_call>{nested}</tool_call>"
    assert [done.reply for done, _ in run(text)] == ["20 mm"] * 3
    assert run("<tool_call><function=act><parameter=how>12</parameter></function></tool_call>")[0][0].reply == "12"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<tool_call>{'name': 'zoom'}</tool_call>", "not valid JSON"),
        ("<tool_call>" + "[" * 10**5 + "</tool_call>", "not valid JSON"),
        ('<tool_call>{"name": "zoom", "arguments": {"bbox_2d": [NaN, 0, 1, 1]}}</tool_call>', "not valid JSON"),
        ('<tool_call>{"name": "zoom", "arguments": {"bbox_2d": [0, 0, 1e999, 9]}}</tool_call>', "JSON|four numbers"),
        ('<tool_call>{"name": "zoom"}', "no closing tag"),
        ("<tool_call>[1]</tool_call>", "a call should be"),
        ('<tool_call>{"name": ["zoom"]}</tool_call>', "a call should be"),
        (call("pan"), "the tools are: zoom, measure, act, wait_for"),
        (call("zoom"), "missing argument bbox_2d"),
        (call("zoom", bbox_2d="left"), "bad argument bbox_2d"),
        (call("zoom", bbox_2d=[0, 0, 10**400, 9]), "bbox_2d|four numbers"),
        (call("zoom", bbox_2d=[1, 2, 3]), "four numbers"),
        (call("zoom", bbox_2d=[50, 50, 10, 10]), "x1 < x2"),
        (call("zoom", bbox_2d=[2000, 0, 3000, 50]), "inside the image of 1400 x 112"),
        (call("zoom", bbox_2d=[0, 0, 7.5, 50]), "too small"),
        (call("zoom", bbox_2d=[0, 0, 1400, 10]), "too narrow"),
        (call("measure", bbox_2d=[0, 0, 9, 9], unit="km"), "unknown argument unit"),
        (call("measure", bbox_2d=[0, 0, 9, 9], context=1), "unknown argument context"),
        (call("measure", bbox_2d=[0, 0, 9, 9], side="top"), "one of"),
        (call("act", how="many"), "no more images"),
        (call("act", how="empty image"), "empty"),
    ],
    ids=lambda value: value[:60],
)
def test_a_bad_call_gets_its_error_as_the_reply(run, text, message):
    ((done, parts),) = run(text)
    assert re.search(message, done.error)
    assert not done.tool_failed
    assert parts == [done.reply] == [f"Error: {done.error}"]


def test_only_some_calls_are_run(run):
    zoom = call("zoom", bbox_2d=[0, 0, 50, 50])
    assert not run(f"<think>{zoom}</think>No.")
    assert not run(f"{zoom}<answer>3</answer>")
    assert len(run(f"<think>then <answer>3</answer></think>{zoom}")) == 1
    done = [call for call, _ in run(zoom * 1000)]
    assert [call.image_count for call in done] == [1, 1] + [0] * 7
    assert "first 8 calls" in done[-1].error


def test_a_tool_may_return_text_images_or_data(run):
    ((done, (before, image, after)),) = run(call("act", how="both"))
    assert (before, after, done.reply) == ("before", "after", "before<image>after")
    assert image.size == (56, 28)
    assert image.frames.min() == 255
    assert [run(call("act", how=how))[0][0].reply for how in ("data", "surrogate")] == ['{"sizes": [1, 2]}', "?"]
    assert len(run(call("act", how="long"))[0][0].reply) < 50_000
    run(call("act", how="spoil"))
    assert run(call("zoom", bbox_2d=[0, 0, 14, 14]))[0][1][0].frames.any()


def test_texts_do_not_run_together_and_pixels_are_not_shown_as_numbers():
    def result(returned):
        return Tool("mine.py:f", "f", {}).result(None, ToolRequest({}, ToolContext(), b"", PIXELS, 2, 999), returned)

    assert "".join(result(["12", "34", 5]).parts) == "12\n34\n5"
    assert result(np.array([[1, 2], [3, 4]])).parts == ("[[1, 2], [3, 4]]",)
    crop = np.asarray(PHOTO)[:40, :40]
    assert all("fromarray" in result(returned) for returned in (crop, [crop[..., 0]], ["Here:", crop]))


@pytest.mark.parametrize(
    ("how", "message"),
    [("raise", "ZeroDivisionError"), ("object", "a tool returns text"), ("exit", "status 3"), ("hang", "timed out")],
)
def test_a_tool_that_fails_is_told_apart_and_the_next_call_works(run, how, message):
    (failed, shown), (following, _) = run(call("act", how=how) + call("act", how="fine"))
    assert failed.tool_failed
    assert message in failed.error
    assert shown == ["Error: the tool failed"]
    assert following.reply == "fine"


def test_an_async_tool_that_waits_holds_up_no_other_call(box, prompt, tmp_path):
    async def both():
        slow = asyncio.create_task(box.run(prompt, written_calls(call("wait_for", path=f"{tmp_path}/go")), 0, 99))
        await asyncio.sleep(0.05)
        await box.run(prompt, written_calls(call("wait_for", path=str(tmp_path))), 0, 99)
        (tmp_path / "go").touch()
        return await slow

    assert asyncio.run(both())[0][0].reply == "there"


def test_tool_use_pays_only_for_a_call_that_worked_before_a_correct_answer():
    def sample(answer, *calls):
        return Sample(response=answer, ground_truth="2", turns=(Turn(text="", calls=calls), Turn(text=answer)))

    worked = ToolCall(name="zoom")
    failed = ToolCall(name="zoom", error="too small")
    samples = [sample("2", failed, worked), sample("3", worked), sample("2", failed)]
    samples.append(sample("<tool_response><image></tool_response><answer>2</answer>"))
    with Router(domains(rewards=[{"type": "tool_use", "weight": 1.5}, "text"], workers=0)) as router:
        outcomes = router.submit("d", samples).result()
    assert [(outcome.reward, outcome.correct) for outcome in outcomes] == [
        (2.5, True),
        (0, False),
        (1, True),
        (1, True),
    ]
    with pytest.raises(UserError, match="needs a reward that judges the answer"):
        check_rewards(make_config(domains={"d": {"rewards": ["format", "tool_use"]}}))
