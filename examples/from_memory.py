"""From images in memory to a trained model: a supervised warm start, RL with a reward written here, and evaluation.

    python examples/from_memory.py [OUTPUT_DIR] [MODEL]

The same lines work in a notebook. Without MODEL, it trains a tiny random one, in under a minute on a CPU.
"""

import random
import sys
from pathlib import Path

import datasets
from PIL import Image, ImageDraw

import vlrl

COLOURS = ["red", "green", "blue"]
QUESTION = "What colour is the disc?"


def disc(colour: str) -> Image.Image:
    image = Image.new("RGB", (56, 56), "grey")
    x = random.randrange(12)
    y = random.randrange(12)
    ImageDraw.Draw(image).ellipse((x, y, x + 44, y + 44), colour)
    return image


def rows(count: int) -> datasets.Dataset:
    colours = random.choices(COLOURS, k=count)
    images = [disc(colour) for colour in colours]
    return datasets.Dataset.from_dict({"prompt": [QUESTION] * count, "image": images, "answer": colours})


def names_the_colour(sample: vlrl.Sample) -> bool:
    return sample.response == f"<answer>{sample.ground_truth}</answer>"


random.seed(0)
output = Path(sys.argv[1] if len(sys.argv) > 1 else "output/from-memory")
if len(sys.argv) > 2:
    model = sys.argv[2]
    learning_rate = 2e-6
else:
    from vlrl.demo.model import write_tiny_model

    model = output / "untrained"
    learning_rate = 1e-3
    write_tiny_model(model, [QUESTION, "<answer>", "</answer>", *COLOURS], seed=0)

train_rows = rows(240)
test_rows = rows(60)
shared = {
    "domains": {"colour": {"rewards": [names_the_colour], "workers": 1}},
    "rollout": {"prompts_per_step": 12, "max_completion_tokens": 16},
    "tracking": {"tensorboard": False},
}

# The warm start teaches how an answer is written. Its colours are random, so the rest is left to RL.
responses = [f"<answer>{random.choice(COLOURS)}</answer>" for _ in train_rows]
demonstrations = train_rows.add_column("response", responses)
warm = vlrl.sft(
    {
        **shared,
        "output_dir": output / "sft",
        "model": {"path": model},
        "data": {"train": demonstrations},
        "train": {"steps": 60, "learning_rate": 5 * learning_rate},
    }
)
trained = vlrl.train(
    {
        **shared,
        "output_dir": output / "rl",
        "model": {"path": warm},
        "data": {"train": train_rows},
        "train": {"steps": 60, "learning_rate": learning_rate},
    }
)
for name, path in (("warm start", warm), ("RL", trained)):
    summary = vlrl.evaluate(
        {**shared, "output_dir": output / f"{path.name}-eval", "model": {"path": path}, "data": {"eval": test_rows}}
    )
    accuracy = summary["domains"]["colour"]["reward"]
    print(f"held-out accuracy after the {name}: {accuracy:.2f}")
