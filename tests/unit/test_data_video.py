"""Rows with clips, in the layouts that people have, from the file to the prompt."""

import base64
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.support.clips import encoded_clip, number_of, numbered_frame
from tests.support.data import all_prompts, check, encoded, make_config, messages_by_row, write_jsonl, write_parquet
from vlrl.config.sections.data import Columns
from vlrl.data.check.rows import inspect_rows
from vlrl.data.rows import parse_row
from vlrl.engines.endpoint import chat_messages
from vlrl.evaluation.blind import blinded_batches, choose_donors
from vlrl.runs.migrations import read_versioned, with_earlier_defaults
from vlrl.runs.settings import EARLIER_DEFAULTS_KEY
from vlrl.runs.thumbnails import Thumbnails

SMALL = {"max_pixels": 56 * 56}


def user(content):
    return [{"role": "user", "content": content}]


def numbers(clip):
    return [number_of(frame) for frame in clip.frames]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    (folder / "a.mp4").write_bytes(encoded_clip(31))
    (folder / "long.mp4").write_bytes(encoded_clip(600))
    (folder / "broken.mp4").write_bytes(encoded_clip(31)[:900])
    for number in range(3):
        (folder / f"{number}.png").write_bytes(encoded(Image.fromarray(numbered_frame(number))))
    return folder


A_FRAMES = [0, 6, 12, 18, 24, 30]
LAYOUTS = {
    "verl": ({"prompt": user("<video>Why?"), "videos": [{"video": "a.mp4", "nframes": 4}]}, [0, 10, 20, 30]),
    "verl's frames": ({"prompt": user("<video>Why?"), "videos": [["0.png", "1.png", "2.png"]]}, [0, 1, 2, 2]),
    "ms-swift": ({"messages": user("<video>Why?"), "videos": ["a.mp4"]}, A_FRAMES),
    "EasyR1": ({"problem": "<video>Why?", "videos": ["a.mp4"]}, A_FRAMES),
    "Video-R1": ({"problem": "Why?", "path": "./a.mp4", "data_type": "video"}, A_FRAMES),
    "no mark": ({"question": "Why?", "video": "a.mp4", "video_id": "a"}, A_FRAMES),
    "plain frames": ({"question": "Why?", "video": ["0.png", "1.png"]}, [0, 1]),
    "part": (
        {"messages": user([{"type": "video", "video": "a.mp4", "video_start": 1, "video_end": 1.6}, "Why?"])},
        [10, 12, 14, 16],
    ),
    "base64": ({"question": "Why?", "video": base64.b64encode(encoded_clip(31)).decode()}, A_FRAMES),
}
OTHER_ROWS = [
    {"question": "<video>or<image>or<video>?", "videos": ["a.mp4", ["2.png", "0.png"]], "images": ["1.png"]},
    {"problem": "Why?", "path": "1.png", "data_type": "image"},
    {"question": "What does the <video> tag do?"},
    {"question": "<video>Why?", "videos": ["broken.mp4"]},
    {"question": "<video>Why?", "videos": ["absent.mp4"]},
    {"question": "<video><video>Why?", "videos": ["a.mp4"]},
    {"question": "Why?", "videos": [{"video": "a.mp4", "fps": -1}]},
    {"question": "Why?", "videos": [{"video": "a.mp4", "video_start": 60}]},
]


@pytest.fixture(scope="module")
def checked(folder, tiny_vl):
    rows = write_jsonl(folder / "rows.jsonl", [row for row, _ in LAYOUTS.values()] + OTHER_ROWS)
    embedded = [{"question": "Why?", "video": {"bytes": encoded_clip(31), "path": "gone.mp4"}}]
    files = [rows, write_parquet(folder / "embedded.parquet", embedded)]
    with check(tiny_vl, files, video=SMALL, on_bad_row="skip") as result:
        assert result.refusal is None
        yield result, all_prompts(result)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_clip(checked, layout):
    prompt = checked[1][list(LAYOUTS).index(layout)]
    assert prompt.messages[0]["content"] == "<video>Why?"
    assert [numbers(clip) for clip in prompt.media] == [LAYOUTS[layout][1]]


