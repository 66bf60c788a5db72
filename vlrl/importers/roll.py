"""ROLL's RLVR pipelines: a Hydra file, and any overrides after it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlrl.data.read.formats import read_rows
from vlrl.errors import UserError
from vlrl.importers import common, shared
from vlrl.importers.reading import read_hydra
from vlrl.importers.roll_keys import ENGINE, PG_WORKER, RELEASE, TABLE, TRAIN_STRATEGY, TRAINING
from vlrl.importers.translation import (
    Table,
    To,
    Translation,
    count,
    flag,
    listed,
    number,
    positive_or_off,
    same,
    under,
    whole,
)

MAX_DEVICES = 65_536
REWARDS: dict[str, dict[str, Any]] = {
    "MathRuleRewardWorker": {"type": "math"},
    "GSM8KMathRewardWorker": {"type": "math"},
    "Geo3kRewardWorker": shared.GEO3K,
    "DetectionRewardWorker": {"type": "detection", "iou_threshold": "average"},
    "MultipleChoiceBoxedRuleRewardWorker": {"type": "choice"},
}
REFERENCES = dict.fromkeys(("hf_infer", "deepspeed_infer", "fsdp2_infer", "veomni_infer"), "torch")
REFERENCES["megatron_infer"] = "megatron"
# For each pg_variant, this is how far below and above 1 its detached ratio may go.
CLIPPED_WEIGHTS = {"cispo": (0.1, 0.1), "tis": (1.0, 0.0)}
# The keys of data_args that name a column, its role, and the names that vlrl finds by itself.
COLUMNS = {
    "prompt": ("prompt", ("prompt", "messages")),
    "messages": ("prompt", ("prompt", "messages")),
    "response": ("ground_truth", ("solution", "ground_truth")),
    "image": ("images", ("image", "images")),
    "video": ("videos", ("video", "videos")),
    "tag": ("tag", ("tag",)),
}


def translate(words: Sequence[str]) -> Translation:
    given = read_hydra(Path(words[0]).expanduser(), words[1:])
    has_student = any(key.startswith("student_") for key in given.values)
    student_role = re.compile(r"^student_(?=train\.|infer\.)")
    given.values = {student_role.sub("actor_", key): value for key, value in given.values.items()}
    translation = Translation("ROLL", RELEASE, given)
    if has_student:
        translation.notes.append("student_train and student_infer are named actor_train and actor_infer below")
    # ROLL's launcher for distillation sets is_pure_opd, so its files need not.
    is_pure = translation.read("is_pure_opd", has_student and not translation.read("use_opd"), flag)
    if is_pure:
        translation.ignore("only the teacher gives advantages", "adv_estimator", "norm_*_type")
    else:
        _advantages(translation)
    _paths(translation)
    translation.apply(TABLE)
    for step in (_model, _data, _domains, _math_pipeline, _loss, _trainer, _optimizer, _engine, _evaluation, _records):
        step(translation)
    if is_pure or translation.read("use_opd", False, flag):
        _teacher(translation, is_pure)
    else:
        _frozen_model(translation, "reference")
    translation.ignore(common.FEATURE_IS_OFF, "is_pure_opd", "use_opd", "opd_kl_coef")
    return translation


def devices(written: Any) -> set[int]:
    """A `device_mapping`, which ROLL passes to eval(): a list, or a sum of lists and of list(range(…))."""
    numbers: set[int] = set()
    for term in re.sub(r"\s", "", str(written)).split("+"):
        match = re.fullmatch(r"(?:list\()?range\((\d+(?:,\d+){0,2})\)\)?", term)
        if match:
            bounds = [int(bound) for bound in match[1].split(",")]
            numbers.update(range(*bounds)[: MAX_DEVICES + 1])
        elif re.fullmatch(r"\[\d+(,\d+)*,?\]", term):
            numbers.update(map(int, re.findall(r"\d+", term)))
        else:
            raise ValueError("write list(range(0,8)), [0, 1] or a sum of those")
    if not 0 < len(numbers) <= MAX_DEVICES:
        raise ValueError(f"it should name from 1 to {MAX_DEVICES:,} devices")
    return numbers


def _advantages(translation: Translation) -> None:
    """ROLL's `reinforce` is GRPO when its rewards are centred by group. Earlier releases name that with other keys."""
    scale = "group"
    if translation.read("adv_estimator", "gae", same("grpo", "reinforce")) == "reinforce":
        earlier_norm = translation.read("reward_norm")
        if translation.read("norm_mean_type", earlier_norm) != "group":
            raise UserError(
                "adv_estimator: vlrl's baseline is the group's mean; set norm_mean_type to group, or use grpo"
            )
        usual_scale = "none"
        if earlier_norm and not translation.read("reward_shift", False, flag):
            usual_scale = earlier_norm
        scale = translation.read("norm_std_type", usual_scale, same("group", "batch", "none"))
    else:
        for key in ("norm_mean_type", "norm_std_type", "reward_norm"):
            translation.expect(key, "group")
        translation.expect("reward_shift", False)
    keys = ("adv_estimator", "norm_mean_type", "norm_std_type", "reward_norm", "reward_shift")
    translation.write("grpo.advantage.scale", scale, *keys)


