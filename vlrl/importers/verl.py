"""verl: the Hydra overrides of `python3 -m verl.trainer.main_ppo`, and of the recipes built on it."""

import glob
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from vlrl.data.read.formats import read_rows
from vlrl.errors import UserError
from vlrl.importers import common, shared, verl_keys
from vlrl.importers.reading import Given, read_hydra, read_template, split_options, without_launcher
from vlrl.importers.translation import Translation, count, flag, listed, number, positive_or_off, same, under, whole
from vlrl.importers.verl_keys import ACTOR, CORRECTION, MODEL, OPTIMIZER, OVERRIDES, REFERENCE, ROLLOUT, VALIDATION

ENGINES = ("megatron", *verl_keys.ON_FSDP)  # each has a config and a section of its name
STOCK_CONFIGS = ("ppo_trainer", *(f"ppo_{name}_trainer" for name in ENGINES))  # whose defaults are in verl_keys.py
STRATEGIES = same("dp", "fsdp", "fsdp2", *ENGINES)
ESTIMATORS = same("grpo", "rloo", "gdpo") | {
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus_baseline": "reinforce_pp",
    "reinforce_plus_plus": "no_baseline",
}
OVERLONG_BUFFERS = [f"{top}.overlong_buffer." for top in ("custom_reward_function", "reward_model")]
OVERLONG_BUFFERS += [f"{top}.reward_kwargs.overlong_buffer_cfg." for top in ("reward_model", "reward")]
LOSSES = {"vanilla": "clip", **same("gspo", "cispo", "sapo")}


class Scored(NamedTuple):
    """verl picks a reward by each row's data_source."""

    sources: str  # shell patterns; the first stands for absent files
    file_names: str  # a regular expression, by which absent files are guessed
    reward: dict[str, Any]


DOMAINS = {
    "gsm8k": Scored("openai/gsm8k", "gsm8k", {"type": "gsm8k"}),
    "math": Scored("DigitalLearningGmbH/MATH-lighteval lighteval/MATH */MATH-500", "math", shared.BOXED_MATH),
    "geo3k": Scored("hiyouga/geometry3k", "geo3k|geometry3k", shared.GEO3K),
    # verl gives 1 or -1. Within a group, only the distance between the two counts.
    "dapo": Scored("math_dapo math math_dapo_reasoning aime*", "dapo|aime", {"type": "math", "weight": 2.0}),
    "numina": Scored("numina_olympiads numina_*", "numina", {"type": "math"}),
}


def translate(words: Sequence[str]) -> Translation:
    rest = without_launcher(words, r"python[\d.]*|-m|[\w./]*main_\w+(\.py)?")
    options, overrides = split_options(rest, ("--config-path", "--config-name"))
    translation = Translation("verl", verl_keys.RELEASE, _read(options, overrides))
    if streams := translation.open_keys("async_training.*"):
        fix = "import the synchronous script, and raise rollout.max_lag_steps"
        raise UserError(f"{streams[0]}: vlrl trains on whole rollouts, not on a stream of samples; {fix}")
    estimator = translation.read("algorithm.adv_estimator", "gae", ESTIMATORS)
    shared.write_model(translation, "model.path", MODEL + "path")
    translation.apply(verl_keys.TABLE)
    shared.write_estimator(translation, estimator, "algorithm.adv_estimator")
    sizes = _data, _domains, _tools, _trainer, _engine, _length
    for step in (*sizes, _clip, _loss, _redraws, _kl, _teacher, _lora, _reference, _records):
        step(translation)
    return translation


def _read(options: dict[str, str], overrides: Sequence[str]) -> Given:
    name = options.get("--config-name", STOCK_CONFIGS[0]).removesuffix(".yaml")
    path = Path(options.get("--config-path", "config"), f"{name}.yaml")
    given = read_template(None if name in STOCK_CONFIGS else path, overrides)
    given.absent_files = [file for file in given.absent_files if Path(file).stem not in STOCK_CONFIGS]
    given.values |= options
    return given


