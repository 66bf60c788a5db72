"""The quick start for video: a square moves one of four ways.

It starts anywhere, and when it leaves the picture it comes back on the other side. So every frame is as likely under
one direction as under any other, and only their order tells the answer.
"""

import io
import random
from collections.abc import Sequence

from PIL import Image

from vlrl.demo.scenes import GREY, HALF
from vlrl.demo.task import DrawnData, Example, Task

DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
_CELLS_PER_SIDE = 3
_CELL_PIXELS = 28
_SQUARE_PIXELS = 26
_FRAME_COUNT = 4
_FPS = 2
_QUESTION = "Which way does the square move?"
_MESSAGES = [{"role": "user", "content": f"<video>{_QUESTION}"}]


def draw_frames(direction: str, chance: random.Random) -> list[Image.Image]:
    side = _CELLS_PER_SIDE * _CELL_PIXELS
    column = chance.randrange(_CELLS_PER_SIDE)
    row = chance.randrange(_CELLS_PER_SIDE)
    colour = tuple(chance.randint(215, 255) for _ in range(3))
    right, down = DIRECTIONS[direction]
    frames = []
    for _ in range(_FRAME_COUNT):
        left = column * _CELL_PIXELS + chance.randint(0, _CELL_PIXELS - _SQUARE_PIXELS)
        top = row * _CELL_PIXELS + chance.randint(0, _CELL_PIXELS - _SQUARE_PIXELS)
        frame = Image.new("RGB", (side, side), GREY)
        frame.paste(colour, (left, top, left + _SQUARE_PIXELS, top + _SQUARE_PIXELS))
        frames.append(frame)
        column = (column + right) % _CELLS_PER_SIDE
        row = (row + down) % _CELLS_PER_SIDE
    return frames


def _as_mp4(frames: Sequence[Image.Image]) -> bytes:
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=_FPS)
        stream.width, stream.height = frames[0].size
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return file.getvalue()


def _draw(tag: str, chance: random.Random) -> Example:
    direction = chance.choice(list(DIRECTIONS))
    return Example(tag, _MESSAGES, [], direction, videos=[_as_mp4(draw_frames(direction, chance))])


def _demonstrate(chance: random.Random) -> list[Example]:
    """One clip with each of the answers, so that the model learns only how an answer is written."""
    clip = _as_mp4(draw_frames(chance.choice(list(DIRECTIONS)), chance))
    return [Example("video", _MESSAGES, [], response=direction, videos=[clip]) for direction in DIRECTIONS]


VIDEO = Task(
    words=[*DIRECTIONS, _QUESTION, "user\n", "assistant\n"],
    write_data=DrawnData({"train": {"video": 600}, "test": {"video": 200}}, _draw),
    demonstrate=_demonstrate,
    warm_start_data={"video": {"max_pixels": HALF * HALF}},
    freeze_vision=True,
    settings=f"""\
  video: {{fps: {_FPS}, max_pixels: {HALF * HALF}}}
  max_prompt_tokens: 256
domains:
  video:
    rewards: [{{type: text}}]
    workers: 1
rollout:
  prompts_per_step: 32
  completions_per_prompt: 8
  max_completion_tokens: 3
grpo:
  kl_coef: 0.02
  aggregation: token_mean
train:
  steps: 200
  learning_rate: 2.0e-3
  schedule: linear
  warmup_steps: 10
  betas: [0.9, 0.99]
  compile: false
eval:
  every_steps: 50
  blind: true
tracking:
  rollout_groups_per_step: 1
""",
)