def _paths(translation: Translation) -> None:
    """ROLL gives all three roles `pretrain`, unless each of them names a model."""
    keys = [f"{role}.model_args.model_name_or_path" for role in ("actor_train", "actor_infer", "reference")]
    trainer, _, reference = keys
    each_names_one = all(map(translation.read, keys))
    shared.write_model(translation, "model.path", trainer if each_names_one else "pretrain")
    if each_names_one and translation.read(reference) != translation.read(trainer):
        shared.write_model(translation, "reference.path", reference)
    for key in translation.open_keys(*keys):
        translation.expect(key, translation.value("model.path"))
    translation.ignore("each role names its own model", "pretrain")


def _model(translation: Translation) -> None:
    prefix = "actor_train.model_args."
    key = prefix + "freeze_module_prefix"
    frozen = translation.read(key, [], listed)
    prefixes = {name.strip().removeprefix("model.") for entry in frozen for name in str(entry).split(",")}
    if any(not re.fullmatch(r"(vision_model|visual)(\.(blocks|patch_embed|merger))?\.?", name) for name in prefixes):
        raise UserError(f"{key}: vlrl can freeze only the vision tower, which is vision_model or model.visual")
    translation.write("model.freeze_vision", bool(prefixes), key)
    if any("." in name.rstrip(".") for name in prefixes):
        translation.notes.append(f"{key}: vlrl freezes the whole tower, its merger included")
    rank_key, alpha_key, targets_key = under(prefix, "lora_rank", "lora_alpha", "lora_target")
    if translation.read(targets_key):
        rank = translation.read(rank_key, 8, count)
        alpha = translation.read(alpha_key, 2 * rank)
        shared.write_lora(translation, (rank_key, alpha_key, targets_key), rank, alpha)
    for name in ("min_pixels", "max_pixels"):
        for key in translation.open_keys(f"*.model_args.{name}", f"*.data_args.image_{name}"):
            translation.expect(key, translation.value(f"data.{name}"))
    newer = [key for key in translation.given if key.endswith(("image_min_pixels", "image_max_pixels"))]
    if newer and not translation.read("actor_train.data_args.image_max_pixels"):
        translation.write("data.max_pixels", 4096**2)


def _data(translation: Translation) -> None:
    translation.require("actor_train.data_args.file_name")
    for target, role in (("data.train", "actor_train"), ("data.eval", "validation")):
        prefix = f"{role}.data_args."
        root = translation.read(prefix + "dataset_dir", ".", str)
        sources = [_source(root, str(name)) for name in translation.read(prefix + "file_name", [], listed)]
        for name, (column_role, usual_columns) in COLUMNS.items():
            column = translation.read(prefix + name, None, str)
            if column is not None and column not in usual_columns:
                for source in sources:
                    source.setdefault("columns", {})[column_role] = column
        image_root = translation.read(prefix + "image_folder", None, str)
        if image_root:
            sources = [source | {"image_root": image_root} for source in sources]
        keys = under(prefix, "file_name", "dataset_dir", *COLUMNS, "image_folder")
        shared.write_data(translation, target, sources, *keys)
    _completion_lengths(translation)