def _data(translation: Translation) -> None:
    translation.require("data.train_files")
    names = {"prompt": ("data.prompt_key", "prompt"), "images": ("data.image_key", "images")}
    names["videos"] = "data.video_key", "videos"
    names["tag"] = "data.reward_fn_key", "data_source"
    columns = {role: name for role, (key, usual) in names.items() if (name := translation.read(key, usual)) != usual}
    for target, split in (("data.train", "train"), ("data.eval", "val")):
        keys = f"data.{split}_files", f"data.{split}_max_samples"
        paths = translation.read(keys[0], [], listed)
        options: dict[str, Any] = {"columns": columns} if columns else {}
        if paths and (limit := translation.read(keys[1], -1, positive_or_off)):
            options["limit"] = math.ceil(limit / len(paths))
            if len(paths) > 1:
                translation.notes.append(f"{keys[1]}: vlrl limits each file by itself, so each gets an equal share")
        sources = [{"path": str(path), **options} for path in paths]
        shared.write_data(translation, target, sources, *keys, *(key for key, _ in names.values()))
    keys = "data.filter_overlong_prompts", "data.truncation"
    translation.write("data.seed", translation.read("data.seed", 42), "data.seed")
    skips = translation.read(keys[0], False, flag)
    cuts = translation.read(keys[1], "error") != "error"
    translation.write("data.on_overlong", "skip" if skips or cuts else "error", *keys)
    if cuts and not skips:
        translation.notes.append(f"{keys[1]}: {common.NEVER_CUT}")


def _data_sources(translation: Translation, key: str) -> Counter[str] | None:
    """Rows by data source; None when a file is absent."""
    import pyarrow.parquet as pq  # slow to import

    rows_by_source: Counter[str] = Counter()
    column = translation.read("data.reward_fn_key", "data_source", str)
    for written in translation.read(key, [], listed):
        path = os.path.expanduser(str(written))
        if not (files := [path] if os.path.exists(path) else glob.glob(path)):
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
        if path := translation.read(prefix + "path", None, str):
            where = re.sub(r"^file://", "", path) if "pkg://" not in path else path[6:].replace("/", ".")
            name = translation.read(prefix + "name", "compute_score", str)
            target = "domains.all.rewards"
            options, keys = translation.subtree(prefix + "reward_kwargs.")
            reward = shared.adapted_reward(translation, target, "verl", where, name)
            reward |= {"reward_kwargs": options} if options else {}
            translation.write(target, _gdpo_parts(translation, reward), prefix + "path", prefix + "name", *keys)
            return True
    return False


def _gdpo_parts(translation: Translation, reward: dict[str, Any]) -> list[dict[str, Any]]:
    """verl's GDPO standardises the keys of one function's result, and vlrl's standardises each reward."""
    keys = "algorithm.gdpo_reward_keys", "algorithm.gdpo_reward_weights"
    names = translation.read(keys[0], [], listed)
    if not names or translation.value("grpo.advantage.estimator", None) != "gdpo":
        return [reward]
    weights = translation.read(keys[1], [1.0] * len(names), listed)
    if len(weights) != len(names):
        raise UserError(f"{keys[1]} has {len(weights)} values, and {keys[0]} has {len(names)}")
    translation.write("domains.all.rewards", [], *keys)
    pairs = zip(names, weights, strict=True)
    return [reward | {"name": name, "result_key": name, "weight": weight} for name, weight in pairs]


def _tools(translation: Translation) -> None:
    prefix = ROLLOUT + "multi_turn."
    keys = prefix + "enable", prefix + "tool_config_path", prefix + "max_assistant_turns", prefix + "max_user_turns"
    loop = ROLLOUT + "agent.default_agent_loop"
    if not translation.read(keys[0], False, flag) and translation.read(loop) != "tool_agent":
        return
    if not (path := translation.read(keys[1], translation.read(prefix + "function_tool_path"), str)):
        raise UserError(f"{keys[0]}: vlrl takes more turns only to call tools, and {keys[1]} is not set")
    tools = [_tool(entry) for entry in _listed_tools(path, keys[1])] or [{"type": "my_tools.py:tool"}]
    if mine := [tool["type"] for tool in tools if tool["type"] != "zoom"]:
        translation.mark((), f"write the tools of {path} as functions: {', '.join(mine)}; see docs/tools.md")
    turns, replies = (translation.read(key, None, count) for key in keys[2:])
    limits = [limit for limit in (turns, replies and replies + 1) if limit]
    shared.write_tools(translation, tools, min(limits, default=None), *keys, prefix + "function_tool_path")