def test_a_clips_bytes_are_read_and_stay_out_of_the_columns(checked):
    prompt = checked[1][-1]
    assert (numbers(prompt.media[0]), prompt.columns) == (A_FRAMES, {})


def test_clips_and_images_keep_the_order_of_their_marks(checked):
    mixed, image, text = checked[1][len(LAYOUTS) : -1]
    assert [(item.is_clip, numbers(item)) for item in mixed.media] == [(True, A_FRAMES), (False, [1]), (True, [2, 0])]
    assert [item.is_clip for item in image.media] == [False]
    assert text.media == ()


def test_a_bad_clip_is_named_with_its_row(checked):
    problems = messages_by_row(checked[0])
    expected = ["'broken.mp4') is damaged", "cannot be read", "2 <video> placeholders", "unusable fps", "lasts 3.1 s"]
    assert list(problems) == [len(LAYOUTS) + 3 + index for index in range(5)]
    for problem, part in zip(problems.values(), expected, strict=True):
        assert part in problem


def test_the_check_gives_each_clips_frames_and_tokens(checked):
    clips = checked[0].as_json()["files"][0]["clips"]
    assert clips[2] == {"row": 2, "seconds": 3.1, "frames": 6, "size": [56, 56], "tokens": 12}
    assert "11 train clips of 2/6/6 frames" in checked[0].table()


def test_a_reward_gets_the_frames_and_their_times(checked):
    (video,) = checked[1][0].load_videos()
    assert (numbers(video), video.seconds) == ([0, 10, 20, 30], pytest.approx([0, 1, 2, 3]))


def test_an_endpoint_gets_each_frame_after_its_time(checked):
    (message,) = chat_messages(checked[1][0])
    texts = [part.get("text", "frame") for part in message["content"]]
    assert texts == [text for second in range(4) for text in (f"<{second}.0 seconds>", "frame")] + ["Why?"]


def test_a_blind_row_keeps_its_tokens_and_gets_other_frames(checked):
    rows = checked[0].dataset("train")
    donors = choose_donors(rows, seed=0)
    (blinded,) = blinded_batches(rows, list(donors), donors, 100)
    assert len(blinded) == len(rows) - 1
    for prompt in blinded:
        assert [item.shape for item in prompt.media] == [item.shape for item in prompt.original.media]
    assert numbers(blinded[0].media[0]) != numbers(blinded[0].original.media[0])


def test_a_clip_is_saved_as_a_strip_of_its_frames(checked, tmp_path):
    (name,) = Thumbnails(tmp_path).save(checked[1][0], 600)
    strip = Image.open(tmp_path / "images" / name)
    shades = [strip.getpixel((103 * place + 90, 50))[0] / 4 for place in range(4)]
    assert shades == pytest.approx([0, 10, 20, 30], abs=1)


def test_a_long_clip_is_sampled_to_fit_unless_its_limits_are_set(folder, tiny_model):
    rows = [{"question": "Why?", "video": "long.mp4", "data_source": tag} for tag in ("open", "set")]
    domains = {name: {"tags": [name], "rewards": ["format"]} for name in ("open", "set")}
    domains["set"]["video"] = {"max_frames": 64, "max_pixels": 64 * 64}
    path = write_jsonl(folder / "long.jsonl", rows)
    with check(tiny_model("qwen3_vl"), [path], domains, max_prompt_tokens=600, on_overlong="skip") as result:
        (prompt,) = all_prompts(result)
        assert 450 < len(prompt.token_ids) <= 600
        assert prompt.media[0].timing.seconds[-1] == 59.9
        assert "from 64 frames of video" in messages_by_row(result)[1]


def test_smolvlm2_gets_its_processors_frames_or_fewer_to_fit(folder, tiny_model):
    path = write_jsonl(folder / "two.jsonl", [{"question": "Why?", "video": name} for name in ("a.mp4", "long.mp4")])
    with check(tiny_model("smolvlm"), [path], max_prompt_tokens=400) as result:
        short, long = all_prompts(result)
    assert numbers(short.media[0]) == [0, 15, 30]
    assert 370 < len(long.token_ids) <= 400


