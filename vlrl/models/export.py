"""All of an exported model's folder but its weights, kept so close to the source that what loaded one loads both."""

import json
from collections.abc import Sequence
from typing import Any

from vlrl.models.family import Family, VisionFamily
from vlrl.models.files import read_json
from vlrl.models.pixels import PixelRule

# These are copied as they are. If transformers saved them again, its older releases could not read them.
_UNCHANGED_FILES = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "video_preprocessor_config.json",
)
_SPECIAL_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def model_files(family: Family, pixels: PixelRule | None, stop_ids: Sequence[int], dtype: str) -> dict[str, bytes]:
    """The files by their paths within the folder. A run holds them in memory, since the source may go away."""
    files = {}
    for pattern in _UNCHANGED_FILES:
        for path in family.folder.glob(pattern):
            if path.is_file():
                files[str(path.relative_to(family.folder))] = path.read_bytes()
    settings = {"config.json": _config(family, dtype), "generation_config.json": _generation_config(family, stop_ids)}
    if isinstance(family, VisionFamily) and pixels:
        settings |= _processor_files(family, pixels)
    for name, content in settings.items():
        files[name] = json.dumps(content, indent=1).encode()
    return files


def _config(family: Family, dtype: str) -> dict[str, Any]:
    config = read_json(family.folder / "config.json")
    for section in (config, config.get("text_config") or {}, config.get("vision_config") or {}):
        for key in ("dtype", "torch_dtype"):
            if key in section:
                section[key] = dtype
    return config


def _processor_files(family: VisionFamily, pixels: PixelRule) -> dict[str, dict[str, Any]]:
    """The source's, changed so that plain transformers sizes images as training did."""
    arguments = family.processor_args(pixels)
    image_settings = family.image_settings | arguments
    # Qwen's files may give the two limits in `size` a second time under these names, which then win.
    for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if name in image_settings and edge in arguments.get("size", {}):
            image_settings[name] = arguments["size"][edge]
    files = {"preprocessor_config.json": image_settings}
    processor = read_json(family.folder / "processor_config.json")
    if "image_processor" in processor:
        processor["image_processor"] = image_settings
    if processor:
        files["processor_config.json"] = processor
    return files


def _generation_config(family: Family, stop_ids: Sequence[int]) -> dict[str, Any]:
    """The source's, changed to stop wherever rollouts stopped."""
    generation = read_json(family.folder / "generation_config.json")
    if not generation:
        generation = {key: getattr(family.text, key, None) for key in _SPECIAL_TOKEN_KEYS}
    end_ids = generation.get("eos_token_id")
    if not isinstance(end_ids, list):
        end_ids = [] if end_ids is None else [end_ids]
    missing_ids = [token for token in stop_ids if token not in end_ids]
    if missing_ids:
        generation["eos_token_id"] = end_ids + missing_ids
        generation.pop("_from_model_config", None)  # That key would let config.json's tokens replace these.
    return generation
