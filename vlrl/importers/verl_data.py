"""verl's data files, and the rewards that it picks by their `data_source`."""

import glob
import math
import os
import re
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from vlrl.data.read.formats import read_rows
from vlrl.errors import UserError
from vlrl.importers import common, shared
from vlrl.importers.translation import Translation, flag, listed, positive_or_off

# For each role of a column, these are the key that names it and that key's default.
COLUMNS = {
    "prompt": ("data.prompt_key", "prompt"),
    "images": ("data.image_key", "images"),
    "videos": ("data.video_key", "videos"),
    "tag": ("data.reward_fn_key", "data_source"),
}


class Scored(NamedTuple):
    """verl picks a reward by each row's data_source."""

    sources: str
    """Shell patterns of data sources. The first also stands for the rows of a file that is absent."""
    file_names: str
    """A regular expression, by which the source of an absent file is guessed from its path."""
    reward: dict[str, Any]


DOMAINS = {
    "gsm8k": Scored("openai/gsm8k", "gsm8k", {"type": "gsm8k"}),
    "math": Scored("DigitalLearningGmbH/MATH-lighteval lighteval/MATH */MATH-500", "math", shared.BOXED_MATH),
    "geo3k": Scored("hiyouga/geometry3k", "geo3k|geometry3k", shared.GEO3K),
    # verl gives 1 or -1. Within a group, only the distance between the two counts.
    "dapo": Scored("math_dapo math math_dapo_reasoning aime*", "dapo|aime", {"type": "math", "weight": 2.0}),
    "numina": Scored("numina_olympiads numina_*", "numina", {"type": "math"}),
}


def translate_data(translation: Translation) -> None:
    translation.require("data.train_files")
    column_keys = [key for key, _ in COLUMNS.values()]
    columns = {}
    for role, (key, usual) in COLUMNS.items():
        name = translation.read(key, usual)
        if name != usual:
            columns[role] = name
    for target, split in (("data.train", "train"), ("data.eval", "val")):
        files_key = f"data.{split}_files"
        limit_key = f"data.{split}_max_samples"
        paths = translation.read(files_key, [], listed)
        options: dict[str, Any] = {"columns": columns} if columns else {}
        limit = translation.read(limit_key, -1, positive_or_off) if paths else None
        if limit:
            options["limit"] = math.ceil(limit / len(paths))
            if len(paths) > 1:
                translation.notes.append(f"{limit_key}: vlrl limits each file by itself, so each gets an equal share")
        sources = [{"path": str(path), **options} for path in paths]
        shared.write_data(translation, target, sources, files_key, limit_key, *column_keys)
    translation.write("data.seed", translation.read("data.seed", 42), "data.seed")
    skips = translation.read("data.filter_overlong_prompts", False, flag)
    cuts = translation.read("data.truncation", "error") != "error"
    on_overlong = "skip" if skips or cuts else "error"
    translation.write("data.on_overlong", on_overlong, "data.filter_overlong_prompts", "data.truncation")
    if cuts and not skips:
        translation.notes.append(f"data.truncation: {common.NEVER_CUT}")


def count_data_sources(translation: Translation, key: str) -> Counter[str] | None:
    """Count the rows of each data source. The result is None if a file is absent."""
    import pyarrow.parquet as pq  # It is slow to import.

    rows_by_source: Counter[str] = Counter()
    column = translation.read("data.reward_fn_key", "data_source", str)
    for written in translation.read(key, [], listed):
        path = os.path.expanduser(str(written))
        files = [path] if os.path.exists(path) else glob.glob(path)
        if not files:
            return None
        for file in files:
            try:
                if file.endswith((".json", ".jsonl")):
                    rows_by_source.update(str(row[column]) for row in read_rows(file, file))
                else:
                    rows_by_source.update(map(str, pq.read_table(file, columns=[column])[column].to_pylist()))
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise UserError(f"{key}: {file} is not parquet or JSON with a {column} column") from error
    return rows_by_source


def _custom_reward(translation: Translation) -> bool:
    for prefix in ("reward.custom_reward_function.", "custom_reward_function."):
        path = translation.read(prefix + "path", None, str)
        if path:
            where = path.removeprefix("file://")
            if "pkg://" in path:
                where = path[len("pkg://") :].replace("/", ".")
            name = translation.read(prefix + "name", "compute_score", str)
            target = "domains.all.rewards"
            options, keys = translation.subtree(prefix + "reward_kwargs.")
            reward = shared.adapted_reward(translation, target, "verl", where, name)
            if options:
                reward["reward_kwargs"] = options
            translation.write(target, _gdpo_parts(translation, reward), prefix + "path", prefix + "name", *keys)
            return True
    return False


def _gdpo_parts(translation: Translation, reward: dict[str, Any]) -> list[dict[str, Any]]:
    """verl's GDPO standardises the keys of one function's result, and vlrl's standardises each reward."""
    names_key = "algorithm.gdpo_reward_keys"
    weights_key = "algorithm.gdpo_reward_weights"
    names = translation.read(names_key, [], listed)
    if not names or translation.value("grpo.advantage.estimator", None) != "gdpo":
        return [reward]
    weights = translation.read(weights_key, [1.0] * len(names), listed)
    if len(weights) != len(names):
        raise UserError(f"{weights_key} has {len(weights)} values, and {names_key} has {len(names)}")
    translation.write("domains.all.rewards", [], names_key, weights_key)
    pairs = zip(names, weights, strict=True)
    return [reward | {"name": name, "result_key": name, "weight": weight} for name, weight in pairs]


def _guessed_sources(translation: Translation, key: str) -> Counter[str]:
    """Guess each `data_source` from the last part of its path that names one. "dapo-math" is DAPO's."""
    rows_by_source: Counter[str] = Counter()
    for path in translation.read(key, [], listed):
        for part in reversed(Path(str(path).lower()).parts):
            named = [scored for scored in DOMAINS.values() if re.search(scored.file_names, part)]
            if named:
                rows_by_source[named[-1].sources.split()[0]] += 1
                break
    return rows_by_source


def _known_domain(tag: str) -> str | None:
    """The name in `DOMAINS` of the reward that verl gives this data source, if it has one."""
    for name, scored in DOMAINS.items():
        if any(fnmatchcase(tag, pattern) for pattern in scored.sources.split()):
            return name
    return None


def translate_domains(translation: Translation) -> None:
    if _custom_reward(translation):
        return
    keys = ("data.train_files", "data.val_files")
    trained = count_data_sources(translation, "data.train_files")
    evaluated = count_data_sources(translation, "data.val_files")
    if trained is None or evaluated is None:
        trained = trained or _guessed_sources(translation, "data.train_files") or Counter(["unknown"])
        evaluated = evaluated or _guessed_sources(translation, "data.val_files")
        translation.mark("domains", "verl picks rewards by the data's data_source, guessed here from the files' names")
    domains: dict[str, list[str]] = {}
    rewards = {}
    for tag in sorted(trained | evaluated):
        name = _known_domain(tag)
        if name:
            rewards[name] = DOMAINS[name].reward
        domains.setdefault(name or tag.replace("/", "_"), []).append(tag)
    for name, tags in domains.items():
        target = ("domains", name, "rewards")
        if trained.keys().isdisjoint(tags):
            translation.write(("domains", name, "probability"), 0, "data.val_files")
        translation.write(("domains", name, "tags"), tags, *keys)
        reward = rewards.get(name) or shared.placeholder_reward(translation, target, name)
        translation.write(target, [reward], *keys)
    if "geo3k" in rewards:
        translation.notes.append(f"verl {common.GEO3K_LAYOUT}")
