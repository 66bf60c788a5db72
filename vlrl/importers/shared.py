"""Steps that several frameworks have in common."""

import glob
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlrl.errors import UserError
from vlrl.importers import common
from vlrl.importers.translation import Target, Translation, count, flag, listed, number, positive_or_off, same

AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "seq_mean_token_mean",
    "seq-mean-token-sum": "seq_mean_token_sum",
    "seq-mean-token-sum-norm": "constant",
}
DTYPES = {"bf16": "bfloat16", "fp32": "float32", **same("bfloat16", "float32")}
SCHEDULES = same("constant", "linear", "cosine")
RECOMPUTE = same("none", "selective", "full")
BOXED_MATH = {"type": "math", "require_boxed": True}
GEO3K = BOXED_MATH | {"weight": 0.9}
KL_ESTIMATORS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3", **same("k1", "abs", "k2", "k3")}
REDRAWS_FOR_NO_LIMIT = 10
ZOOM = {"type": "zoom", "name": "image_zoom_in_tool"}
# Megatron's names of fused layers, and those that they stand for in a Hugging Face model.
_FUSED_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}
_TOWER = re.compile(r"visual|vision")
_PARALLEL_KEYS = {"tensor": "tensor_model", "pipeline": "pipeline_model", "context": "context"}


def is_present(path: str) -> bool:
    path = os.path.expanduser(path)
    return os.path.exists(path) or bool(glob.glob(path))


def is_hub_name(path: str) -> bool:
    has_suffix = path.endswith((".parquet", ".json", ".jsonl", ".arrow", ".csv", ".tsv", ".xlsx"))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", path)) and not has_suffix


def model_kind(path: str) -> str:
    """The `model_type` of a model's folder, or else the model's name."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((Path(path).expanduser() / "config.json").read_bytes())["model_type"])
    return Path(path).name


def write_model(translation: Translation, target: str, key: str) -> None:
    path = translation.require(key, str)
    translation.write(target, path, key)
    if not is_present(path) and not is_hub_name(path):
        translation.mark(target, f"{path} was not found; give the model's folder or hub name")


def write_data(translation: Translation, target: str, sources: Sequence[dict[str, Any]], *keys: str) -> None:
    translation.write(target, [source if len(source) > 1 else source["path"] for source in sources], *keys)
    paths = (source["path"] for source in sources)
    absent = [path for path in paths if not is_present(path) and not is_hub_name(path)]
    if absent:
        translation.mark(target, f"not found: {', '.join(absent)}")


def write_system_text(translation: Translation, key: str) -> None:
    """The source gives its system prompt as text, and vlrl reads it from a file, which the user must write."""
    text = translation.read(key, None, str)
    if text:
        translation.write("data.system_prompt_file", "system_prompt.txt", key)
        translation.mark("data.system_prompt_file", f"save this text in the file: {text}")


def placeholder_reward(translation: Translation, target: Target, name: str) -> dict[str, Any]:
    """Stands for a reward whose code has another framework's signature. Training refuses it until it exists."""
    function = re.sub(r"\W|^(?=\d)", "_", name)
    translation.mark(target, f"write {name} as {function}(sample) in my_rewards.py; see docs/rewards.md")
    return {"type": f"my_rewards.py:{function}"}


def adapted_reward(translation: Translation, target: Target, adapter: str, where: str, name: str) -> dict[str, Any]:
    """Runs the user's function as it is, with the arguments that its framework gave it."""
    if where.endswith(".py") and not is_present(where):
        translation.mark(target, f"{where} was not found")
    return {"type": adapter, "function": f"{where}:{name}"}


def clip_low(value: Any) -> float:
    """A ratio is never below 0, so any value from 1 up turns the lower clip off."""
    return min(number(value), 1.0)


def write_estimator(translation: Translation, estimator: str, *keys: str) -> None:
    """`estimator` is one of vlrl's, or `no_baseline` for the REINFORCE++ that subtracts no group's mean."""
    if estimator == "grpo":
        translation.ignore("it is vlrl's default", *keys)
        return
    if estimator == "no_baseline":
        if translation.value("rollout.completions_per_prompt") == 1:
            raise UserError(f"{keys[0]}: vlrl's REINFORCE++ compares a prompt's completions; sample more than one")
        translation.mark("grpo.advantage.estimator", "vlrl's REINFORCE++ subtracts each group's mean reward first")
    scale, origin = translation.entries["grpo", "advantage", "scale"]
    if origin in translation.given and (scale == "none") != (estimator == "rloo"):
        translation.refuse(origin, f"in vlrl, {estimator} has its paper's scaling, and no other; remove it")
    translation.drop("the estimator has its own scaling", "grpo.advantage.scale")
    translation.write("grpo.advantage.estimator", "reinforce_pp" if estimator == "no_baseline" else estimator, *keys)


