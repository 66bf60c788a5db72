"""The quick start's tasks: count shapes, find a shape, find the mode of a list of numbers."""

import json
import random
from dataclasses import dataclass

from PIL import Image, ImageDraw

from vlrl.demo.task import DrawnData, Example, Task

SIDE = 56  # 2 x 2 image tokens; a shape stays within one of them
HALF = SIDE // 2
COLOURS = {"red": (230, 60, 60), "green": (60, 200, 80), "blue": (80, 120, 255), "yellow": (235, 215, 60)}
GREY = (123, 117, 104)
_TINTS = [(140, 102, 104), (106, 132, 104), (106, 102, 140), (138, 132, 70)]
_OPEN = "<think></think>\n<answer>\n"
_CLOSE = "\n</answer>"
WORDS = [
    *(_OPEN, _CLOSE, '[{"bbox_2d":[', '],"label":"', '"}]', "\\boxed{", "user\n", "assistant\n"),
    *("How many", " shapes", "Find the ", " shape", "What is the mode of ", *COLOURS),
]


@dataclass(frozen=True)
class Scene:
    tag: str
    question: str
    truth: str
    image: Image.Image | None = None

    @property
    def response(self) -> str:
        answer = f"\\boxed{{{self.truth}}}" if self.tag == "math" else self.truth
        return _OPEN + answer + _CLOSE


def floor(tag: str) -> Image.Image:
    """A scene's background. Tinted tiles let a model this small tell the quadrants apart."""
    image = Image.new("RGB", (SIDE, SIDE), GREY)
    if tag != "detection":
        return image
    for quadrant, tint in enumerate(_TINTS):
        x = quadrant % 2 * HALF
        y = quadrant // 2 * HALF
        image.paste(tint, (x, y, x + HALF, y + HALF))
    return image


def draw_scene(tag: str, chance: random.Random) -> Scene:
    if tag == "math":
        mode = chance.randint(1, 4)  # All answers are equally common, or the model settles on the commonest.
        numbers = [mode] * 5 + [chance.randint(1, 4) for _ in range(2)]
        chance.shuffle(numbers)
        return Scene(tag, f"What is the mode of {','.join(map(str, numbers))}?", str(mode))
    image = floor(tag)

    def add_shape(quadrant: int, size: int) -> tuple[str, list[int]]:
        x = quadrant % 2 * HALF + chance.randint(0, HALF - size)
        y = quadrant // 2 * HALF + chance.randint(0, HALF - size)
        colour = chance.choice(list(COLOURS))
        pen = ImageDraw.Draw(image)
        draw = pen.rectangle if chance.random() < 0.5 else pen.ellipse
        draw((x, y, x + size - 1, y + size - 1), COLOURS[colour])
        return colour, [x, y, x + size, y + size]

    if tag == "counting":
        shape_count = chance.randint(1, 4)
        for quadrant in chance.sample(range(4), shape_count):
            add_shape(quadrant, chance.randint(18, 24))
        return Scene(tag, "<image>How many shapes?", str(shape_count), image)
    colour, box = add_shape(chance.randrange(4), chance.randint(22, 26))
    truth = json.dumps([{"bbox_2d": box, "label": colour}], separators=(",", ":"))
    return Scene(tag, f"<image>Find the {colour} shape.", truth, image)


def _draw(tag: str, chance: random.Random) -> Example:
    scene = draw_scene(tag, chance)
    images = [scene.image] if scene.image else []
    return Example(tag, [{"role": "user", "content": scene.question}], images, scene.truth)


def _demonstrate(chance: random.Random) -> list[Example]:
    """A question over an empty floor, with the answer of another scene."""
    examples = []
    for tag in ["counting"] * 4 + ["detection"] * 16 + ["math"] * 4:
        scene = draw_scene(tag, chance)
        answered = draw_scene(tag, chance) if tag == "math" else scene
        messages = [{"role": "user", "content": scene.question}]
        images = [floor(tag)] if scene.image else []
        examples.append(Example(tag, messages, images, response=answered.response))
    return examples


SHAPES = Task(
    words=WORDS,
    write_data=DrawnData(
        {
            "train": {"counting": 2000, "detection": 2000, "math": 2000},
            "test": {"counting": 200, "detection": 200, "math": 200},
        },
        _draw,
    ),
    demonstrate=_demonstrate,
    settings="""\
  max_prompt_tokens: 256
domains:
  counting:
    probability: 0.4
    tags: [counting]
    rewards: [{type: accuracy}, {type: format, weight: 0.1}]
    workers: 1
  detection:
    probability: 0.45
    tags: [detection]
    rewards: [{type: detection, iou_threshold: 0.5, truth_frame: pixels, iou_completeness: 0, format_ratio: 0.1}]
    workers: 1
  math:
    probability: 0.15
    tags: [math]
    rewards: [{type: math, require_boxed: true}]
    workers: 1
rollout:
  prompts_per_step: 32
  completions_per_prompt: 8
  max_completion_tokens: 24
grpo:
  kl_coef: 0.01
  aggregation: token_mean
train:
  steps: 300
  learning_rate: 4.0e-4
  schedule: linear
  warmup_steps: 10
  betas: [0.9, 0.99]
  compile: false
eval:
  every_steps: 50
tracking:
  rollout_groups_per_step: 3
""",
)
