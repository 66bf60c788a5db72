"""EasyR1: the arguments of `python3 -m verl.trainer.main`, which are `config=FILE` and then `key=value`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlrl.errors import UserError
from vlrl.importers import common, shared
from vlrl.importers.reading import read_template, without_launcher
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

RELEASE = "0.3"
ACTOR = "worker.actor."
ROLLOUT = "worker.rollout."
REWARD = "worker.reward."
MODEL = ACTOR + "model."
OPTIMIZER = ACTOR + "optim."
VALIDATION = ROLLOUT + "val_override_config."
LOSSES = {"default": "clip", "gspo": "gspo", "gspo_token": "gspo", **same("cispo", "sapo")}
ESTIMATORS = same("grpo", "rloo") | {"reinforce_plus_plus": "no_baseline"}
_MAX_FRAME_PIXELS = 768 * 28**2
_VLLM_ARGUMENTS = ("enforce_eager", "max_num_batched_tokens", "max_num_seqs")

TABLE = Table(
    direct={
        "trainer.experiment_name": To("name"),
        "data.seed": To("seed", 1),
        "trainer.save_checkpoint_path": To("output_dir"),
        ROLLOUT + "dtype": To("model.dtype", "bf16", shared.DTYPES),
        MODEL + "freeze_vision_tower": To("model.freeze_vision", False),
        "data.min_pixels": To("data.min_pixels", 262_144),
        "data.max_pixels": To("data.max_pixels", 4_194_304),
        "data.max_prompt_length": To("data.max_prompt_tokens", 512),
        ROLLOUT + "name": To("rollout.engine", "vllm", same("vllm")),
        "data.rollout_batch_size": To("rollout.prompts_per_step", 512, count),
        ROLLOUT + "n": To("rollout.completions_per_prompt", 1),
        "data.max_response_length": To("rollout.max_completion_tokens", 512),
        ROLLOUT + "temperature": To("rollout.temperature", 1.0),
        ROLLOUT + "top_p": To("rollout.top_p", 1.0),
        ROLLOUT + "top_k": To("rollout.top_k", -1, positive_or_off),
        ROLLOUT + "tensor_parallel_size": To("rollout.parallel.tensor", 2),
        ROLLOUT + "gpu_memory_utilization": To("rollout.vllm.gpu_memory_utilization", 0.6),
        ROLLOUT + "max_model_len": To("rollout.vllm.max_model_len"),
        **{ROLLOUT + name: To(f"rollout.vllm.args.{name}") for name in _VLLM_ARGUMENTS},
        ACTOR + "clip_ratio_low": To("grpo.clip_low", 0.2, shared.clip_low),
        ACTOR + "clip_ratio_high": To("grpo.clip_high", 0.3),
        ACTOR + "clip_ratio_dual": To("grpo.dual_clip", 3.0),
        ACTOR + "loss_avg_mode": To("grpo.aggregation", "token", {"token": "token_mean", "seq": "seq_mean_token_mean"}),
        ACTOR + "ppo_epochs": To("train.passes_per_step", 1),
        OPTIMIZER + "lr": To("train.learning_rate", 1e-6, number),
        OPTIMIZER + "lr_scheduler_type": To("train.schedule", "constant", same("constant", "cosine")),
        OPTIMIZER + "warmup_style": To("train.schedule", conversion=same("constant", "cosine")),
        OPTIMIZER + "betas": To("train.betas", [0.9, 0.999]),
        OPTIMIZER + "weight_decay": To("train.weight_decay", 0.01),
        ACTOR + "max_grad_norm": To("train.max_grad_norm", 1.0, positive_or_off),
        MODEL + "enable_gradient_checkpointing": To("train.recompute", True, {True: "full", False: "none"}),
        "trainer.val_before_train": To("eval.before_training", True),
        "trainer.val_freq": To("eval.every_steps", -1, positive_or_off),
        "trainer.test_freq": To("eval.every_steps", conversion=positive_or_off),
        VALIDATION + "max_tokens": To("eval.max_completion_tokens"),
        "trainer.save_freq": To("checkpoint.every_steps", -1, positive_or_off),
        "trainer.save_model_only": To("checkpoint.optimizer", False, {True: False, False: True}),
        "trainer.find_last_checkpoint": To("checkpoint.resume", True, {True: "auto", False: "never"}),
    },
    constants={
        "data.on_overlong": "skip",
        "grpo.advantage.scale": "group",
        "grpo.advantage.std": "sample",
        "grpo.advantage.eps": 1e-6,
        "train.backend": "torch",
        "train.decay_norms_and_biases": True,
    },
    repeats={
        ROLLOUT + "prompt_length": "data.max_prompt_tokens",
        ROLLOUT + "response_length": "rollout.max_completion_tokens",
    },
    refused={
        common.ADAMW_ONLY: f"{OPTIMIZER}strategy=adamw|adamw_bf16",
        common.MODELS_FILES: f"{MODEL}override_config.* data.override_chat_template",
        common.NO_RESUME: "trainer.load_checkpoint_path",
        common.BY_TOTAL_REWARD: "algorithm.: filter_key=overall filter_low=0.01 filter_high=0.99",
        common.BY_RELEASE + "use algorithm.kl_coef, algorithm.kl_penalty, clip_ratio_low and clip_ratio_high": f"""
            {ACTOR}: disable_kl use_kl_loss kl_penalty kl_coef kl_loss_coef kl_loss_type clip_ratio""",
        common.ONLY_DEFAULT: f"""algorithm.kl_type=fixed
            {REWARD}skip_special_tokens=true {OPTIMIZER}training_steps=-1""",
    },
    differs={
        common.NEVER_CUT: "data.filter_overlong_prompts=true",
        common.OFFLOAD: f"{ACTOR}fsdp.enable_cpu_offload=false",
    },
    no_effect={
        common.CHECKPOINT_FORMAT: "trainer.: remove_previous_ckpt remove_ckpt_after_load save_limit",
        common.FEATURE_IS_OFF: f"{ACTOR}: tau_positive tau_negative algorithm.: kl_horizon kl_target",
        common.PROCESSES: f"""worker.hybrid_engine {REWARD}num_cpus
            data.: val_batch_size mini_rollout_batch_size filter_overlong_prompts_workers""",
        common.PACKING: "*.: micro_batch_size_per_device_for_* dynamic_batching",
        common.KERNELS: f"""*.strategy worker.ref.offload.offload_params {ROLLOUT}enable_chunked_prefill
            *.fsdp.: enable_full_shard enable_cpu_offload enable_rank0_init""",
        common.LOGGING: "*.: project_name val_generations_to_log ray_timeline disable_log_stats disable_tqdm",
    },
)


def translate(words: Sequence[str]) -> Translation:
    rest = without_launcher(words, r"python[\d.]*|-m|verl[./]trainer[./]main(\.py)?")
    files = [word.partition("=")[2] for word in rest if word.startswith("config=")]
    path = Path(files[-1]).expanduser() if files else None
    overrides = [word for word in rest if not word.startswith("config=")]
    translation = Translation("EasyR1", RELEASE, read_template(path, overrides))
    shared.write_model(translation, "model.path", MODEL + "model_path")
    translation.apply(TABLE)
    for step in (_data, _video, _reward, _loss, _kl, _trainer, _records):
        step(translation)
    return translation


def _data(translation: Translation) -> None:
    translation.require("data.train_files")
    keys = under("data.", "prompt_key", "answer_key", "image_key", "video_key", "image_dir", "format_prompt")
    prompt = translation.read("data.prompt_key", "prompt", str)
    columns = {"prompt": prompt, "ground_truth": translation.read("data.answer_key", "answer", str)}
    if translation.read("data.image_key", "images") != "images":
        columns["images"] = translation.read("data.image_key")
    if translation.read("data.video_key", "videos") != "videos":
        columns["videos"] = translation.read("data.video_key")
    options: dict[str, Any] = {"columns": columns}
    folder = translation.read("data.image_dir", None, str)
    if folder:
        options["image_root"] = folder
    template = _template(translation, "data.format_prompt")
    if template:
        options["template"] = f"{{% set content = row[{prompt!r}] %}}{template}"
        del columns["prompt"]
    for target, key in (("data.train", "data.train_files"), ("data.eval", "data.val_files")):
        sources = [_source(str(written)) | options for written in translation.read(key, [], listed)]
        shared.write_data(translation, target, sources, key, *keys)
    shared.write_system_text(translation, "data.system_prompt")
    key = ROLLOUT + "limit_images"
    limit = translation.read(key, 0, whole)
    if limit:
        translation.write("data.max_images_per_prompt", limit, key)
    translation.ignore("it sets no limit", key)


def _video(translation: Translation) -> None:
    """EasyR1 gives qwen-vl-utils its limits for images, and that keeps a frame to 768 tokens whatever they are."""
    translation.write("data.video.fps", translation.read("data.video_fps", 2.0, number), "data.video_fps")
    min_pixels = translation.read("data.min_pixels", 262_144, count)
    image_max_pixels = translation.read("data.max_pixels", 4_194_304, count)
    frame_max_pixels = max(_MAX_FRAME_PIXELS, int(1.05 * min_pixels))
    max_pixels = min(image_max_pixels, frame_max_pixels)
    translation.write("data.video.min_pixels", min(min_pixels, max_pixels), "data.min_pixels")
    translation.write("data.video.max_pixels", max_pixels, "data.max_pixels")


def _source(written: str) -> dict[str, Any]:
    """EasyR1 takes `train` for a name with no split, and calls all of a local file or folder so."""
    path, _, split = written.partition("@")
    if shared.is_hub_name(path) and not shared.is_present(path):
        return {"path": path, "split": split or "train"}
    return {"path": path}


def _template(translation: Translation, key: str) -> str | None:
    written = translation.read(key, "", str)
    if os.path.isfile(written):
        try:
            return Path(written).read_text("utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            raise UserError(f"{key}: cannot read {written}: {error}") from error
    if re.fullmatch(r"\S*(/\S+|\.(jinja2?|j2|txt))", written):
        translation.mark("data.train", f"{written} was not found; give its text as each source's `template`")
    elif written:  # Earlier releases took the text itself.
        translation.write("data.prompt_suffix", written.strip(), key)
    return None


def _reward(translation: Translation) -> None:
    target = "domains.all.rewards"
    key = REWARD + "reward_function"
    type_key = REWARD + "reward_type"
    if translation.read(REWARD + "score_function"):
        translation.ignore("score_function takes its place", key)
        key = REWARD + "score_function"
    if translation.lacks_files and not translation.read(key):
        translation.write(target, [shared.placeholder_reward(translation, target, "compute_score")], type_key)
        return
    path, _, name = translation.require(key, str).partition(":")
    if not path.endswith(".py"):
        translation.refuse(key, "give the function's file, as in examples/reward_function/math.py:compute_score")
    reward = shared.adapted_reward(translation, target, "easyr1", path, name or "main")
    options, option_keys = translation.subtree(f"{key}_kwargs.")
    if options:
        reward["reward_function_kwargs"] = options
    if translation.read(type_key, "batch", same("batch", "sequential", "function")) != "batch":
        reward["reward_type"] = "sequential"
    translation.write(target, [reward], key, type_key, *option_keys)


def _loss(translation: Translation) -> None:
    key = "algorithm.adv_estimator"
    shared.write_estimator(translation, translation.read(key, "grpo", ESTIMATORS), key)
    taus = {"tau_pos": ACTOR + "tau_positive", "tau_neg": ACTOR + "tau_negative"}
    shared.write_loss(translation, translation.read(ACTOR + "loss_type", "default", LOSSES), ACTOR + "loss_type", taus)
    if translation.read(ACTOR + "loss_type") in ("gspo", "gspo_token"):  # Unlike verl's GSPO, it keeps the dual clip.
        key = ACTOR + "clip_ratio_dual"
        translation.write("grpo.dual_clip", translation.read(key, 3.0), key)
    key = "algorithm.online_filtering"
    limit = "trainer.max_try_make_batch"
    is_filtered = translation.read(key, False, flag)
    shared.write_redraws(translation, is_filtered, translation.read(limit, 20), key, limit)
    if is_filtered:
        translation.notes.append(f"{key}: vlrl drops groups whose rewards are all equal, whatever their mean")
    else:
        translation.ignore(common.FEATURE_IS_OFF, *under("algorithm.filter_", "key", "low", "high"))


def _kl(translation: Translation) -> None:
    off, in_loss, weight, estimator = under("algorithm.", "disable_kl", "use_kl_loss", "kl_coef", "kl_penalty")
    coefficient = 0.0 if translation.read(off, False, flag) else translation.read(weight, 1e-3, number)
    translation.write("grpo.kl_coef", coefficient, off, in_loss, weight)
    if coefficient and not translation.read(in_loss, False, flag):
        shared.write_kl_in_reward(translation, estimator)
    else:
        translation.write("grpo.kl_estimator", translation.read(estimator, "kl", shared.KL_ESTIMATORS), estimator)


def _trainer(translation: Translation) -> None:
    shared.write_sizes(translation, "data.rollout_batch_size", ACTOR + "global_batch_size")
    shared.write_offload(translation, ACTOR + "offload.offload_params", ACTOR + "offload.offload_optimizer")
    limits = "trainer.max_steps", "trainer.total_epochs", "trainer.total_episodes"
    steps = translation.read("trainer.max_steps", None, count)
    if steps:
        translation.write("train.steps", steps, *limits)
    else:
        epochs = translation.read("trainer.total_epochs", translation.read("trainer.total_episodes", 15))
        translation.write("train.epochs", epochs, *limits)
    steps_key = OPTIMIZER + "lr_warmup_steps"
    share_key = OPTIMIZER + "lr_warmup_ratio"
    share = translation.read(share_key, 0, number) if translation.read(steps_key) is None else 0
    shared.write_warmup(translation, translation.read(steps_key, 0, whole), share, steps, steps_key, share_key)
    shared.write_lowest_rate(translation, OPTIMIZER + "min_lr_ratio")
    lora_keys = under(MODEL + "lora.", "rank", "alpha", "target_modules", "exclude_modules")
    rank_key, alpha_key, *_ = lora_keys
    shared.write_lora(translation, lora_keys, translation.read(rank_key, 0, whole), translation.read(alpha_key, 64))


def _records(translation: Translation) -> None:
    their_names = {"completions_per_prompt": "n"} | same("temperature", "top_p", "top_k")
    for name, theirs in their_names.items():
        value = translation.read(VALIDATION + theirs, translation.value(f"rollout.{name}"))
        translation.write(f"eval.{name}", None if value == -1 else value, VALIDATION + theirs)
    keep = translation.read("trainer.save_limit", -1, positive_or_off)
    if keep:
        translation.write("checkpoint.keep", keep, "trainer.save_limit")
    shared.write_trackers(translation, "trainer.logger", ["console", "wandb"], "trainer.project_name", "easy_r1")