def _listed_tools(path: str, key: str) -> list[Any]:
    if not os.path.isfile(path) or path.endswith(".py"):
        return []
    tools = read_hydra(Path(path), []).values.get("tools")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) and "class_name" in tool for tool in tools):
        raise UserError(f"{key}: {path} should have a list of `tools`, each with a class_name")
    return tools


def _tool(entry: dict[str, Any]) -> dict[str, Any]:
    kind = str(entry["class_name"]).rpartition(".")[2]
    return shared.ZOOM if kind == "ImageZoomInTool" else {"type": f"my_tools.py:{kind}"}


def _guessed_sources(translation: Translation, key: str) -> Counter[str]:
    """Guess each `data_source` from the last part of its path that names one. "dapo-math" is DAPO's."""
    rows_by_source: Counter[str] = Counter()
    for path in translation.read(key, [], listed):
        for part in reversed(Path(str(path).lower()).parts):
            if named := [scored for scored in DOMAINS.values() if re.search(scored.file_names, part)]:
                rows_by_source[named[-1].sources.split()[0]] += 1
                break
    return rows_by_source


def _domains(translation: Translation) -> None:
    if _custom_reward(translation):
        return
    keys = "data.train_files", "data.val_files"
    trained, evaluated = (_data_sources(translation, key) for key in keys)
    if trained is None or evaluated is None:
        trained = trained or _guessed_sources(translation, keys[0]) or Counter(["unknown"])
        evaluated = evaluated or _guessed_sources(translation, keys[1])
        translation.mark("domains", "verl picks rewards by the data's data_source, guessed here from the files' names")
    domains: dict[str, list[str]] = {}
    rewards = {}
    for tag in sorted(trained | evaluated):
        known = (name for name, scored in DOMAINS.items() if any(fnmatchcase(tag, p) for p in scored.sources.split()))
        if name := next(known, ""):
            rewards[name] = DOMAINS[name].reward
        domains.setdefault(name or tag.replace("/", "_"), []).append(tag)
    for name, tags in domains.items():
        target = ("domains", name, "rewards")
        if trained.keys().isdisjoint(tags):
            translation.write(("domains", name, "probability"), 0, keys[1])
        translation.write(("domains", name, "tags"), tags, *keys)
        translation.write(target, [rewards.get(name) or shared.placeholder_reward(translation, target, name)], *keys)
    if "geo3k" in rewards:
        translation.notes.append(f"verl {common.GEO3K_LAYOUT}")


def _trainer(translation: Translation) -> None:
    shared.write_sizes(translation, "data.train_batch_size", ACTOR + "ppo_mini_batch_size")
    shared.write_betas(translation, OVERRIDES, translation.value("train.betas"))
    default = next((name for name in ENGINES if name in translation.read("--config-name", "")), "fsdp")
    engine = translation.read(ACTOR + "strategy", translation.read("model_engine", default), STRATEGIES)
    backend = "megatron" if engine == "megatron" else "torch"
    translation.write("train.backend", backend, ACTOR + "strategy", "model_engine", "--config-name", "--config-path")
    translation.apply(verl_keys.MEGATRON if backend == "megatron" else verl_keys.FSDP)
    prefix = ACTOR + (f"{engine}." if engine in ENGINES else "fsdp_config.")
    keys = ACTOR + "grad_clip", OPTIMIZER + "clip_grad"
    first, second = reversed(keys) if backend == "megatron" else keys
    norm = translation.read(first, translation.read(second, 1.0), positive_or_off)
    translation.write("train.max_grad_norm", norm, *keys)
    if backend == "megatron":
        shared.write_parallel(translation, "train", prefix, sequence_default=True)
        if translation.value("train.schedule") == "constant":
            translation.ignore("the learning rate is constant", OPTIMIZER + "lr_decay_steps")
    else:
        share = "min_lr_factor" if engine == "torchtitan" else "min_lr_ratio"
        shared.write_lowest_rate(translation, OPTIMIZER + share)
    if engine in verl_keys.ON_FSDP:
        translation.apply(verl_keys.ON_FSDP[engine])
    shared.write_offload(translation, prefix + "param_offload", prefix + "optimizer_offload")
    if backend == "torch" and translation.read(prefix + "offload_policy", False, flag):
        translation.write("train.offload", "all")


