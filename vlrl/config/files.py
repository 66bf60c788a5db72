"""YAML and overrides in, a checked Config out, and back again."""

import io
import os
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from vlrl.config.keys import KeyPath, explain
from vlrl.config.rules import conflicts
from vlrl.config.schema import Config
from vlrl.config.supervised import as_supervised
from vlrl.errors import UserError

_SECRET = "\0environment\0"
OmegaConf.register_resolver("vlrl.secret", lambda *_: _SECRET, replace=True)


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    supervised: bool = False,
    default_model: str | None = None,
) -> Config:
    """Read a YAML file or a mapping, then apply `key=value` overrides.

    `supervised` is for `vlrl sft`. `default_model` is for commands whose config need not name a model.
    """
    try:
        tree = OmegaConf.create(dict(source)) if isinstance(source, Mapping) else read_yaml(Path(source))
        for key in ("name", "output_dir"):
            if key not in tree:
                tree[key] = Config.model_fields[key].default
        for override in overrides:
            _apply(tree, override)
        values: Any = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
        from_environment = _environment_references(OmegaConf.to_container(tree))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'config'}: {str(error).splitlines()[0]}") from error
    except RecursionError as error:
        raise UserError("config: interpolations refer to themselves, or values are nested too deeply") from error
    _take_pixel_limits_from_environment(values)
    if default_model and isinstance(values.setdefault("model", {}), dict):
        values["model"].setdefault("path", default_model)
    distils = isinstance(values.get("grpo"), dict) and values["grpo"].get("distill")
    only_evaluates = (
        isinstance(values.get("data"), dict) and values["data"].get("eval") and not values["data"].get("train")
    )
    if supervised or distils or only_evaluates:
        values.setdefault("domains", {"all": {}})  # these need no rewards
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise UserError(explain(error)) from error
    if supervised:
        config = as_supervised(config)
        from_environment = {path: text for path, text in from_environment.items() if path[0] not in ("grpo", "rollout")}
    if problems := conflicts(config):
        raise UserError("\n".join(problems))
    config._from_environment = from_environment
    return config


def public_values(config: Config, is_secret: Callable[[KeyPath], bool] = lambda _: True) -> dict[str, Any]:
    """Every key, with environment references as they were written, since they may stand for secrets."""
    values = map_strings(config.model_dump(mode="json"), lambda text: text.replace("${", "\\${"))
    for path, written in config._from_environment.items():
        parent = values
        key = path[0]
        for inner in path[1:]:
            parent = parent[key]
            key = inner
            if isinstance(parent, list) and isinstance(key, str):  # one entry, written without its list
                parent = parent[0]
        if is_secret(path):
            parent[key] = written
    return values


def dump_config(config: Config) -> str:
    """YAML that `load_config` reads back as the same config."""
    return OmegaConf.to_yaml(OmegaConf.create(public_values(config)))


def read_yaml(path: Path) -> DictConfig:
    """A YAML mapping, with its interpolations unresolved."""
    try:
        raw = path.read_bytes()  # the YAML reader decodes it: UTF-8, or UTF-16 with its byte-order mark
        if not isinstance(_parsed(raw), yaml.MappingNode):
            raise UserError(f"{path}: a config is a mapping of keys such as model, data and domains")
        return typing.cast(DictConfig, OmegaConf.load(typing.cast(IO[Any], io.BytesIO(raw))))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    except RecursionError as error:
        raise UserError(f"{path}: its values are nested too deeply") from error
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8 ({error.reason})") from error
    except yaml.YAMLError as error:
        reason = re.sub(r'in "<[\w ]+>", ', "at ", " ".join(str(error).split()))
        raise UserError(f"{path}: not valid YAML: {reason}") from error


def _parsed(text: str | bytes) -> yaml.Node | None:
    """Parse in Python, where extreme nesting raises RecursionError. OmegaConf's C parser would crash on it."""
    return yaml.compose(text, yaml.SafeLoader)


def _apply(tree: DictConfig, override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"'{override}' is not an override; write key=value, as in train.steps=10")
    try:
        _parsed(text)
        value = typing.cast(dict[str, Any], OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"])))["value"]
        _spell_out_entry(tree, key)
        OmegaConf.update(tree, key, value, merge=True)
    except yaml.YAMLError as error:
        raise UserError(f"{key}: the value {text} is not valid YAML; put it in quotes") from error
    except (ValueError, TypeError, IndexError) as error:
        raise UserError(f"{key}: cannot be set to {text}: {str(error).splitlines()[0]}") from error


def _spell_out_entry(tree: DictConfig, key: str) -> None:
    """Expand a shorthand entry, so that `rewards.0.weight=2` can override `rewards: [math]`."""
    typed = re.match(r"(grpo\.loss|domains\.[^.]+\.environment)\.", key)
    if typed and isinstance(kind := OmegaConf.select(tree, typed[1]), str):
        OmegaConf.update(tree, typed[1], {"type": kind}, merge=False)
    found = re.fullmatch(r"(data|domains\.[^.]+)\.(train|eval|rewards|tools)\.(\d+)\..+", key)
    section = OmegaConf.select(tree, found[1]) if found else None
    if not found or not isinstance(section, DictConfig) or found[2] not in section:
        return
    name = found[2]
    index = int(found[3])
    if not OmegaConf.is_list(section[name]):
        section[name] = [typing.cast(dict[str, Any], OmegaConf.to_container(section))[name]]
    if isinstance(section[name][index], str):
        written = typing.cast(list[Any], OmegaConf.to_container(section[name]))[index]
        section[name][index] = {"path" if name in ("train", "eval") else "type": written}


def _take_pixel_limits_from_environment(values: dict[str, Any]) -> None:
    for key in ("min_pixels", "max_pixels"):
        text = os.environ.get(key.upper(), "").strip()
        if text and isinstance(data := values.setdefault("data", {}), dict) and data.get(key) is None:
            if not text.isdecimal() or not int(text):
                raise UserError(f"${key.upper()} is '{text}'; it should be a whole number of pixels, as in 602112")
            data[key] = int(text)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: map_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [map_strings(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def _environment_references(written: Any) -> dict[KeyPath, str]:
    """Values that depend on the environment, also through other keys: resolve again with a marker in its place."""
    marked = OmegaConf.create(map_strings(written, lambda text: text.replace("oc.env:", "vlrl.secret:")))

    def walk(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
        if isinstance(node, dict | list):
            for key, inner in node.items() if isinstance(node, dict) else enumerate(node):
                yield from walk(inner, (*path, key))
        elif isinstance(node, str) and "${" in node and ("oc.env:" in node or is_marked(path)):
            yield path, node

    def is_marked(path: KeyPath) -> bool:
        value: Any = marked
        for key in path:
            value = value[key]
        return repr(_SECRET)[1:-1] in repr(
            [OmegaConf.to_container(value, resolve=True)] if OmegaConf.is_config(value) else value
        )

    return dict(walk(written, ()))
