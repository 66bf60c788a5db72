"""The quick start for tools: some of four tiles are painted, with stripes too fine to see without zooming."""

import random
from collections.abc import Collection

import numpy as np
from PIL import Image

from vlrl.demo.scenes import HALF, SIDE
from vlrl.demo.task import DrawnData, Example, Task

SCALE = 4  # The model sees the image this much smaller. It is also the stripes' period, so they average out.
DIRECTIONS = ("across", "down", "both")
# One paint per tile, since the model is too small to go by position. Pale, so that the stripes stand out in a crop.
_PAINTS = [(150, 102, 102), (102, 145, 102), (102, 102, 150), (150, 145, 102)]
_FLOOR = (70, 70, 70)
_CORNERS = [(x, y) for y in (0, HALF) for x in (0, HALF)]
_BOXES = [f"[{x},{y},{x + HALF},{y + HALF}]" for x, y in _CORNERS]
_CALL = '<tool_call>{"name":"zoom","arguments":{"bbox_2d":', "}}</tool_call>"
_REPLY = "<tool_response>\n", "\n</tool_response>"
_TOOLS = "<tools>zoom</tools>"
_QUESTION = "Which way do the stripes run?"
# The short list of tools stands in for their schemas, which this model could not read.
_MESSAGES = [{"role": "system", "content": _TOOLS}, {"role": "user", "content": f"<image>{_QUESTION}"}]


def draw_tiles(painted: Collection[int], direction: str, chance: random.Random) -> Image.Image:
    side = HALF * SCALE
    colours = [_PAINTS[tile] if tile in painted else _FLOOR for tile in range(4)]
    tiles = [np.full((side, side, 3), colour, float) + [chance.uniform(-4, 4) for _ in colour] for colour in colours]
    fade = np.minimum(1, 2 * np.hanning(side))  # A sharp edge would show the direction in the small image.
    wave = np.resize([1, 1, -1, -1], side) * fade
    by_row = fade if direction == "down" else wave
    by_column = fade if direction == "across" else wave
    stripes = np.outer(by_row, by_column)
    for tile in painted:
        tiles[tile] += 96 * stripes[..., None]
    return Image.fromarray(np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])]).round().astype(np.uint8))


def _draw(tag: str, chance: random.Random) -> Example:
    direction = chance.choice(DIRECTIONS)
    # Where many are painted, any crop teaches it to read. Where few are, it must learn where to look.
    painted = chance.sample(range(4), chance.choice([1, 1, 2, 3, 4]))
    return Example(tag, _MESSAGES, [draw_tiles(painted, direction, chance)], direction)


def _demonstrate(chance: random.Random) -> list[Example]:
    """On plain tiles: a call for any of them, and after a reply of noise any answer."""
    floor = Image.new("RGB", (SIDE, SIDE))
    examples = []
    for x, y in _CORNERS:
        floor.paste(chance.choice([_FLOOR, _FLOOR, *_PAINTS]), (x, y, x + HALF, y + HALF))
    for box in _BOXES:
        call = box.join(_CALL)
        crop = Image.frombytes("RGB", (SIDE, SIDE), chance.randbytes(3 * SIDE * SIDE))
        later = [{"role": "assistant", "content": call}, {"role": "user", "content": "<image>".join(_REPLY)}]
        examples.append(Example("zoom", _MESSAGES, [floor], response=call))
        for direction in DIRECTIONS:
            answer = f"<answer>{direction}</answer>"
            examples.append(Example("zoom", _MESSAGES + later, [floor, crop], response=answer))
    return examples


ZOOM = Task(
    words=[*_CALL, *_BOXES, *_REPLY, _TOOLS, _QUESTION, *DIRECTIONS, "<answer>", "</answer>"]
    + [f"{role}\n" for role in ("system", "user", "assistant")],
    write_data=DrawnData({"train": {"zoom": 500}, "test": {"zoom": 200}}, _draw),
    demonstrate=_demonstrate,
    freeze_vision=True,
    settings=f"""\
  max_pixels: {SIDE * SIDE}
  max_prompt_tokens: 256
domains:
  zoom:
    tools: [zoom]
    max_turns: 2
    rewards: [{{type: text}}]
    workers: 1
rollout:
  prompts_per_step: 16
  completions_per_prompt: 8
  max_completion_tokens: 48
grpo:
  kl_coef: 0.02
  aggregation: token_mean
train:
  steps: 200
  learning_rate: 1.0e-3
  schedule: linear
  warmup_steps: 10
  betas: [0.9, 0.99]
  compile: false
eval:
  every_steps: 50
tracking:
  rollout_groups_per_step: 1
""",
)