def _completion_lengths(translation: Translation) -> None:
    """ROLL may limit the whole sequence, of which a completion gets what the longest prompt leaves."""
    sequence_tokens = translation.read("sequence_length", None, count)
    if sequence_tokens:
        prompt_tokens = translation.value("data.max_prompt_tokens")
        tokens = sequence_tokens - prompt_tokens
    else:
        tokens = translation.require("response_length")
    translation.write("rollout.max_completion_tokens", tokens, "response_length", "sequence_length")
    sequence_tokens = translation.read("val_sequence_length", None, count)
    if sequence_tokens:
        tokens = sequence_tokens - translation.require("val_prompt_length", count)
        translation.write("eval.max_completion_tokens", tokens, "val_sequence_length", "val_prompt_length")


def _source(root: str, name: str) -> dict[str, Any]:
    """ROLL's text pipeline, unlike its vision one, ignores `dataset_dir`, prefers `messages` and routes on `tag`."""
    joined = os.path.normpath(os.path.join(root, name))
    is_json = name.endswith((".json", ".jsonl"))  # The text pipeline's files are JSON.
    path = name if (os.path.exists(name) or is_json) and not os.path.exists(joined) else joined
    if shared.is_hub_name(path) and not os.path.exists(path):  # ROLL reads only local files.
        path = f"./{path}"
    if os.path.isfile(path):
        row = next((row for row in read_rows(path, path) if isinstance(row, dict)), {})
        is_text = "tag" in row and "data_source" not in row
        prompt = "messages" if "messages" in row else "prompt"
    else:
        is_text = is_json
        prompt = "messages"
    if is_text:
        return {"path": path, "columns": {"prompt": prompt, "tag": "tag"}}
    return {"path": path}


def _domains(translation: Translation) -> None:
    names = dict.fromkeys(key.split(".")[1] for key in translation.open_keys("rewards.*.*"))
    if not names:
        raise UserError("rewards: is required, and names no domain")
    shares = "actor_train.data_args.domain_interleave_probs."
    interleaves = bool(translation.open_keys(f"{shares}*"))
    for name in names:
        prefix = f"rewards.{name}."
        domain = ("domains", name)
        if interleaves:
            translation.write((*domain, "probability"), translation.read(shares + name, 0), shares + name)
        translation.write((*domain, "tags"), translation.read(prefix + "tag_included", []), prefix + "tag_included")
        translation.write((*domain, "workers"), translation.read(prefix + "world_size", 1), prefix + "world_size")
        worker = translation.require(prefix + "worker_cls", str)
        kind = worker.rpartition(".")[2]
        if kind in REWARDS:
            reward = REWARDS[kind]
            if reward is shared.GEO3K:
                translation.notes.append(f"ROLL {common.GEO3K_LAYOUT}")
        elif worker.startswith("roll."):
            raise UserError(f"{prefix}worker_cls: vlrl has no reward for {worker}; it has {', '.join(REWARDS)}")
        else:
            reward = shared.placeholder_reward(translation, (*domain, "rewards"), kind)
        translation.write((*domain, "rewards"), [reward], prefix + "worker_cls")
    keys = translation.open_keys("rewards.*.query_filter_config.type")
    filters = {translation.read(key, "no_filter", same("no_filter", "mean_filter", "std_filter")) for key in keys}
    is_filtered = any(name != "no_filter" for name in filters)
    shared.write_redraws(translation, is_filtered, 0, *keys)
    if is_filtered:
        translation.notes.append("query_filter_config: in every domain, vlrl drops the groups whose rewards are equal")


def _math_pipeline(translation: Translation) -> None:
    """ROLL's first vision pipeline has one reward for all rows, and runs for epochs. Only its files name no tags."""
    if any(key.endswith(".tag_included") or ".domain_interleave_probs." in key for key in translation.given):
        return
    translation.drop("ROLL's math pipeline overwrites it", "train.steps")
    key = TRAINING + "num_train_epochs"
    translation.write("train.epochs", translation.read(key, 1, number), key)
    if "actor_train.model_args.max_pixels" not in translation.given:
        translation.write("data.max_pixels", 768**2)
    translation.notes.append("ROLL's math pipeline adds its own request to each prompt; set data.prompt_suffix")


