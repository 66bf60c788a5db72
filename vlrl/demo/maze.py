"""The quick start for environments: a walk to a goal, on a path that only the pictures show."""

import random
from collections.abc import Mapping
from typing import Any

from PIL import Image

from vlrl.demo.scenes import HALF, SIDE
from vlrl.demo.task import Example, Task
from vlrl.types import Message, Step

MOVES = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
_CELLS = [(x, y) for y in (0, 1) for x in (0, 1)]
_QUESTION = "Walk to the goal."
# Each thing has another shade in each cell, since the model is too small to go by position.
_SHADES = {
    "walker": [(240, 30, 30), (240, 220, 30), (240, 30, 220), (250, 250, 250)],
    "wall": [(20, 20, 230), (20, 220, 230), (10, 10, 10), (20, 220, 20)],
    "goal": [(150, 150, 110)] * 4,
    "floor": [(120, 120, 120)] * 4,
}


class Maze:
    """Four cells. The goal is in the corner opposite the walker, and a wall blocks one of the two ways to it."""

    def __init__(self, blank: bool = False) -> None:
        """With `blank`, the pictures show nothing, which tells how much a model relies on them."""
        self._blank = blank

    def reset(self, row: Mapping[str, Any], seed: int) -> list[str | Image.Image]:
        self._chance = random.Random(seed)
        self._walker = self._chance.choice(_CELLS)
        x, y = self._walker
        self._goal = (1 - x, 1 - y)
        self._wall = self._chance.choice([(1 - x, y), (x, 1 - y)])
        return [self._picture(), _QUESTION]

    def step(self, text: str) -> Step:
        right, down = MOVES.get(text.strip(), (0, 0))
        x, y = self._walker
        target = (x + right, y + down)
        before = self._distance()
        if target in _CELLS and target != self._wall:
            self._walker = target
        has_arrived = self._walker == self._goal
        reward = (before - self._distance()) / 2  # The two steps to the goal earn 1 together.
        return Step(self._picture(), reward, done=has_arrived, success=has_arrived)

    def _distance(self) -> int:
        return sum(abs(here - there) for here, there in zip(self._walker, self._goal, strict=True))

    def _picture(self) -> Image.Image:
        things = {self._goal: "goal", self._wall: "wall", self._walker: "walker"}
        return _drawn({} if self._blank else things, self._chance)


def _drawn(things: Mapping[tuple[int, int], str], chance: random.Random) -> Image.Image:
    """A little noise in the colours makes each seed's pictures its own."""
    picture = Image.new("RGB", (SIDE, SIDE))
    for index, (x, y) in enumerate(_CELLS):
        shade = _SHADES[things.get((x, y), "floor")][index]
        colour = tuple(channel + chance.randint(-5, 5) for channel in shade)
        picture.paste(colour, (x * HALF, y * HALF, (x + 1) * HALF, (y + 1) * HALF))
    return picture


def _demonstrate(chance: random.Random) -> list[Example]:
    """Whole episodes in which each move is as likely as any other, whatever the pictures show."""
    pictures = [_drawn({cell: chance.choice(list(_SHADES)) for cell in _CELLS}, chance) for _ in range(3)]
    shuffled = [chance.sample(list(MOVES), len(MOVES)) for _ in pictures]
    examples = []
    for moves in zip(*shuffled, strict=True):
        messages: list[Message] = []
        for move in moves:
            messages.append({"role": "user", "content": "<image>" if messages else f"<image>{_QUESTION}"})
            messages.append({"role": "assistant", "content": move})
        examples.append(Example("maze", messages, pictures))
    return examples


MAZE = Task(
    words=[*MOVES, _QUESTION, "user\n", "assistant\n"],
    write_data=lambda folder, seed: {"train": [{"seeds": [0, 10_000]}], "test": [{"seeds": [10_000, 10_200]}]},
    demonstrate=_demonstrate,
    freeze_vision=True,
    settings=f"""\
  max_pixels: {SIDE * SIDE}
  max_prompt_tokens: 256
domains:
  maze:
    environment: {{type: "vlrl.demo.maze:Maze", workers: 1}}
    max_turns: 3
    max_turn_tokens: 3
    rewards: [environment]
    workers: 1
rollout:
  prompts_per_step: 16
  completions_per_prompt: 8
  max_completion_tokens: 64
grpo:
  kl_coef: 0.02
  aggregation: token_mean
train:
  steps: 150
  learning_rate: 2.0e-3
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
