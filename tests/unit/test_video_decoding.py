"""Which frames are taken from a video, at what size, and that they are the right ones whatever the file is like."""

import io
import random
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from tests.support.clips import encoded_clip, number_of, numbered_frame
from vlrl.data.decoding import examine, read_frames
from vlrl.data.problems import BadRow
from vlrl.models.clips import ClipRule
from vlrl.processing.video import ClipSampler, VideoInfo

TOKEN_PIXELS = 28**2
QWEN = ClipRule(
    factor=28,
    frames_per_step=2,
    min_pixels=128 * TOKEN_PIXELS,
    max_pixels=768 * TOKEN_PIXELS,
    total_pixels=0.9 * 128_000 * TOKEN_PIXELS,
)


def shown(data, indices):
    frames = list(read_frames(io.BytesIO(data), indices))
    return [number_of(image) for image, _ in frames], [round(seconds, 2) for _, seconds in frames]


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp4", "libx264"),
        ("mp4", "libx265"),
        ("matroska", "libx264"),
        ("webm", "libvpx-vp9"),
        ("mov", "mjpeg"),
        ("avi", "libx264"),
        ("mpegts", "libx264"),
        ("flv", "libx264"),
        ("h264", "libx264"),
    ],
)
def test_each_format_gives_the_frames_that_are_asked_for(container, codec):
    data = encoded_clip(50, 25, container, codec)
    timeline, size = examine(io.BytesIO(data))
    assert (len(timeline.seconds), timeline.fps, size) == (50, 25, (64, 48))
    indices = [0, 1, 7, 7, 23, 24, 49]
    assert shown(data, indices) == (indices, [index / 25 for index in indices])


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_times_count_from_the_first_frame(container):
    data = encoded_clip(container=container, milliseconds=range(8000, 10000, 100))
    assert examine(io.BytesIO(data))[0].fps == pytest.approx(10)
    assert shown(data, [0, 10, 19]) == ([0, 10, 19], [0, 1, 1.9])


def test_joined_recordings_whose_clocks_restart_play_one_after_the_other():
    data = 2 * encoded_clip(30, container="mpegts")
    assert shown(data, [0, 29, 31, 59]) == ([0, 29, 1, 29], [0, 2.9, 3.1, 5.9])


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_varying_rate_is_sampled_by_time(container):
    milliseconds = [*range(0, 1000, 50), *range(1000, 6001, 1000)]
    data = encoded_clip(container=container, milliseconds=milliseconds)
    timeline, _ = examine(io.BytesIO(data))
    indices = [0, 2, 5, 13, 25]
    on_screen = [np.searchsorted(milliseconds, 1000 * index / timeline.fps + 0.01) - 1 for index in indices]
    assert shown(data, indices)[0] == on_screen
    assert on_screen[-1] == 25


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_rotated_video_comes_out_upright(degrees):
    data = encoded_clip(rotation=degrees)
    expected = np.rot90(numbered_frame(9), degrees // 90)
    ((image, _),) = read_frames(io.BytesIO(data), [9])
    assert examine(io.BytesIO(data))[1] == image.size == expected.shape[1::-1]
    assert np.abs(np.asarray(image, float) - expected).mean() < 6


def test_a_gif_is_a_video_with_its_own_times():
    first, *later = [Image.fromarray(numbered_frame(number)) for number in range(4)]
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=later, duration=200)
    assert shown(file.getvalue(), [1, 3]) == ([1, 3], [0.2, 0.6])


def test_memory_does_not_grow_with_a_videos_length():
    data = encoded_clip(2000, codec="mpeg4")
    tracemalloc.start()
    examine(io.BytesIO(data))
    assert shown(data, [0, 1999])[0] == [0, 1999 % 64]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100 * numbered_frame(0).nbytes


