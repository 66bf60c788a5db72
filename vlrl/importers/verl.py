"""verl: the Hydra overrides of `python3 -m verl.trainer.main_ppo`, and of the recipes built on it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlrl.errors import UserError
from vlrl.importers import common, shared, verl_keys
from vlrl.importers.reading import Given, read_hydra, read_template, split_options, without_launcher
from vlrl.importers.translation import Translation, count, flag, number, positive_or_off, same, under, whole
from vlrl.importers.verl_data import count_data_sources, translate_data, translate_domains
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
LOSSES = {"vanilla": "clip", **same("gspo", "cispo", "sapo")}


def translate(words: Sequence[str]) -> Translation:
    rest = without_launcher(words, r"python[\d.]*|-m|[\w./]*main_\w+(\.py)?")
    options, overrides = split_options(rest, ("--config-path", "--config-name"))
    translation = Translation("verl", verl_keys.RELEASE, _read(options, overrides))
    streams = translation.open_keys("async_training.*")
    if streams:
        fix = "import the synchronous script, and raise rollout.max_lag_steps"
        raise UserError(f"{streams[0]}: vlrl trains on whole rollouts, not on a stream of samples; {fix}")
    estimator = translation.read("algorithm.adv_estimator", "gae", ESTIMATORS)
    shared.write_model(translation, "model.path", MODEL + "path")
    translation.apply(verl_keys.TABLE)
    shared.write_estimator(translation, estimator, "algorithm.adv_estimator")
    for step in (translate_data, translate_domains, _tools, _trainer, _engine, _length):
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
    unwritten = [tool["type"] for tool in tools if tool["type"] != "zoom"]
    if unwritten:
        translation.mark((), f"write the tools of {path} as functions: {', '.join(unwritten)}; see docs/tools.md")
    turn_limits = []
    turns = translation.read(turns_key, None, count)
    if turns:
        turn_limits.append(turns)
    replies = translation.read(replies_key, None, count)
    if replies:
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
    _gradient_clipping(translation, backend)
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


def _gradient_clipping(translation: Translation, backend: str) -> None:
    """verl has two keys for the norm. Where both are set, each backend reads its own."""
    actor_key = ACTOR + "grad_clip"
    optimizer_key = OPTIMIZER + "clip_grad"
    if backend == "megatron":
        norm = translation.read(optimizer_key, translation.read(actor_key, 1.0), positive_or_off)
    else:
        norm = translation.read(actor_key, translation.read(optimizer_key, 1.0), positive_or_off)
    translation.write("train.max_grad_norm", norm, actor_key, optimizer_key)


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
    sources = count_data_sources(translation, "data.train_files") if steps else None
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
    cap = translation.read(key, -1, positive_or_off)
    if cap:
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
