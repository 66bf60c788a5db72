"""Tools that tests name in their configs, and a model that calls them."""

import asyncio
import json
import os
import time
from pathlib import Path
from typing import Literal

from PIL import Image

import vlrl


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


ZOOM = call("zoom", bbox_2d=[0, 0, 50, 40])
BROKEN = "<tool_call>{zoom}</tool_call>"
# At each turn, this model zooms, writes a broken call, or gives one of two answers.
ZOOMING = ((ZOOM,), (BROKEN,), ("<answer>1</answer>",), ("<answer>2</answer>",))


def measure(
    context: vlrl.ToolContext, bbox_2d: list[int], side: Literal["width", "height"] = "width", unit: str = "px"
):
    """Measure a box.

    Args:
        bbox_2d: The box.
    """
    x1, y1, x2, y2 = context.to_original(bbox_2d)
    return f"{x2 - x1 if side == 'width' else y2 - y1} {unit}"


def act(context, how: str):
    """Return or fail as asked."""
    if how == "spoil":
        context.images[0].paste("black", (0, 0, *context.original_sizes[0]))
    actions = {
        "both": lambda: ["before", Image.new("LA", (60, 30), (0, 0)), "after"],
        "data": lambda: {"sizes": [1, 2]},
        "object": object,
        "empty image": lambda: Image.new("RGB", (0, 5)),
        "many": lambda: [Image.new("RGB", (30, 30))] * 3,
        "long": lambda: "word " * 10**6,
        "raise": lambda: 1 / 0,
        "exit": lambda: os._exit(3),
        "hang": lambda: time.sleep(60),
        "surrogate": lambda: "\ud800",
    }
    return actions.get(how, lambda: how)()


async def wait_for(path: str):
    """Return once a file exists."""
    while not Path(path).exists():
        await asyncio.sleep(0.01)
    return "there"