def _engine(translation: Translation) -> None:
    """The one-step-off recipe generates the next rollout on GPUs of its own."""
    keys = "rollout.nnodes", "rollout.n_gpus_per_node"
    if not translation.open_keys(*keys):
        return
    devices = translation.read(keys[0], 1, count) * translation.read(keys[1], 8, count)
    tensor = translation.value("rollout.parallel.tensor")
    replicas = shared.divide(devices, tensor, " x ".join(keys), ROLLOUT + "tensor_model_parallel_size")
    translation.write("rollout.colocate", False, "actor_rollout_ref.hybrid_engine", *keys)
    translation.write("rollout.max_lag_steps", 1, *keys)
    translation.write("rollout.replicas", replicas, *keys)


def _length(translation: Translation) -> None:
    limits = "trainer.total_training_steps", "trainer.total_epochs"
    steps = translation.read(limits[0], None, count)
    epochs = translation.read(limits[1], 30, count)
    sources = _data_sources(translation, "data.train_files") if steps else None
    if steps and sources is None and limits[1] in translation.given:
        translation.notes.append(f"verl also stops after {epochs} epoch(s); lower train.steps if that comes first")
    if steps and not (sources and epochs * (sources.total() // translation.value("rollout.prompts_per_step")) < steps):
        translation.write("train.steps", steps, *limits)
    else:  # verl stops at whichever comes first
        translation.write("train.epochs", epochs, *limits)
    steps_key = OPTIMIZER + "lr_warmup_steps"
    share_key = OPTIMIZER + "lr_warmup_steps_ratio"
    share = translation.read(share_key, 0, number)
    shared.write_warmup(translation, translation.read(steps_key, 0, whole), share, steps, steps_key, share_key)


def _kl(translation: Translation) -> None:
    switch = ACTOR + "use_kl_loss"
    weight = ACTOR + "kl_loss_coef"
    in_loss = translation.read(switch, False, flag)
    translation.write("grpo.kl_coef", translation.read(weight, 0.001) if in_loss else 0.0, switch, weight)
    switch = "algorithm.use_kl_in_reward"
    weight = "algorithm.kl_ctrl.kl_coef"
    if not in_loss and translation.read(weight) and translation.read(switch) is None:
        translation.refuse(weight, f"{common.BY_RELEASE}set {switch} too")
    # RLOO and REINFORCE++ are published with KL in the reward. Under GRPO that is a choice, and is refused.
    is_usual = translation.value("grpo.advantage.estimator", None) in ("rloo", "reinforce_pp")
    if is_usual and not translation.value("grpo.kl_coef") and translation.read(switch, False, flag):
        translation.write("grpo.kl_coef", translation.read(weight, 0.001, number), switch, weight)
        shared.write_kl_in_reward(translation, "algorithm.kl_penalty")


def _teacher(translation: Translation) -> None:
    if not translation.read("distillation.enabled", False, flag):
        return
    prefix = "distillation.distillation_loss."
    paths = [key for key in translation.open_keys("distillation.teacher_model*.model_path") if translation.read(key)]
    if len(paths) != 1:
        raise UserError(f"distillation.teacher_models: vlrl distils from one teacher, and {len(paths)} are named")
    keys = under(prefix, "loss_mode", "use_policy_gradient", "distillation_loss_coef", "use_task_rewards")
    mode, by_gradient, weight, with_rewards = keys
    estimator = translation.read(mode, "k3", same("kl", "k1", "mse", "k2", "low_var_kl", "k3"))
    if not (translation.read(by_gradient) and estimator in ("kl", "k1")):
        translation.notes.append(f"{mode}: vlrl estimates the reverse KL as k1, by the policy gradient")
    has_rewards = translation.read(with_rewards, True, flag)
    coefficient = translation.read(weight, 1.0, number) if has_rewards else 1.0
    shared.write_teacher(translation, paths[0], coefficient, "distillation.enabled", *keys)
    if not has_rewards:
        shared.only_log_rewards(translation, with_rewards)
    placement = under("distillation.*", "nnodes", "n_gpus_per_node", "name", "gpu_memory_utilization", "max_model_len")
    translation.ignore("the teacher runs as `reference` says", *placement)


def _clip(translation: Translation) -> None:
    """A side takes `clip_ratio` where it is null. Where it is not written, only early releases do."""
    both = ACTOR + "clip_ratio"
    ratio = translation.read(both, 0.2, number)
    for side, conversion in (("low", shared.clip_low), ("high", number)):
        key = f"{both}_{side}"
        if ratio != 0.2 and key not in translation.given:
            translation.refuse(both, f"{common.BY_RELEASE}set {key} too")
        translation.write(f"grpo.clip_{side}", translation.read(key, ratio, conversion), both, key)


def _loss(translation: Translation) -> None:
    key = ACTOR + "policy_loss.loss_mode"
    loss = translation.read(key, "vanilla", LOSSES)
    shared.write_loss(translation, loss, key, {name: ACTOR + name for name in ("tau_pos", "tau_neg")})
    if loss in ("gspo", "sapo"):
        translation.write("grpo.aggregation", "seq_mean_token_mean", key)
    level = CORRECTION + "rollout_is"
    threshold = CORRECTION + "rollout_is_threshold"
    if translation.read(level, None, same("token")):
        translation.write("grpo.importance_cap", translation.read(threshold, 2.0, number), level, threshold)
    key = ACTOR + "tis_imp_ratio_cap"
    if cap := translation.read(key, -1, positive_or_off):
        translation.write("grpo.importance_cap", cap, key)
    translation.ignore(common.FEATURE_IS_OFF, key)
    for prefix in OVERLONG_BUFFERS:
        switch, tokens, factor, log = under(prefix, "enable", "len", "penalty_factor", "log")
        if translation.read(switch, False, flag):
            buffer = {"tokens": translation.require(tokens), "factor": translation.require(factor)}
            translation.write("grpo.overlong_buffer", buffer, switch, tokens, factor)
        translation.ignore("the overlong buffer is off, or this only logs it", switch, tokens, factor, log)


def _redraws(translation: Translation) -> None:
    switch, limit, metric = under("algorithm.filter_groups.", "enable", "max_num_gen_batches", "metric")
    is_on = translation.read(switch, False, flag)
    shared.write_redraws(translation, is_on, translation.read(limit, 0, whole), switch, limit)
    if is_on:
        translation.ignore("vlrl draws as many prompts as it needs", "data.gen_batch_size")
    else:
        translation.ignore(common.FEATURE_IS_OFF, metric)
        translation.expect("data.gen_batch_size", translation.value("rollout.prompts_per_step"))


def _lora(translation: Translation) -> None:
    if translation.read(MODEL + "lora.rank", 0):  # Megatron's keys
        keys = under(MODEL + "lora.", "rank", "alpha", "target_modules", "exclude_modules")
        alpha = 32
        if translation.read(key := MODEL + "lora.freeze_vision_model", True, flag):
            translation.write("model.freeze_vision", True, key)
        translation.ignore(common.FEATURE_IS_OFF, MODEL + "lora_rank", MODEL + "lora_alpha", MODEL + "target_modules")
    else:
        keys = under(MODEL, "lora_rank", "lora_alpha", "target_modules", "exclude_modules")
        alpha = 16
    shared.write_lora(translation, keys, translation.read(keys[0], 0, whole), translation.read(keys[1], alpha))


def _reference(translation: Translation) -> None:
    if translation.value("train.backend") == "megatron":
        shared.write_parallel(translation, "reference", REFERENCE + "megatron.", sequence_default=True)
        key = REFERENCE + "megatron.param_offload"
        translation.write("reference.offload", translation.read(key, False, {True: "all", False: "none"}), key)
    else:  # verl keeps an FSDP reference in host memory, whatever this key says
        translation.write("reference.offload", "all", REFERENCE + "fsdp_config.param_offload")


def _records(translation: Translation) -> None:
    keys = VALIDATION + "do_sample", VALIDATION + "temperature"
    temperature = translation.read(keys[1], 0.0) if translation.read(keys[0], False, flag) else 0.0
    translation.write("eval.temperature", temperature, *keys)
    every = translation.read("trainer.test_freq", -1, positive_or_off)
    first = translation.value("eval.before_training")
    translation.write("eval.every_steps", every or (None if first else 0), "trainer.test_freq")
    shared.write_trackers(translation, "trainer.logger", ["console", "wandb"], "trainer.project_name", "verl_examples")
