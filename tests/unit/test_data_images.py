"""The model sees what a person would."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support.data import all_prompts, check, encoded, messages_by_row, write_parquet
from vlrl.data.images import decode
from vlrl.data.rows import BadRow

SHAPE = np.zeros((56, 56), bool)
SHAPE[10:30, 20:50] = True
SHAPE_ON_WHITE = np.where(SHAPE, 0, 255)[..., None].repeat(3, -1)


def test_exif_rotation_is_applied_once_for_bytes_and_paths(tmp_path, tiny_vl):
    stored = Image.new("RGB", (112, 56), "blue")
    stored.paste("red", (0, 0, 56, 56))  # orientation 6 shows the stored left side on top
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(stored, "JPEG", exif=exif)
    (tmp_path / "photo.jpg").write_bytes(data)
    images = [{"bytes": data, "path": None}, {"bytes": None, "path": "photo.jpg"}]
    with check(
        tiny_vl, write_parquet(tmp_path / "a.parquet", [{"prompt": "Hi", "image": i} for i in images])
    ) as result:
        prompts = all_prompts(result)
    assert len(prompts) == 2
    for prompt in prompts:
        assert prompt.original_sizes == prompt.resized_sizes == ((56, 112),)
        (original,) = prompt.load_images()
        assert np.array_equal(original, prompt.media[0].frames[0])
        assert not original.getexif()
        assert (prompt.media[0].frames[0][20, 28].argmax(), prompt.media[0].frames[0][90, 28].argmax()) == (0, 2)


def test_every_mode_becomes_rgb_on_white(tmp_path, tiny_vl):
    black = Image.new("L", (56, 56))
    alpha = Image.fromarray(SHAPE).convert("L")
    palette = Image.fromarray(SHAPE.astype(np.uint8)).convert("P")
    palette.putpalette([0, 0, 0, 0, 0, 0])
    deep = Image.fromarray(np.where(SHAPE, 0, 32896).astype(np.uint16))
    files = [
        encoded(Image.merge("RGBA", (black, black, black, alpha))),
        encoded(Image.merge("LA", (black, alpha))),
        encoded(palette, transparency=0),
        encoded(Image.merge("CMYK", (black, black, black, alpha)), "TIFF"),
        encoded(deep, transparency=32896),
        encoded(deep),
    ]
    with check(tiny_vl, write_parquet(tmp_path / "a.parquet", [{"prompt": "Hi", "image": f} for f in files])) as result:
        prompts = all_prompts(result)
    for prompt, expected in zip(prompts, [SHAPE_ON_WHITE] * 5 + [SHAPE_ON_WHITE.clip(max=128)], strict=True):
        assert prompt.media[0].frames[0].dtype == np.uint8
        assert np.array_equal(prompt.media[0].frames[0], expected)
        assert np.array_equal(prompt.load_images()[0], expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"])
def test_common_formats_decode_and_their_halves_do_not(kind):
    data = encoded(Image.fromarray(SHAPE_ON_WHITE.astype(np.uint8)), kind)
    assert np.abs(np.asarray(decode(data)) - SHAPE_ON_WHITE).mean() < 3
    with pytest.raises(BadRow, match="damaged"):
        decode(data[: len(data) // 2])


def test_empty_bytes_and_slivers_are_bad_rows(tmp_path, tiny_vl):
    rows = [{"prompt": "Hi", "image": image} for image in (b"", encoded(Image.new("RGB", (201, 1))), None)]
    with check(tiny_vl, write_parquet(tmp_path / "a.parquet", rows)) as result:
        messages = messages_by_row(result)
    assert messages.keys() == {0, 1}
    assert "damaged" in messages[0]
    assert "aspect-ratio limit of 200" in messages[1]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(BadRow, match="limit of 89,000,000 pixels"):
        decode(f"P5 {side} {side} 255\n".encode())


def test_a_reward_worker_loads_the_originals_without_heavy_imports(tmp_path, tiny_vl):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 100, 3), np.uint8))
    with check(tiny_vl, write_parquet(tmp_path / "a.parquet", [{"prompt": "Hi", "image": encoded(noise)}])) as result:
        sent = pickle.dumps(all_prompts(result)[0].load_images)
    script = (
        "import pickle, sys; (image,) = pickle.load(sys.stdin.buffer)(); "
        "assert not {'torch', 'transformers', 'datasets'} & sys.modules.keys(); "
        "sys.stdout.buffer.write(image.tobytes())"
    )
    received = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True, check=True).stdout
    assert len(sent) < 1000
    assert received == noise.tobytes()
