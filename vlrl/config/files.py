"""YAML and overrides in, a checked Config out, and back again."""

import io
import itertools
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
    if supervised or _needs_no_rewards(values):
        values.setdefault("domains", {"all": {}})
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise UserError(explain(error)) from error
    if supervised:
        config = as_supervised(config)
        from_environment = {path: text for path, text in from_environment.items() if path[0] not in ("grpo", "rollout")}
    problems = conflicts(config)
    if problems:
        raise UserError("\n".join(problems))
    config._from_environment = from_environment
    return config


def _needs_no_rewards(values: Mapping[str, Any]) -> bool:
    """Whether the config distils or only evaluates. It has not been validated, so a section may be of any type."""
    grpo = values.get("grpo")
    data = values.get("data")
    distils = isinstance(grpo, dict) and grpo.get("distill")
    only_evaluates = isinstance(data, dict) and data.get("eval") and not data.get("train")
    return bool(distils or only_evaluates)


def public_values(config: Config, is_secret: Callable[[KeyPath], bool] = lambda _: True) -> dict[str, Any]:
    """Every key, with environment references as they were written, since they may stand for secrets."""
    values = map_strings(config.model_dump(mode="json"), lambda text: text.replace("${", "\\${"))
    for path, written in config._from_environment.items():
        if is_secret(path):
            _set_at(values, path, written)
    return values


def _set_at(values: dict[str, Any], path: KeyPath, value: Any) -> None:
    parent: Any = values
    for key, next_key in itertools.pairwise(path):
        parent = parent[key]
        if isinstance(parent, list) and isinstance(next_key, str):  # One entry was written without its list.
            parent = parent[0]
    parent[path[-1]] = value


def dump_config(config: Config) -> str:
    """YAML that `load_config` reads back as the same config."""
    return OmegaConf.to_yaml(OmegaConf.create(public_values(config)))


def read_yaml(path: Path) -> DictConfig:
    """A YAML mapping, with its interpolations unresolved."""
    try:
        raw = path.read_bytes()  # The YAML reader decodes it, as UTF-8 or as UTF-16 with a byte-order mark.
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
        value = _plain(OmegaConf.from_dotlist([f"value={text}"]))["value"]
        _spell_out_type(tree, key)
        _spell_out_entry(tree, key)
        OmegaConf.update(tree, key, value, merge=True)
    except yaml.YAMLError as error:
        raise UserError(f"{key}: the value {text} is not valid YAML; put it in quotes") from error
    except (ValueError, TypeError, IndexError) as error:
        raise UserError(f"{key}: cannot be set to {text}: {str(error).splitlines()[0]}") from error


def _plain(node: Any) -> Any:
    """An OmegaConf node as plain dicts and lists, with its interpolations unresolved."""
    return OmegaConf.to_container(node)


def _spell_out_type(tree: DictConfig, key: str) -> None:
    """Expand a type that stands alone, so that `grpo.loss.clip_low=1` can override `loss: cispo`."""
    match = re.match(r"(grpo\.loss|domains\.[^.]+\.environment)\.", key)
    if not match:
        return
    written = OmegaConf.select(tree, match[1])
    if isinstance(written, str):
        OmegaConf.update(tree, match[1], {"type": written}, merge=False)


def _spell_out_entry(tree: DictConfig, key: str) -> None:
    """Expand a shorthand entry, so that `rewards.0.weight=2` can override `rewards: [math]`."""
    match = re.fullmatch(r"(data|domains\.[^.]+)\.(train|eval|rewards|tools)\.(\d+)\..+", key)
    if not match:
        return
    section_key, name, index_text = match.groups()
    section = OmegaConf.select(tree, section_key)
    if not isinstance(section, DictConfig) or name not in section:
        return
    if not OmegaConf.is_list(section[name]):
        section[name] = [_plain(section)[name]]
    index = int(index_text)
    if isinstance(section[name][index], str):
        main_key = "path" if name in ("train", "eval") else "type"
        section[name][index] = {main_key: _plain(section[name])[index]}


def _take_pixel_limits_from_environment(values: dict[str, Any]) -> None:
    for key in ("min_pixels", "max_pixels"):
        text = os.environ.get(key.upper(), "").strip()
        if not text:
            continue
        data = values.setdefault("data", {})
        if isinstance(data, dict) and data.get(key) is None:
            if not text.isdecimal() or int(text) == 0:
                raise UserError(f"${key.upper()} is '{text}'; it should be a whole number of pixels, as in 602112")
            data[key] = int(text)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: map_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [map_strings(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def _environment_references(written: Any) -> dict[KeyPath, str]:
    """The values that depend on the environment, as they were written, by their key paths.

    A value may depend on it through other keys. To find those, this resolves the config again with a marker in the
    place of each variable.
    """
    interpolations = dict(_interpolations(written, ()))
    if not any("oc.env:" in text for text in interpolations.values()):
        return {}
    marked = OmegaConf.create(map_strings(written, lambda text: text.replace("oc.env:", "vlrl.secret:")))
    references = {}
    for path, text in interpolations.items():
        if "oc.env:" in text or _holds_marker(marked, path):
            references[path] = text
    return references


def _interpolations(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(node, dict):
        for key, inner in node.items():
            yield from _interpolations(inner, (*path, key))
    elif isinstance(node, list):
        for index, inner in enumerate(node):
            yield from _interpolations(inner, (*path, index))
    elif isinstance(node, str) and "${" in node:
        yield path, node


def _holds_marker(marked: Any, path: KeyPath) -> bool:
    value = marked
    for key in path:
        value = value[key]
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    # The marker may lie at any depth of the value, so this looks for it in the value's repr.
    escaped_marker = repr(_SECRET).strip("'")
    return escaped_marker in repr(value)