def write_loss(translation: Translation, loss: str, key: str, taus: Mapping[str, str]) -> None:
    """`loss` is clip, gspo, cispo or sapo. `taus` gives the source's keys for SAPO's options."""
    if loss == "clip":
        translation.ignore("it is vlrl's default", key)
    elif loss == "gspo":
        translation.write("grpo.dual_clip", None, key)
        translation.write("grpo.ratio_level", "sequence", key)
    elif loss == "cispo":
        translation.drop("CISPO has no dual clip", "grpo.dual_clip")
        translation.write("grpo.loss", "cispo", key)
    else:
        for target in ("grpo.dual_clip", "grpo.clip_low", "grpo.clip_high"):
            translation.drop("SAPO clips nothing", target)
        given = {name: translation.read(theirs, None, number) for name, theirs in taus.items()}
        options = {name: tau for name, tau in given.items() if tau is not None}
        translation.write("grpo.loss", {"type": "sapo", **options}, key, *taus.values())


def write_kl_in_reward(translation: Translation, *keys: str) -> None:
    """k1 in the reward has the gradient of k2 in the loss. `keys` include any that names the source's estimator."""
    for key in keys:
        translation.read(key, "kl", same("kl", "k1"))
    translation.write("grpo.kl_estimator", "k2", *keys)
    translation.mark("grpo.kl_coef", "the source takes KL out of the reward; vlrl adds it to the loss, so check this")


def write_teacher(translation: Translation, path_key: str, coefficient: float, *keys: str) -> None:
    write_model(translation, "grpo.distill.path", path_key)
    translation.write("grpo.distill.coef", coefficient, *keys)


def only_log_rewards(translation: Translation, *keys: str) -> None:
    """Give the rewards weight 0, for a run that learns from its teacher alone. They still score held-out rows."""
    for target in reward_targets(translation):
        translation.write(target, [reward | {"weight": 0} for reward in translation.value(target)], *keys)


def write_tools(translation: Translation, tools: list[dict[str, Any]], turns: int | None, *keys: str) -> None:
    for *domain, _ in reward_targets(translation):
        translation.write((*domain, "tools"), tools, *keys)
        if turns:
            translation.write((*domain, "max_turns"), turns, *keys)
        reason = "a reward reads the last turn only, so add {type: tool_use} to pay for calls; see docs/tools.md"
        translation.mark((*domain, "rewards"), reason)


def reward_targets(translation: Translation) -> list[tuple[str, ...]]:
    return [target for target in translation.entries if target[0] == "domains" and target[2:] == ("rewards",)]


def write_redraws(translation: Translation, is_on: bool, limit: Any, *keys: str) -> None:
    if is_on and not positive_or_off(limit):
        limit = REDRAWS_FOR_NO_LIMIT
        translation.notes.append(f"{keys[-1]}: vlrl needs a limit on the draws of a step, and takes {limit}")
    translation.write("grpo.dynamic_sampling_attempts", limit if is_on else 1, *keys)


def write_offload(translation: Translation, weights_key: str, optimizer_key: str) -> None:
    offload = translation.read(optimizer_key, False, {True: "optimizer", False: "none"})
    if translation.read(weights_key, False, flag):
        offload = "all"
    translation.write("train.offload", offload, weights_key, optimizer_key)


def write_betas(translation: Translation, prefix: str, usual: Sequence[float]) -> None:
    first = f"{prefix}adam_beta1"
    second = f"{prefix}adam_beta2"
    betas = [translation.read(first, usual[0]), translation.read(second, usual[1])]
    translation.write("train.betas", betas, first, second)


def write_sizes(translation: Translation, rollout_key: str, update_key: str) -> None:
    """verl and EasyR1 name their devices alike, and count their batches in prompts."""
    nodes = "trainer.nnodes"
    per_node = "trainer.n_gpus_per_node"
    ranks = translation.read(nodes, 1, count) * translation.read(per_node, 8, count)
    translation.write("train.ranks", ranks, nodes, per_node)
    prompts = translation.value("rollout.prompts_per_step")
    updates = divide(prompts, translation.read(update_key, 256, count), rollout_key, update_key)
    translation.write("train.updates_per_step", updates, update_key)


