"""The one place where a video is decoded, by PyAV. Only the frames that are asked for are kept."""

from __future__ import annotations

import bisect
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlrl.data.images import MAX_IMAGE_PIXELS
from vlrl.data.problems import BadRow
from vlrl.errors import require_extra
from vlrl.models.pixels import as_rgb
from vlrl.types import Size
from vlrl.workers.jobs import reporting

# The containers are named because FFmpeg would also follow a playlist to other files and to the network.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,ogg,gif,apng,ivf,yuv4mpegpipe,mxf,nut,h264,hevc,m4v"
_INDEXED_CONTAINERS = ("mov", "matroska")  # These give each frame its time, and can seek to one exactly.
_MAX_MISSING_SECONDS = 0.5  # A file whose contents end this much earlier than its header says was cut short.
_MAX_REORDERED_SECONDS = 0.5  # Some containers, such as AVI, hand their times to nearby frames out of order.
_UNKNOWN_AVI_BYTES = 0xFFFFFFFF  # An AVI file that was written to a pipe states this size.


@dataclass(frozen=True)
class Timeline:
    """When each frame of a video appears."""

    seconds: NDArray[np.float64]
    """These count from the first frame, whatever time the file gives that."""
    fps: float
    """The average rate."""

    @classmethod
    def of(cls, stamps: Sequence[int | None], stream: Any) -> Timeline:
        """`stamps` are the frames' times in the stream's own unit. A bare stream of frames has none."""
        if not stamps:
            raise BadRow("has no frames")
        stated_fps = float(stream.average_rate or stream.guessed_rate or 25)
        evenly = np.arange(len(stamps)) / stated_fps
        if None in stamps or len(set(stamps)) == 1:
            return cls(evenly, stated_fps)
        ordered = np.sort(np.array(stamps))
        seconds = (ordered - ordered[0]) * float(stream.time_base)
        if np.abs(seconds - evenly).max() < 0.5 / stated_fps:  # The stated rate is free of the times' rounding.
            return cls(seconds, stated_fps)
        return cls(seconds, (len(seconds) - 1) / float(seconds[-1]))

    @classmethod
    def of_decoded(cls, stamps: Sequence[Any], stream: Any) -> Timeline:
        """Decoded frames come in order, so times that jump back belong to recordings that were joined."""
        if stamps and None not in stamps:
            step_back_seconds = -np.diff(stamps).min(initial=0) * float(stream.time_base)
            if step_back_seconds > _MAX_REORDERED_SECONDS:
                return cls.of([None] * len(stamps), stream)
        return cls.of(stamps, stream)

    def on_screen(self, indices: Sequence[int]) -> list[int]:
        """The frame that is on screen at the time of each index, which is the index over the average rate."""
        count = len(self.seconds)
        is_steady = np.abs(self.seconds * self.fps - np.arange(count)).max() < 0.5
        if is_steady:
            return [min(index, count - 1) for index in indices]
        wanted_seconds = np.array(indices) / self.fps + 1e-6
        return (np.searchsorted(self.seconds, wanted_seconds, side="right") - 1).tolist()


def examine(file: BinaryIO) -> tuple[Timeline, Size]:
    """Decode all of a video, so that damage anywhere in it is found. Returns its timeline and its upright size."""
    with _opened(file) as stream:
        stamps: list[Any] = []
        size = (0, 0)
        for frame in reporting(stream.container.decode(stream)):
            if frame.is_corrupt:
                raise BadRow(f"is damaged at frame {len(stamps)}")
            if not stamps:
                size = _upright(frame, _turns(frame)).size
            stamps.append(frame.pts)
        timeline = Timeline.of_decoded(stamps, stream)
    _require_whole_avi(file)
    packets = _Packets.of(file)
    if not packets:
        return timeline, size
    if packets.stamps[-1] > max(stamps):
        raise BadRow("is damaged at its last frames")
    return packets.timeline, size  # `read_frames` goes by the packets of such a file, so the check must too.


def read_frames(file: BinaryIO, indices: Sequence[int]) -> Iterator[tuple[Image.Image, float]]:
    """Yield the upright frame for each of these rising indices, and the second at which it appears."""
    packets = _Packets.of(file)
    timeline = packets.timeline if packets else _decoded_timeline(file)
    numbers = timeline.on_screen(indices)
    with _opened(file) as stream:
        distinct = sorted(set(numbers))
        frames = _seek_frames(stream, distinct, packets) if packets else _count_frames(stream, distinct)
        turns = None
        for number in distinct:
            frame = next(frames, None)
            if frame is None:
                raise BadRow(f"is damaged at frame {number}")
            if turns is None:
                turns = _turns(frame)
            image = _upright(frame, turns)
            for _ in range(numbers.count(number)):
                yield image, float(timeline.seconds[number])


def _decoded_timeline(file: BinaryIO) -> Timeline:
    with _opened(file) as stream:
        stamps = [frame.pts for frame in reporting(stream.container.decode(stream))]
        return Timeline.of_decoded(stamps, stream)