def test_sft_teaches_a_conversation_with_a_clip_in_a_later_turn(folder, tiny_vl):
    turns = [*user("<image>What?"), {"role": "assistant", "content": "Red"}, *user("<video>And now?")]
    row = {"messages": [*turns, {"role": "assistant", "content": "Grey"}], "images": ["0.png"], "videos": ["a.mp4"]}
    path = write_jsonl(folder / "chat.jsonl", [row])
    with check(tiny_vl, [path], top={"grpo": {"loss": {"type": "sft"}}}, video=SMALL) as result:
        (prompt,) = all_prompts(result)
    opening = prompt.demonstration.prompt
    (episode,) = prompt.demonstration.completions
    assert [item.is_clip for item in opening.media + episode.media] == [False, True]
    whole = [*opening.token_ids, *episode.token_ids]
    assert whole[: len(prompt.token_ids)] == prompt.token_ids.tolist()


def test_a_spreadsheet_may_name_its_clips(folder, tiny_vl):
    (folder / "table.csv").write_text("Question,Video Path,Answer\nWhy?,a.mp4,4\n")
    with check(tiny_vl, [folder / "table.csv"], video=SMALL) as result:
        assert numbers(all_prompts(result)[0].media[0]) == A_FRAMES


def test_a_held_out_clip_that_training_has_too_is_named(folder, tiny_vl):
    train = write_jsonl(folder / "trained.jsonl", [{"question": "Why?", "video": "a.mp4"}])
    rows = [{"question": "When?", "video": clip} for clip in (["0.png", "1.png"], "a.mp4")]
    held_out = write_jsonl(folder / "held_out.jsonl", rows)
    with check(tiny_vl, [train], splits=("train", "eval"), eval=[str(held_out)], video=SMALL) as result:
        assert any("1 row (1) with a duplicate" in warning for warning in result.as_json()["warnings"])


def test_a_missing_decoder_stops_even_a_run_that_skips_bad_rows(checked, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    rows = checked[0].dataset("train")
    video, frames = inspect_rows(rows._files[0].store, [0, 1], None, rows.loader.rules)
    assert 'pip install ".[video]"' in video.objections[0]
    assert (frames.objections, frames.problem) == ([], None)


def test_a_model_that_takes_no_video_refuses_the_row(folder, tiny_model):
    with check(tiny_model("idefics3"), [write_jsonl(folder / "one.jsonl", [LAYOUTS["ms-swift"][0]])]) as result:
        assert "one.jsonl, row 0: has a video, but the model takes none" in result.refusal


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"clip": "a.mp4"}, "columns: {videos: [clip]}"),
        ({"video": "a.mp4", "video_2": "b.mp4"}, "columns: {videos: [video_2]}"),
        ({"clip": "a.m2ts"}, "columns: {videos: [clip]}"),
        ({"video": "a.mp4", "video_start": 2}, "video_start is not applied"),
        ({"video": {"video": "a.mp4", "resized_height": 280}}, "resized_height is a setting"),
    ],
)
def test_what_is_not_shown_or_applied_is_objected_to(row, named):
    (objection,) = parse_row({"question": "Why?", **row}, Columns()).objections
    assert named in objection


def test_a_video_column_beside_an_image_may_be_only_a_name():
    row = parse_row({"question": "Why?", "image": "a.png", "video": "v_0012"}, Columns())
    assert (row.clips, row.objections, row.unused) == ([], {}, ["video"])


@pytest.mark.parametrize(("stored", "unused"), [("format-1", []), ("format-2", ["*"])])
@pytest.mark.parametrize("columns", [{"video": "a.mp4"}, {"path": "a.mp4", "data_type": "video"}])
def test_a_stored_run_that_passed_over_its_clips_goes_on_without_them(stored, unused, columns):
    state = Path(__file__).parents[1] / "stored" / stored / "run/checkpoints/step-000002/state.json"
    config = make_config("model", [{"path": "rows.jsonl", "columns": {"unused": unused}}])
    config = with_earlier_defaults(config, read_versioned(state)["settings"][EARLIER_DEFAULTS_KEY])
    row = parse_row({"question": "Why?", **columns}, config.data.train[0].columns)
    assert (row.clips, row.objections) == ([], {})