def _loss(translation: Translation) -> None:
    clip = translation.read("pg_clip", 0.2, number)
    is_range = translation.read("use_pg_clip_range", False, flag)
    for side in ("low", "high"):
        key = f"pg_clip_{side}"
        bound = translation.read(key, 0.2) if is_range else clip
        bound = shared.clip_low(bound) if side == "low" else bound
        translation.write(f"grpo.clip_{side}", bound, "pg_clip", "use_pg_clip_range", key)
    is_dual = translation.read("dual_clip_loss", False, flag)
    translation.write("grpo.dual_clip", 1 + 2 * clip if is_dual else None, "dual_clip_loss")
    key = "actor_train.pg_variant"
    variant = translation.read(key, None, str)
    if variant in CLIPPED_WEIGHTS and translation.read("actor_train.worker_cls") == PG_WORKER:
        shared.write_loss(translation, "cispo", key, {})
        for side, bound in zip(("low", "high"), CLIPPED_WEIGHTS[variant], strict=True):
            translation.drop(f"ROLL's {variant} has its own bounds", f"grpo.clip_{side}")
            translation.write(f"grpo.clip_{side}", bound, key)
    coefficient = translation.read("kl_loss_coef", 0.0) if translation.read("use_kl_loss", False, flag) else 0.0
    translation.write("grpo.kl_coef", coefficient, "use_kl_loss", "kl_loss_coef")
    keys = under("train_infer_correction.is_weight.", "enabled", "weight_type", "upper_bound")
    switch_key, level_key, cap_key = keys
    if translation.read(switch_key, False, flag):
        translation.read(level_key, "token", same("token"))  # Reading it refuses any other level.
        translation.write("grpo.importance_cap", translation.read(cap_key, 1.2), *keys)


def _trainer(translation: Translation) -> None:
    ranks = len(translation.require("actor_train.device_mapping", devices))
    translation.write("train.ranks", ranks, "actor_train.device_mapping")
    if translation.value("train.backend") == "megatron":
        ranks_per_model = shared.write_parallel(translation, "train", TRAIN_STRATEGY)
    else:  # The ranks of one Ulysses group share their samples.
        ranks_per_model = translation.read("actor_train.model_args.ulysses_size", 1, count)
    data_ranks = shared.divide(ranks, ranks_per_model, "actor_train.device_mapping", "tensor x pipeline x context")
    device_key, accumulation_key = under(TRAINING, "per_device_train_batch_size", "gradient_accumulation_steps")
    completions = translation.value("rollout.prompts_per_step") * translation.value("rollout.completions_per_prompt")
    per_update = translation.read(device_key, 8, count) * translation.read(accumulation_key, 1, count) * data_ranks
    update_name = f"per_device_train_batch_size x gradient_accumulation_steps x {data_ranks} data-parallel ranks"
    updates = shared.divide(completions, per_update, "rollout_batch_size x num_return_sequences_in_group", update_name)
    translation.write("train.updates_per_step", updates, device_key, accumulation_key)
    recompute_key = TRAIN_STRATEGY + "recompute_granularity"
    disable_key = "actor_train.model_args.disable_gradient_checkpointing"
    default = "none" if translation.read(disable_key, False, flag) else "full"
    recompute = translation.read(recompute_key, default, shared.RECOMPUTE)
    translation.write("train.recompute", recompute, recompute_key, disable_key)
    if translation.read("is_offload_states", False, flag):
        translation.write("train.offload", "all", "is_offload_states")


def _optimizer(translation: Translation) -> None:
    shared.write_betas(translation, TRAINING, (0.9, 0.999))
    usual_norm = translation.read(TRAINING + "max_grad_norm", 1.0)
    norm = translation.read("max_grad_norm", usual_norm, positive_or_off)
    translation.write("train.max_grad_norm", norm, "max_grad_norm", TRAINING + "max_grad_norm")
    steps_key = TRAINING + "warmup_steps"
    share_key = TRAINING + "warmup_ratio"
    steps = shared.in_steps(translation, translation.read(steps_key, 0, whole), steps_key)
    share = translation.read(share_key, 0, number)
    shared.write_warmup(translation, steps, share, translation.value("train.steps", None), steps_key, share_key)


