"""All of an exported model's folder but its weights, kept so close to the source that what loaded one loads both."""

import json
from collections.abc import Sequence
from typing import Any

from vlrl.models.family import Family, VisionFamily
from vlrl.models.files import read_json
from vlrl.models.pixels import PixelRule

# Copied as they are: saved again by transformers, they would be in a form that its older releases cannot read.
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


def model_files(family: Family, pixels: PixelRule | None, stop_ids: Sequence[int], dtype: str) -> dict[str, bytes]:
    """The files by their paths within the folder. A run holds them in memory, since the source may go away."""
    source = family.folder
    paths = [path for pattern in _UNCHANGED_FILES for path in source.glob(pattern) if path.is_file()]
    unchanged = {str(path.relative_to(source)): path.read_bytes() for path in paths}
    config = read_json(source / "config.json")
    for section in (config, config.get("text_config") or {}, config.get("vision_config") or {}):
        section.update({key: dtype for key in ("dtype", "torch_dtype") if key in section})
    files = {"config.json": config, "generation_config.json": _generation_config(family, stop_ids)}
    if isinstance(family, VisionFamily) and pixels:
        files["preprocessor_config.json"] = settings = family.exported_image_settings(pixels)
        if processor := read_json(source / "processor_config.json"):
            nested = {"image_processor": settings} if "image_processor" in processor else {}
            files["processor_config.json"] = processor | nested
    return unchanged | {name: json.dumps(content, indent=1).encode() for name, content in files.items()}


def _generation_config(family: Family, stop_ids: Sequence[int]) -> dict[str, Any]:
    """The source's, stopping wherever rollouts stopped."""
    from_model = {key: getattr(family.text, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    generation = read_json(family.folder / "generation_config.json") or from_model
    given = generation.get("eos_token_id")
    named = given if isinstance(given, list) else [given]
    named = [token for token in named if token is not None]
    if added := [token for token in stop_ids if token not in named]:
        generation["eos_token_id"] = named + added
        generation.pop("_from_model_config", None)  # which lets config.json's tokens replace these
    return generation