def _require_whole_avi(file: BinaryIO) -> None:
    """FFmpeg takes a cut AVI file for a shorter video, but the file's header still states its size."""
    file.seek(0)
    header = file.read(12)
    if not header.startswith(b"RIFF"):
        return
    stated_bytes = int.from_bytes(header[4:8], "little")
    actual_bytes = file.seek(0, io.SEEK_END)
    if actual_bytes < stated_bytes < _UNKNOWN_AVI_BYTES:
        raise BadRow(f"was cut short: it has {actual_bytes:,} of its {stated_bytes:,} bytes")


@dataclass(frozen=True)
class _Packets:
    """The times of a video's frames and of its key frames, in order. Finding them needs no decoding."""

    stamps: list[int]
    key_stamps: list[int]
    timeline: Timeline

    @classmethod
    def of(cls, file: BinaryIO) -> _Packets | None:
        """Read the file's packets. The result is None if they do not give every frame's time."""
        with _opened(file) as stream:
            if not stream.container.format.name.startswith(_INDEXED_CONTAINERS):
                return None
            stamps = []
            key_stamps = []
            end_seconds = 0.0
            for packet in reporting(stream.container.demux()):
                is_video = packet.stream.index == stream.index
                if packet.pts is None:
                    if is_video and packet.size:
                        return None
                    continue
                end_seconds = max(end_seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if is_video and packet.is_corrupt:
                    raise BadRow("is damaged, or was cut short")
                if is_video and packet.is_keyframe:
                    key_stamps.append(packet.pts)
                # A trimmed video keeps some frames only so that others can be decoded.
                if is_video and not packet.is_discard:
                    stamps.append(packet.pts)
            timeline = Timeline.of(stamps, stream)
            _require_stated_length(stream, timeline, end_seconds)
            return cls(sorted(stamps), sorted(key_stamps), timeline)


def _require_stated_length(stream: Any, timeline: Timeline, end_seconds: float) -> None:
    """Matroska states only the whole file's length, so `end_seconds` is where the last of all its streams ends."""
    stated_seconds = (stream.container.duration or 0) / 1e6
    if stream.duration:
        stated_seconds = min(stated_seconds, float(stream.duration * stream.time_base))
    # The last frame may not say how long it lasts, so it is allowed as long as the longest of the others.
    allowed_seconds = np.diff(timeline.seconds).max(initial=_MAX_MISSING_SECONDS)
    if end_seconds + allowed_seconds < stated_seconds:
        raise BadRow(f"was cut short: it ends after {end_seconds:.1f} of its {stated_seconds:.1f} s")


def _seek_frames(stream: Any, numbers: Sequence[int], packets: _Packets) -> Iterator[Any]:
    """Jump to the last key frame before each wanted frame, unless decoding is already past it."""
    container = stream.container
    frames = reporting(container.decode(stream))
    frame = None
    for number in numbers:
        wanted = packets.stamps[number]
        keys_before = bisect.bisect_right(packets.key_stamps, wanted)
        reached = frame.pts if frame else packets.stamps[0]
        if keys_before and packets.key_stamps[keys_before - 1] > reached:
            container.seek(packets.key_stamps[keys_before - 1], stream=stream)
            frames = reporting(container.decode(stream))
        if frame is None or frame.pts < wanted:
            frame = next((later for later in frames if later.pts >= wanted), None)
        yield frame


def _count_frames(stream: Any, numbers: Sequence[int]) -> Iterator[Any]:
    wanted = set(numbers)
    for number, frame in enumerate(reporting(stream.container.decode(stream))):
        if number in wanted:
            yield frame


def _turns(frame: Any) -> list[Image.Transpose]:
    """What makes a frame upright. A phone stores its pixels sideways, with a matrix that rotates or mirrors them."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return []
    matrix = np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2, :2]
    turns = []
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        turns.append(Image.Transpose.TRANSPOSE)
        matrix = matrix[::-1]
    if matrix[0, 0] < 0:
        turns.append(Image.Transpose.FLIP_LEFT_RIGHT)
    if matrix[1, 1] < 0:
        turns.append(Image.Transpose.FLIP_TOP_BOTTOM)
    return turns


def _upright(frame: Any, turns: Sequence[Image.Transpose]) -> Image.Image:
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    image = as_rgb(Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24")))
    for turn in turns:
        image = image.transpose(turn)
    return image


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Any]:
    """The file's video stream, from its start. Whatever FFmpeg objects to becomes a BadRow."""
    require_extra("av", "video", "reading a video")
    import av

    file.seek(0)
    if not file.read(1):
        raise BadRow("is an empty file")
    file.seek(0)
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    try:
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            # A song's cover picture is a video stream too.
            streams = [one for one in container.streams.video if not one.disposition & one.disposition.attached_pic]
            if not streams:
                raise BadRow("has no video stream")
            stream = streams[0]
            if stream.codec_context is None:
                raise BadRow("has a codec that PyAV cannot decode; encode it again as H.264")
            if stream.width * stream.height > MAX_IMAGE_PIXELS:
                raise BadRow(f"has more than the limit of {MAX_IMAGE_PIXELS:,} pixels in a frame; scale it down")
            stream.codec_context.thread_count = 1  # The data workers use the cores already.
            yield stream
    except (av.FFmpegError, OSError) as error:
        raise BadRow(f"is damaged, or is not a video: {error.strerror or error}") from error