def write_lowest_rate(translation: Translation, share_key: str) -> None:
    rate = translation.read(share_key, 0.0, number) * translation.value("train.learning_rate")
    translation.write("train.min_learning_rate", rate, share_key)


def write_lora(translation: Translation, keys: Sequence[str], rank: int, alpha: float) -> None:
    """`keys` are those of the rank, alpha, target layers and, if the source has one, excluded layers."""
    rank_key, _, targets_key, *excluded_keys = keys
    if not rank:
        translation.write("model.lora", None, rank_key)
        translation.ignore(common.FEATURE_IS_OFF, *keys)
        return
    entries = translation.read(targets_key, "all-linear", listed)
    names = re.findall(r"[^,\s]+", ",".join(map(str, entries)))
    targets: str | list[str] = "all-linear"
    if "all-linear" not in names and "all" not in names:
        targets = [layer for name in names for layer in _FUSED_LAYERS.get(name, [name])]
    translation.write("model.lora", {"rank": rank, "alpha": alpha, "targets": targets}, *keys)
    for key in excluded_keys:
        excluded = translation.read(key, [], listed)
        if excluded:
            if not all(_TOWER.search(str(pattern)) for pattern in excluded):
                raise UserError(
                    f"{key}: vlrl can exclude only the vision tower; list the layers to train in {targets_key}"
                )
            translation.write("model.freeze_vision", True, key)


def write_parallel(translation: Translation, section: str, prefix: str, sequence_default: bool = False) -> int:
    """Translate Megatron's parallel sizes under `prefix`. Returns the ranks that one copy of the model takes."""
    sizes = {}
    for name, theirs in _PARALLEL_KEYS.items():
        key = f"{prefix}{theirs}_parallel_size"
        sizes[name] = translation.read(key, 1, count)
        translation.write(f"{section}.parallel.{name}", sizes[name], key)
    key = f"{prefix}sequence_parallel"
    sequence = translation.read(key, sequence_default, flag)
    translation.write(f"{section}.parallel.sequence", sequence and sizes["tensor"] > 1, key)
    return math.prod(sizes.values())


def divide(total: int, part: int, total_name: str, part_name: str) -> int:
    if total % part:
        raise UserError(f"{total_name} ({total}) must be a multiple of {part_name} ({part})")
    return total // part


def in_steps(translation: Translation, updates: float, key: str) -> int:
    """vlrl counts rollouts where some sources count optimizer updates."""
    per_step = translation.value("train.updates_per_step") * translation.value("train.passes_per_step")
    steps = math.ceil(updates / per_step)
    if updates % per_step and key in translation.given:
        translation.notes.append(f"{key}: {updates:g} updates are rounded up to {steps} rollout(s) of {per_step}")
    return steps


def write_warmup(translation: Translation, steps: int, share: float, total_steps: int | None, *keys: str) -> None:
    """A number of steps above 0 wins over a share of the run."""
    translation.write("train.warmup_steps", steps if steps > 0 else int(share * (total_steps or 0)), *keys)
    if steps <= 0 and share and total_steps is None:
        reason = f"set it to {share:g} of the run's steps, which are epochs x rows / rollout.prompts_per_step"
        translation.mark("train.warmup_steps", reason)


def write_trackers(translation: Translation, key: str, default: Any, project_key: str, project: str) -> None:
    names = [str(name) for name in translation.read(key, default, listed)]
    known = ("tensorboard", "wandb", "console", "stdout", "file", "none")
    others = [name for name in names if name not in known]
    if others:
        translation.notes.append(f"{key}: vlrl does not log to {', '.join(others)}, so TensorBoard takes its place")
    translation.write("tracking.tensorboard", "tensorboard" in names or bool(others), key)
    if "wandb" in names:
        translation.write("tracking.wandb", {"project": translation.read(project_key, project)}, key, project_key)
    else:
        translation.write("tracking.wandb", False, key)


def write_tensorboard_folder(translation: Translation, key: str) -> None:
    if not translation.value("tracking.tensorboard"):
        return
    folder = translation.read(key)
    if folder:
        translation.write("tracking.tensorboard", folder, key)
