"""Launchers' arguments and Hydra files, as flat dotted keys. Nothing in them is run."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vlrl.config.files import read_yaml
from vlrl.errors import UserError

MAX_FILES = 256
_LITERALS = {"true": True, "false": False, "null": None, "none": None, "": None}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Unresolved:
    """An interpolation that failed, which matters only if its key is translated."""

    written: str
    reason: str


@dataclass
class Given:
    """The source config, as flat dotted keys."""

    values: dict[str, Any]
    absent_files: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    """The top-level keys that other keys interpolate."""


def scalar(text: str) -> Any:
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    return _LITERALS.get(text.lower(), text)


def read_flags(words: Sequence[str]) -> dict[str, Any]:
    """`--key value…`, `--key=value` and a bare `--key`. The last of a repeated key wins."""
    flags: dict[str, list[str]] = {}
    values = None
    for word in words:
        if word.startswith("--"):
            name, equals, text = word[2:].partition("=")
            values = [text] if equals else []
            flags["--" + name.replace("-", "_")] = values
        elif values is None:
            raise UserError(f"'{word}' is not an argument; they are written --key value")
        else:
            values.append(word)
    flat_flags: dict[str, Any] = {}
    for key, texts in flags.items():
        flat_flags.update(_flat(key, _flag_value(texts)))
    return flat_flags


def _flag_value(texts: list[str]) -> Any:
    if not texts:
        return True
    if len(texts) > 1:
        return [scalar(text) for text in texts]
    (text,) = texts
    with suppress(ValueError, RecursionError):
        if text.lstrip().startswith("{"):
            return json.loads(text)
    return scalar(text)


def without_launcher(words: Sequence[str], launcher: str) -> list[str]:
    """Drop what is left of the old command, whose words match the pattern `launcher`."""
    rest = list(words)
    while rest and re.fullmatch(launcher, rest[0]):
        del rest[0]
    return rest


def split_options(words: Sequence[str], names: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The values of the options in `names`, and the other words."""
    options = {}
    rest = []
    remaining = iter(words)
    for word in remaining:
        written, equals, text = word.partition("=")
        name = written.replace("_", "-")
        if name not in names:
            rest.append(word)
            continue
        value = text if equals else next(remaining, "")
        if not value:
            raise UserError(f"{written} needs a value")
        options[name] = value
    return options, rest


def read_hydra(path: Path | None, overrides: Sequence[str]) -> Given:
    """A file with its `defaults`, then `key=value` overrides, with interpolations resolved."""
    absent: list[str] = []
    try:
        tree = _compose(path, (), absent, []) if path else OmegaConf.create()
    except (OmegaConfBaseException, TypeError) as error:
        raise UserError(f"{path}: {str(error).splitlines()[0]}") from error
    for override in overrides:
        _override(tree, override)
    written = cast(dict[str, Any], OmegaConf.to_container(tree))
    variables = sorted(set(re.findall(r"\$\{(\w+)\}", repr(written))))
    return Given(dict(_leaves(tree, written, "")), absent, variables)


def read_template(path: Path | None, overrides: Sequence[str]) -> Given:
    """As `read_hydra`, for a file that may be absent."""
    if path is None or path.is_file():
        return read_hydra(path, overrides)
    given = read_hydra(None, overrides)
    given.absent_files.append(str(path))
    return given


def _compose(path: Path, including: tuple[Path, ...], absent: list[str], read: list[Path]) -> DictConfig:
    if path.resolve() in including:
        raise UserError(f"{path}: includes itself through defaults")
    read.append(path)
    if len(read) > MAX_FILES:
        raise UserError(f"{path}: defaults include more than the limit of {MAX_FILES} files")
    tree = read_yaml(path)
    entries = cast(dict[str, Any], OmegaConf.to_container(tree)).get("defaults") or []
    tree.pop("defaults", None)
    if not isinstance(entries, list):
        raise UserError(f"{path}: defaults should be a list of files")
    if "_self_" not in entries:  # As in Hydra, a file's own keys come last unless it says otherwise.
        entries = [*entries, "_self_"]
    layers = []
    for entry in entries:
        if entry == "_self_":
            layers.append(tree)
        elif include := _include(entry, path):
            file, package = include
            if not file.is_file():
                absent.append(os.path.normpath(file))
                continue
            layer = _compose(file, (*including, path.resolve()), absent, read)
            for name in reversed(package):
                layer = OmegaConf.create({name: layer})
            layers.append(layer)
    return cast(DictConfig, OmegaConf.merge(*layers))


def _include(entry: Any, path: Path) -> tuple[Path, list[str]] | None:
    """The file that an entry of `defaults` names, and the key that it goes under."""
    if isinstance(entry, dict) and len(entry) == 1:
        ((group, option),) = entry.items()
        last_word = str(group).split()[-1]  # `override` or `optional` may come before it.
        group, at, package = last_word.partition("@")
        if option is None or group.startswith("hydra/"):
            return None
        name = f"{group}/{option}"
    elif isinstance(entry, str):
        name, at, package = entry.partition("@")
    else:
        raise UserError(f"{path}: defaults: cannot read the entry {entry!r:.80}")
    file = path.parent / f"{name.lstrip('/').removesuffix('.yaml')}.yaml"
    if not at and file.is_file():
        header = re.match(rb"#\s*@package\s+([\w.]+)", file.read_bytes())
        if header:
            at = "@"
            package = header[1].decode()
    keys = package.split(".") if at else name.split("/")[:-1]
    return file, [key for key in keys if key not in ("", "..", "_here_", "_global_")]


def _override(tree: DictConfig, override: str) -> None:
    key, equals, text = override.lstrip("+").partition("=")
    if key.startswith("~"):  # This is Hydra's way to remove a key.
        key = key[1:]
        equals = "="
        text = "null"
    if not equals or not re.fullmatch(r"\w[\w.-]*", key):
        raise UserError(f"'{override}' is not an override that vlrl reads; they are written key=value")
    try:
        if text.startswith("{"):  # Hydra needs no space after a colon, and YAML does.
            text = re.sub(r"([{,]\s*\w+):", r"\1: ", text)
        OmegaConf.update(tree, key, _override_value(text), merge=True)
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{key}: cannot read the value {text:.80}") from error


def _override_value(text: str) -> Any:
    """A list, a mapping or quoted text is read as YAML."""
    if not text.startswith(("[", "{", "'", '"')):
        return scalar(text)
    parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    return parsed["value"]


def _leaves(node: DictConfig, written: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, raw in written.items():
        name = f"{prefix}{key}"
        if isinstance(raw, dict) and raw:
            yield from _leaves(node[key], raw, f"{name}.")
            continue
        try:
            value = node[key]
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
            yield from _flat(name, value)
        except (OmegaConfBaseException, RecursionError) as error:
            yield name, Unresolved(str(raw), f"cannot resolve {raw}: {str(error).splitlines()[0]}")


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _flat(f"{name}.{key}", inner)
    else:
        yield name, None if value == {} else value
