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

ENGINES = ("megatron", *verl_keys.ON_FSDP)  # Each has a config and a section of its name.
# The defaults of these configs are in verl_keys.py.
STOCK_CONFIGS = ("ppo_trainer", *(f"ppo_{name}_trainer" for name in ENGINES))
STRATEGIES = same("dp", "fsdp", "fsdp2", *ENGINES)
ESTIMATORS = same("grpo", "rloo", "gdpo") | {
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus_baseline": "reinforce_pp",
    "reinforce_plus_plus": "no_baseline",
}
OVERLONG_BUFFERS = [f"{top}.overlong_buffer." for top in ("custom_reward_function", "reward_model")]
OVERLONG_BUFFERS += [f"{top}.reward_kwargs.overlong_buffer_cfg." for top in ("reward_model", "reward")]
# For each role of a column, these are the key that names it and that key's default.
COLUMNS = {
    "prompt": ("data.prompt_key", "prompt"),
    "images": ("data.image_key", "images"),
    "videos": ("data.video_key", "videos"),
    "tag": ("data.reward_fn_key", "data_source"),
}
LOSSES = {"vanilla": "clip", **same("gspo", "cispo", "sapo")}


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
    for step in (_data, _domains, _tools, _trainer, _engine, _length):
        step(translation)
    for step in (_clip, _loss, _redraws, _kl, _teacher, _lora, _reference, _records):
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


def _data_sources(translation: Translation, key: str) -> Counter[str] | None:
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
        if path := translation.read(prefix + "path", None, str):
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


def _tools(translation: Translation) -> None:
    names = ("enable", "tool_config_path", "max_assistant_turns", "max_user_turns", "function_tool_path")
    keys = under(ROLLOUT + "multi_turn.", *names)
    switch_key, config_key, turns_key, replies_key, functions_key = keys
    loop_key = ROLLOUT + "agent.default_agent_loop"
    if not translation.read(switch_key, False, flag) and translation.read(loop_key) != "tool_agent":
        return
    path = translation.read(config_key, translation.read(functions_key), str)
    if not path:
        raise UserError(f"{switch_key}: vlrl takes more turns only to call tools, and {config_key} is not set")
    tools = [_tool(entry) for entry in _listed_tools(path, config_key)] or [{"type": "my_tools.py:tool"}]
    if unwritten := [tool["type"] for tool in tools if tool["type"] != "zoom"]:
        translation.mark((), f"write the tools of {path} as functions: {', '.join(unwritten)}; see docs/tools.md")
    turn_limits = []
    if turns := translation.read(turns_key, None, count):
        turn_limits.append(turns)
    if replies := translation.read(replies_key, None, count):
        turn_limits.append(replies + 1)
    shared.write_tools(translation, tools, min(turn_limits, default=None), *keys)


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


def _known_domain(tag: str) -> str | None:
    """The name in `DOMAINS` of the reward that verl gives this data source, if it has one."""
    for name, scored in DOMAINS.items():
        if any(fnmatchcase(tag, pattern) for pattern in scored.sources.split()):
            return name
    return None


def _domains(translation: Translation) -> None:
    if _custom_reward(translation):
        return
    keys = ("data.train_files", "data.val_files")
    trained = _data_sources(translation, "data.train_files")
    evaluated = _data_sources(translation, "data.val_files")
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


