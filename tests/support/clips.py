"""Small videos whose frames say which they are, and prompts with clips."""

import io
import re
from fractions import Fraction

import av
import numpy as np
import torch

from vlrl.training.work import Trajectory, Work
from vlrl.types import Media, Prompt, Timing, shapes_of

SHADE_STEP = 4


def numbered_frame(number, size=(64, 48)):
    """Its right half is the grey of its number, and its top left quarter is red."""
    width, height = size
    frame = np.zeros((height, width, 3), np.uint8)
    frame[:, width // 2 :] = SHADE_STEP * (number % 64)
    frame[: height // 2, : width // 2] = (255, 0, 0)
    return frame


def number_of(frame):
    frame = np.asarray(frame)
    return round(frame[:, -frame.shape[1] // 4 :].mean() / SHADE_STEP)


def encoded_clip(count=30, fps=10, container="mp4", codec="libx264", milliseconds=None, rotation=0, **options):
    """A video of numbered frames. `milliseconds` are their times, where these are not even."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=fps, options={"g": "8", "crf": "10", "x265-params": "log-level=0"})
        stream.width, stream.height = 64, 48
        stream.pix_fmt = {"mjpeg": "yuvj420p", "png": "rgb24"}.get(codec, "yuv420p")
        if milliseconds:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(len(milliseconds) if milliseconds else count):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number), format="rgb24")
            if milliseconds:
                frame.pts = milliseconds[number]
                frame.time_base = Fraction(1, 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def noise_clip(seed, size, frame_count, source_frame_count, source_fps):
    frames = np.random.default_rng(seed).integers(0, 256, (frame_count, size[1], size[0], 3), np.uint8)
    indices = np.linspace(0, source_frame_count - 1, frame_count).round().astype(int).tolist()
    timing = Timing(indices=tuple(indices), source_fps=source_fps, source_frame_count=source_frame_count)
    return Media(frames=frames, original_size=size, timing=timing)


def clip_prompts(prompt_format):
    """One clip, and two of different lengths with an image between them.

    The first clip's time outruns its rows and columns, and one of its steps falls on a whole position only just.
    """
    side = prompt_format.clip_rule.factor if prompt_format.clip_rule.factor > 1 else 32
    long = noise_clip(0, (3 * side, 2 * side), 12, 150, 30.0)
    short = noise_clip(1, (2 * side, 5 * side), 4, 47, 30000 / 1001)
    image = Media.of_image(noise_clip(2, (2 * side, 2 * side), 1, 1, 1).frames[0])
    rows = [("<video>What moves?", (long,)), ("A<video>B<image><video>?", (short, image, long))]
    prompts = []
    for row, (text, media) in enumerate(rows):
        messages = ({"role": "user", "content": text},)
        token_ids = prompt_format.encode(messages, shapes_of(media), {})
        prompts.append(
            Prompt(file="clips", row=row, tag="t", domain="d", token_ids=token_ids, media=media, messages=messages)
        )
    return prompts


def plain_inputs(processor, prompt, **video_options):
    """What the model's own processor makes of a prompt's message, frames and times."""
    (message,) = prompt.messages
    parts = []
    for piece in re.split("(<image>|<video>)", message["content"]):
        if piece in ("<image>", "<video>"):
            parts.append({"type": piece[1:-1]})
        elif piece:
            parts.append({"type": "text", "text": piece})
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    clips = [item for item in prompt.media if item.is_clip]
    metadata = [
        {
            "fps": clip.timing.source_fps,
            "total_num_frames": clip.timing.source_frame_count,
            "frames_indices": list(clip.timing.indices),
            "duration": clip.timing.source_frame_count / clip.timing.source_fps,
        }
        for clip in clips
    ]
    images = [item.frames[0] for item in prompt.media if not item.is_clip]
    inputs = processor(
        text=[text],
        images=images or None,
        videos=[clip.frames for clip in clips],
        video_metadata=metadata,
        do_sample_frames=False,
        return_tensors="pt",
        **video_options,
    )
    return {name: value for name, value in inputs.items() if name != "video_metadata"}


def plain_logprobs(model, inputs, token_ids, barred, temperature=1.0):
    """The log-probs of a completion after these inputs, from one pass of plain transformers."""
    completion = torch.tensor(np.array([token_ids]), dtype=torch.long)
    inputs = dict(inputs, input_ids=torch.cat([inputs["input_ids"], completion], 1))
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(token_ids)))
    logits = model(**inputs).logits[0, -len(token_ids) - 1 : -1] / temperature
    logits = logits.index_fill(1, torch.tensor(barred, dtype=torch.long), -torch.inf)
    return logits.log_softmax(-1).gather(1, completion.T)[:, 0]


def as_work(groups):
    return [
        Work(group.prompt, tuple(Trajectory((group.slot, i), c, 1.0, 1.0) for i, c in enumerate(group.completions)))
        for group in groups
    ]


def gap_to_trainer(backend, groups):
    """The largest difference between the engine's log-probs and the trainer's."""
    work = as_work(groups)
    logprobs = backend.logprobs(work)
    trajectories = [trajectory for group in work for trajectory in group.trajectories]
    return max(np.abs(logprobs[each.key][0] - each.completion.logprobs).max() for each in trajectories)