def first_half(avi):
    """The cut falls between two frames, so that what is left decodes without an error."""
    return avi[: avi.index(b"00dc", len(avi) // 2)]


def scrambled(data):
    middle = len(data) // 3
    return data[:middle] + random.Random(0).randbytes(300) + data[middle + 300 :]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: b"", "is an empty file"),
        (lambda: b"not a video" * 100, "is not a video"),
        (lambda: encoded_clip(200)[:3000], "is damaged"),
        (lambda: encoded_clip(200, container="matroska")[:4000], "cut short"),
        (lambda: first_half(encoded_clip(200, container="avi", codec="mpeg4")), "cut short"),
        (lambda: scrambled(encoded_clip(200)), "is damaged"),
        (lambda: b"ffconcat version 1.0\nfile other.mp4\n", "is not a video"),
    ],
)
def test_a_file_that_is_not_a_whole_video_is_refused(make, problem):
    with pytest.raises(BadRow, match=problem):
        examine(io.BytesIO(make()))


def test_frames_and_sizes_are_those_of_qwen_vl_utils(monkeypatch):
    import torch
    from qwen_vl_utils import vision_process as qwen

    def read(given):
        first, last, total = qwen.calculate_video_frame_range(given, video.frame_count, video.fps)
        count = qwen.smart_nframes(given, total, video.fps)
        indices = torch.linspace(first, last, count, dtype=torch.float64).round().long().tolist()
        return torch.empty(count, 3, *video.size[::-1], device="meta"), (indices, total), None

    monkeypatch.setattr(qwen, "get_video_reader_backend", lambda: "decord")
    monkeypatch.setitem(qwen.VIDEO_READER_BACKENDS, "decord", read)
    monkeypatch.setattr(qwen.transforms.functional, "resize", lambda _, size, **__: torch.tensor(size[::-1]))
    chance = random.Random(0)
    choices = [{}, {"fps": 0.7}, {"nframes": 7}, {"max_frames": 17}, {"min_frames": 9}, {"max_pixels": 150_000}]
    choices += [{"video_start": 0.2, "video_end": 9.0}, {"total_pixels": 2e6}, {"min_pixels": 3136}]
    for _ in range(300):
        size = chance.randint(60, 2000), chance.randint(60, 2000)
        frame_count = chance.choice([chance.randint(20, 400), chance.randint(400, 40_000)])
        video = VideoInfo(size, frame_count, chance.choice([10, 25, 30000 / 1001]), chance.choice(choices))
        size, (indices, total) = qwen.fetch_video({"video": "", **video.settings}, return_video_metadata=True)
        shape = ClipSampler(video, QWEN, {}).shape()
        assert (shape.size, shape.timing.source_frame_count) == (tuple(size.tolist()), total), video
        assert list(shape.timing.indices) == indices


@pytest.mark.parametrize(
    ("settings", "token_cap", "frame_count", "size"),
    [
        ({}, 0, 120, (1008, 560)),
        ({}, 12_000, 120, (504, 280)),
        ({}, 1200, 20, (420, 224)),
        ({}, 60, 4, (196, 112)),
        ({"max_frames": 40}, 1200, 40, (280, 140)),
        ({"max_pixels": 200_000}, 1200, 10, (588, 308)),
        ({"max_frames": 40, "max_pixels": 200_000}, 1200, 40, (588, 308)),
    ],
)
def test_fitting_lowers_only_what_the_settings_leave_open(settings, token_cap, frame_count, size):
    shape = ClipSampler(VideoInfo((1920, 1080), 1800, 30), QWEN, settings).shape(token_cap)
    assert (shape.frame_count, shape.size) == (frame_count, size)
    assert (shape.timing.indices[0], shape.timing.indices[-1]) == (0, 1799)


def test_a_span_of_one_frame_repeats_it_and_shows_no_later_one():
    video = VideoInfo(size=(56, 56), frame_count=50, fps=10, settings={"video_start": 1.0, "video_end": 1.05})
    sampler = ClipSampler(video, ClipRule(frames_per_step=2, max_pixels=56 * 56), {})
    assert sampler.shape().timing.indices == (10, 10)