def _place(translation: Translation, section: str, role: str) -> int:
    """Write whether a role shares the trainer's devices, and return how many devices it has."""
    trainer = translation.require("actor_train.device_mapping", devices)
    key = f"{role}.device_mapping"
    taken = translation.read(key, None, devices) or trainer
    if taken & trainer and taken - trainer:
        raise UserError(f"{key}: vlrl takes devices that are all among actor_train's, or all apart from them")
    translation.write(f"{section}.colocate", taken <= trainer, key)
    return len(taken)


def _engine(translation: Translation) -> None:
    worker_key = "actor_infer.num_gpus_per_worker"
    tensor_key = ENGINE + "tensor_parallel_size"
    tensor = translation.read(tensor_key, translation.read(worker_key, 1), count)
    translation.write("rollout.parallel.tensor", tensor, worker_key, tensor_key)
    device_count = _place(translation, "rollout", "actor_infer")
    replicas = shared.divide(device_count, tensor, "actor_infer's devices", worker_key)
    translation.write("rollout.replicas", replicas, "actor_infer.device_mapping")


def _teacher(translation: Translation, is_pure: bool) -> None:
    path = "teacher.model_args.model_name_or_path"
    if path not in translation.given and translation.open_keys("teacher.*"):
        raise UserError(f"{path}: is required; vlrl distils from one teacher")
    coefficient = translation.read("teacher.opd_kl_coef", translation.read("opd_kl_coef", 1.0), number)
    shared.write_teacher(translation, path, coefficient, "teacher.opd_kl_coef", "opd_kl_coef", "is_pure_opd", "use_opd")
    if is_pure:
        shared.only_log_rewards(translation, "is_pure_opd")
    _frozen_model(translation, "teacher")


def _frozen_model(translation: Translation, role: str) -> None:
    """vlrl's `reference` section places the reference and the teacher alike."""
    key = f"{role}.strategy_args.strategy_name"
    prefix = f"{role}.strategy_args.strategy_config"
    backend = translation.read(key, "hf_infer", REFERENCES)
    translation.write("reference.backend", backend, key)
    if backend == "megatron":
        shared.write_parallel(translation, "reference", f"{prefix}.")
    translation.write("reference.ranks", _place(translation, "reference", role), f"{role}.device_mapping")


def _evaluation(translation: Translation) -> None:
    if not translation.value("data.eval"):
        translation.ignore("there is no validation data", "eval_steps", "validation.generating_args.*")
        return
    prefix = "validation.generating_args."
    direct = {
        "eval_steps": To("eval.every_steps", 10),
        prefix + "num_return_sequences": To("eval.completions_per_prompt", 1),
        prefix + "temperature": To("eval.temperature", 0.95),
        prefix + "top_p": To("eval.top_p", 0.7),
        prefix + "top_k": To("eval.top_k", 50, positive_or_off),
    }
    translation.apply(Table(direct, constants={"eval.before_training": True}))
    tokens = translation.value("eval.max_completion_tokens", translation.value("rollout.max_completion_tokens"))
    translation.expect(prefix + "max_new_tokens", tokens)
    key = prefix + "do_sample"
    is_sampled = translation.read(key, True, flag)
    translation.write("eval.temperature", translation.value("eval.temperature") if is_sampled else 0.0, key)


def _records(translation: Translation) -> None:
    resume = translation.read("resume_from_checkpoint", False) or translation.read("auto_resume", False, flag)
    translation.write("checkpoint.resume", "auto" if resume else "never", "resume_from_checkpoint", "auto_resume")
    if isinstance(resume, str):
        translation.refuse("resume_from_checkpoint", common.NO_RESUME)
    keep = translation.read("max_ckpt_to_keep", 0, positive_or_off)
    if keep:
        translation.write("checkpoint.keep", keep, "max_ckpt_to_keep")
    shared.write_trackers(translation, "track_with", "tensorboard", "tracker_kwargs.project", "vlrl")
    shared.write_tensorboard_folder(translation, "tracker_kwargs.log_dir")