def _trainer(translation: Translation) -> None:
    shared.write_sizes(translation, "data.train_batch_size", ACTOR + "ppo_mini_batch_size")
    shared.write_betas(translation, OVERRIDES, translation.value("train.betas"))
    default = next((name for name in ENGINES if name in translation.read("--config-name", "")), "fsdp")
    engine = translation.read(ACTOR + "strategy", translation.read("model_engine", default), STRATEGIES)
    backend = "megatron" if engine == "megatron" else "torch"
    translation.write("train.backend", backend, ACTOR + "strategy", "model_engine", "--config-name", "--config-path")
    translation.apply(verl_keys.MEGATRON if backend == "megatron" else verl_keys.FSDP)
    section = engine if engine in ENGINES else "fsdp_config"
    prefix = f"{ACTOR}{section}."
    keys = ACTOR + "grad_clip", OPTIMIZER + "clip_grad"
    winning_key, other_key = reversed(keys) if backend == "megatron" else keys
    norm = translation.read(winning_key, translation.read(other_key, 1.0), positive_or_off)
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
    devices = translation.read("rollout.nnodes", 1, count) * translation.read("rollout.n_gpus_per_node", 8, count)
    tensor = translation.value("rollout.parallel.tensor")
    replicas = shared.divide(devices, tensor, " x ".join(keys), ROLLOUT + "tensor_model_parallel_size")
    translation.write("rollout.colocate", False, "actor_rollout_ref.hybrid_engine", *keys)
    translation.write("rollout.max_lag_steps", 1, *keys)
    translation.write("rollout.replicas", replicas, *keys)


def _length(translation: Translation) -> None:
    limits = "trainer.total_training_steps", "trainer.total_epochs"
    steps = translation.read("trainer.total_training_steps", None, count)
    epochs = translation.read("trainer.total_epochs", 30, count)
    sources = _data_sources(translation, "data.train_files") if steps else None
    if steps and sources is None and "trainer.total_epochs" in translation.given:
        translation.notes.append(f"verl also stops after {epochs} epoch(s); lower train.steps if that comes first")
    # verl stops at whichever limit comes first.
    steps_come_first = bool(steps)
    if sources:
        steps_per_epoch = sources.total() // translation.value("rollout.prompts_per_step")
        steps_come_first = steps <= epochs * steps_per_epoch
    if steps_come_first:
        translation.write("train.steps", steps, *limits)
    else:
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
    if translation.read(MODEL + "lora.rank", 0):  # These are the keys of verl's Megatron engine.
        keys = under(MODEL + "lora.", "rank", "alpha", "target_modules", "exclude_modules")
        usual_alpha = 32
        key = MODEL + "lora.freeze_vision_model"
        if translation.read(key, True, flag):
            translation.write("model.freeze_vision", True, key)
        translation.ignore(common.FEATURE_IS_OFF, MODEL + "lora_rank", MODEL + "lora_alpha", MODEL + "target_modules")
    else:
        keys = under(MODEL, "lora_rank", "lora_alpha", "target_modules", "exclude_modules")
        usual_alpha = 16
    rank_key, alpha_key, *_ = keys
    rank = translation.read(rank_key, 0, whole)
    shared.write_lora(translation, keys, rank, translation.read(alpha_key, usual_alpha))


def _reference(translation: Translation) -> None:
    if translation.value("train.backend") == "megatron":
        shared.write_parallel(translation, "reference", REFERENCE + "megatron.", sequence_default=True)
        key = REFERENCE + "megatron.param_offload"
        translation.write("reference.offload", translation.read(key, False, {True: "all", False: "none"}), key)
    else:  # verl keeps an FSDP reference in host memory, whatever this key says.
        translation.write("reference.offload", "all", REFERENCE + "fsdp_config.param_offload")


def _records(translation: Translation) -> None:
    sampling_key, temperature_key = under(VALIDATION, "do_sample", "temperature")
    temperature = 0.0
    if translation.read(sampling_key, False, flag):
        temperature = translation.read(temperature_key, 0.0)
    translation.write("eval.temperature", temperature, sampling_key, temperature_key)
    every_steps = translation.read("trainer.test_freq", -1, positive_or_off)
    if not every_steps and not translation.value("eval.before_training"):
        every_steps = 0  # This turns evaluation off, where None would still evaluate at the end.
    translation.write("eval.every_steps", every_steps, "trainer.test_freq")
    shared.write_trackers(translation, "trainer.logger", ["console", "wandb"], "trainer.project_name", "verl_examples")
