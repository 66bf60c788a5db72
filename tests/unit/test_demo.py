"""The quick start's pictures."""

import random

import numpy as np
import pytest
from PIL import Image

from vlrl.demo.motion import draw_frames
from vlrl.demo.scenes import HALF, SIDE
from vlrl.demo.stripes import DIRECTIONS, SCALE, draw_tiles


@pytest.mark.parametrize("tile", range(4))
def test_stripes_show_in_a_crop_and_not_in_the_prompt(tile):
    def differences(box):
        pictures = (draw_tiles([tile], direction, random.Random(0)).crop(box) for direction in DIRECTIONS)
        seen = [np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BICUBIC), int) for picture in pictures]
        return [np.abs(seen[index] - seen[index - 1]).max() for index in range(len(seen))]

    x = tile % 2 * HALF * SCALE
    y = tile // 2 * HALF * SCALE
    side = HALF * SCALE
    assert max(differences((0, 0, 2 * side, 2 * side))) <= 2  # of 255; each tile's colour varies by 8
    assert min(differences((x, y, x + side, y + side))) > 40


def test_no_single_frame_shows_which_way_the_square_moves():
    def cells_seen(direction, place):
        frames = (draw_frames(direction, random.Random(seed))[place] for seed in range(80))
        return {np.asarray(frame.convert("L").resize((3, 3), Image.Resampling.BOX)).argmax() for frame in frames}

    for direction in ("left", "right", "up", "down"):
        assert [cells_seen(direction, place) for place in range(4)] == [set(range(9))] * 4
