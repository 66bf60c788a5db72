"""ms-swift: the arguments and environment of `swift rlhf` and `megatron rlhf`, with `--rlhf_type grpo`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlrl.data.read.formats import read_rows
from vlrl.errors import UserError
from vlrl.importers import common, shared, swift_keys, swift_rewards, swift_schedule
from vlrl.importers.reading import Given, read_flags, read_hydra, scalar, split_options, without_launcher
from vlrl.importers.translation import Translation, count, flag, listed, number, same

ENVIRONMENT = [
    "NPROC_PER_NODE",
    "NNODES",
    "MIN_PIXELS",
    "MAX_PIXELS",
    "CUDA_VISIBLE_DEVICES",
    "MASTER_PORT",
    "IMAGE_MIN_TOKEN_NUM",
    "IMAGE_MAX_TOKEN_NUM",
    "MAX_NUM",
    "VIDEO_MAX_PIXELS",
    "FPS",
    "FPS_MAX_FRAMES",
    "FPS_MIN_FRAMES",
    "VIDEO_MIN_PIXELS",
    "VIDEO_MIN_TOKEN_NUM",
    "VIDEO_MAX_TOKEN_NUM",
    "VIDEO_TOTAL_PIXELS",
]
# For each --loss_type, these are vlrl's loss and how it is averaged.
LOSSES = {
    "grpo": ("clip", "seq_mean_token_mean"),
    "bnpo": ("clip", "token_mean"),
    "dapo": ("clip", "token_mean"),
    "dr_grpo": ("clip", "constant"),
    "cispo": ("cispo", "token_mean"),
    "sapo": ("sapo", "seq_mean_token_mean"),
}
# For each --advantage_estimator, these are vlrl's estimator and the default of --scale_rewards.
ESTIMATORS = {"grpo": ("grpo", "group"), "rloo": ("rloo", "none"), "reinforce_plus_plus": ("reinforce_pp", "batch")}
COLUMNS = {"query": "prompt", "messages": "prompt", "solution": "ground_truth"}
COLUMNS |= same("images", "videos", "system", "response")
IMPORTANCE_MODES = {"token_truncate": "truncate", "token_mask": "mask"}
# Qwen3 and its successors can think or not, as in Qwen3-8B, Qwen3.5-4B or the `model_type` qwen3_5.
HYBRID_THINKERS = re.compile(r"qwen3([._][5-9](?![\d.]*b)|(-[\d.]+b(-a\d+b)?|_moe)?$)", re.IGNORECASE)
CLEVR = "clevr_cogen_a_train"
CLEVR_ON_HUB = f"leonardPKU/{CLEVR}"
# ms-swift adds a request of this kind to each CLEVR question as it loads it.
CLEVR_SUFFIX = "Reason inside <think> </think>, then give just the number inside <answer> </answer>."


def translate(words: Sequence[str]) -> Translation:
    translation = Translation("ms-swift", swift_keys.RELEASE, Given(_read(words)))
    translation.require("--rlhf_type", same("grpo"))
    translation.ignore("vlrl trains with GRPO only", "--rlhf_type")
    shared.write_model(translation, "model.path", "--model")
    is_megatron = _is_megatron(translation, words[0])
    translation.apply(swift_keys.TABLE)
    translation.apply(swift_keys.MEGATRON if is_megatron else swift_keys.TRANSFORMERS)
    _model(translation, is_megatron)
    _ranks(translation, is_megatron)
    _template(translation)
    _data(translation)
    _system(translation)
    swift_rewards.write_rewards(translation)
    swift_rewards.write_tools(translation)
    _advantages(translation)
    _loss(translation)
    swift_schedule.write_batches(translation, is_megatron)
    swift_schedule.write_length(translation, is_megatron)
    swift_schedule.write_warmup(translation, is_megatron)
    _engine(translation, is_megatron)
    _records(translation, is_megatron)
    return translation


def _read(words: Sequence[str]) -> dict[str, Any]:
    """Read the environment, then a YAML file that comes first or after --config, and then the flags. The last wins."""
    options, rest = split_options(without_launcher(words, "swift|megatron|rlhf"), ("--config",))
    file = rest.pop(0) if rest and rest[0].endswith((".yaml", ".yml", ".json")) else options.get("--config")
    written = read_hydra(Path(file).expanduser(), []).values if file else {}
    given = {f"${name}": scalar(os.environ[name]) for name in ENVIRONMENT if os.environ.get(name)}
    given |= {f"${key[4:]}": scalar(str(value)) for key, value in written.items() if key.startswith("ENV.")}
    given |= {f"--{key}": value for key, value in written.items() if not key.startswith("ENV.")}
    given |= read_flags(rest)
    for key in ("--scale_rewards", "--recompute_granularity", "--report_to"):  # For these, `none` is a choice.
        if key in given and given[key] is None:
            given[key] = "none"
    return given


def _is_megatron(translation: Translation, first_word: str) -> bool:
    """Tell the launcher by its name if that is still there, or else by flags that only one launcher has."""
    if first_word in ("swift", "megatron"):
        return first_word == "megatron"
    transformers_flags = translation.open_keys(*swift_keys.TRANSFORMERS_FLAGS.split())
    megatron_flags = translation.open_keys(*swift_keys.MEGATRON_FLAGS.split())
    megatron_only = [key for key in megatron_flags if key not in transformers_flags]
    swift_only = [key for key in transformers_flags if not key.endswith("_fusion")]
    if megatron_only and swift_only:
        raise UserError(
            f"{megatron_only[0]} belongs to `megatron rlhf`, and {swift_only[0]} to `swift rlhf`; remove one"
        )
    if megatron_only or swift_only:
        return bool(megatron_only)
    launcher = "megatron" if "--vllm_mode" in translation.given else "swift"
    translation.notes.append(f"taken for `{launcher} rlhf`; to choose, keep `swift rlhf` or `megatron rlhf` first")
    return launcher == "megatron"


def _model(translation: Translation, is_megatron: bool) -> None:
    key = "--train_type" if "--train_type" in translation.given else "--tuner_type"
    is_lora = translation.read(key, "full" if is_megatron else "lora", {"full": False, "lora": True})
    freezes_tower = translation.read("--freeze_vit", True, flag)
    freezes_merger = translation.read("--freeze_aligner", True, flag)
    if freezes_tower != freezes_merger and not is_lora:
        raise UserError("--freeze_vit and --freeze_aligner differ; vlrl freezes both or neither")
    if freezes_tower != freezes_merger:
        translation.notes.append("--freeze_aligner: vlrl's adapters treat the merger as they treat the tower")
    translation.write("model.freeze_vision", freezes_tower, "--freeze_vit", "--freeze_aligner")
    rank = translation.read("--lora_rank", 8, count) if is_lora else 0
    alpha = translation.read("--lora_alpha", 32)
    shared.write_lora(translation, ("--lora_rank", "--lora_alpha", "--target_modules"), rank, alpha)
    translation.write("model.lora", translation.value("model.lora"), key)
    key = "--lr" if is_megatron else "--learning_rate"
    translation.write("train.learning_rate", translation.read(key, 1e-4 if is_lora else 1e-5, number), key)
    if translation.read("--lr_scheduler_kwargs.min_lr_rate") is not None:
        shared.write_lowest_rate(translation, "--lr_scheduler_kwargs.min_lr_rate")


def _ranks(translation: Translation, is_megatron: bool) -> None:
    ranks_per_model = shared.write_parallel(translation, "train", "--") if is_megatron else 1
    per_node = translation.read("$NPROC_PER_NODE", None, count)
    nodes = translation.read("$NNODES", 1, count)
    translation.write("train.ranks", (per_node or ranks_per_model) * nodes, "$NPROC_PER_NODE", "$NNODES")
    if not per_node and is_megatron:
        translation.mark("train.ranks", "$NPROC_PER_NODE is not set; give the number of training GPUs")
    if not is_megatron:
        translation.write("train.backend", "torch", "--deepspeed")
        if "offload" in translation.read("--deepspeed", "", str):
            translation.notes.append(f"--deepspeed: {common.OFFLOAD}")


def _template(translation: Translation) -> None:
    """vlrl uses the model's own chat template, which ms-swift names after the model's family."""
    model = shared.model_kind(translation.value("model.path"))
    if HYBRID_THINKERS.match(model) and translation.read("--enable_thinking") is None:
        translation.write("data.chat_template_args.enable_thinking", False)
    template = translation.read("--template", None, str)
    if template:
        family = re.escape(template).replace("_", "[._-]")
        if re.match(rf"{family}(-[\d.]+b|_moe|$)", model, re.IGNORECASE):
            translation.ignore("it is the model's own chat template", "--template")
        else:
            translation.refuse("--template", f"{common.MODELS_FILES}, or remove it if it is the model's own")


def _source(written: Any) -> dict[str, Any]:
    """Read a data set that is written `name` or `name#rows`, perhaps after the name of a hub."""
    path, _, rows = re.sub(r"^(hf|ms)::", "", str(written), flags=re.IGNORECASE).partition("#")
    is_hosted = Path(path).name == CLEVR and shared.is_hub_name(path) and not shared.is_present(path)
    source: dict[str, Any] = {"path": CLEVR_ON_HUB if is_hosted else path}
    if rows:
        source["limit"] = count(scalar(rows))
    return source


def _sources(written: Any) -> list[dict[str, Any]]:
    return [_source(entry) for entry in listed(written)]


def _data(translation: Translation) -> None:
    renamed, keys = translation.subtree("--columns.")
    for key in keys:
        if translation.read(key) not in COLUMNS:
            translation.refuse(key, "rewards get the file's own names; rename the column in the file")
    columns = {COLUMNS[new]: old for old, new in renamed.items() if new in COLUMNS}
    options: dict[str, Any] = {"columns": columns} if columns else {}
    held_out = [source | options for source in translation.read("--val_dataset", [], _sources)]
    share = translation.read("--split_dataset_ratio", 0, number)
    if share and not held_out:
        options["holdout"] = share
    train = [source | options for source in translation.require("--dataset", _sources)]
    shared.write_data(translation, "data.train", train, "--dataset", "--split_dataset_ratio", *keys)
    shared.write_data(translation, "data.eval", held_out, "--val_dataset")
    others = [source["path"] for source in train if Path(source["path"]).name != CLEVR]
    if len(others) < len(train):
        translation.write("data.prompt_suffix", CLEVR_SUFFIX, "--dataset")
        if others:
            translation.mark("data.prompt_suffix", "ms-swift adds this to CLEVR only; give CLEVR its own domain")
    hosted = [path for path in others if shared.is_hub_name(path) and not shared.is_present(path)]
    if hosted:
        reason = f"vlrl reads {', '.join(hosted)} from Hugging Face, without ms-swift's preprocessing; check it"
        translation.mark("data.train", reason)
    if not translation.read("--max_length"):
        translation.write("data.max_prompt_tokens", 2048)
        translation.mark("data.max_prompt_tokens", "without --max_length, ms-swift takes the model's whole context")


def _system(translation: Translation) -> None:
    """In ms-swift a row's own system message wins over --system, and in vlrl it is replaced."""
    system = translation.read("--system", "", str)
    if not system:
        return
    sources = [*translation.require("--dataset", _sources), *translation.read("--val_dataset", [], _sources)]
    files = [source["path"] for source in sources if os.path.isfile(source["path"])]
    has_own = {_has_system(row) for file in files for row in read_rows(file, file) if isinstance(row, dict)}
    if has_own == {True} and len(files) == len(sources):
        translation.ignore("every row has its own system message", "--system")
        return
    if True in has_own:
        translation.refuse("--system", "only some rows have a system message; give the others theirs, and remove it")
    elif len(files) < len(sources):
        translation.notes.append("--system: vlrl replaces a row's own system message; remove it if the rows have one")
    if not system.endswith(".txt"):  # This is how ms-swift tells text from a file.
        shared.write_system_text(translation, "--system")
        return
    translation.write("data.system_prompt_file", system, "--system")
    if not shared.is_present(system):
        reason = f"{system} was not found; assets/prompts/think_answer.txt asks for <think> and <answer> tags"
        translation.mark("data.system_prompt_file", reason)


def _has_system(row: dict[str, Any]) -> bool:
    chat = str(row.get("messages") or row.get("conversations"))
    return bool(row.get("system") or re.search(r"""(role|from)["']: ?["']system""", chat))


def _advantages(translation: Translation) -> None:
    estimator, usual_scale = translation.read("--advantage_estimator", "grpo", ESTIMATORS)
    scale = translation.read("--scale_rewards", usual_scale, same("group", "batch", "none", "gdpo"))
    is_gdpo = scale == "gdpo"  # For ms-swift GDPO is a way of scaling, and for vlrl it is an estimator.
    translation.write("grpo.advantage.scale", "group" if is_gdpo else scale, "--scale_rewards")
    shared.write_estimator(translation, "gdpo" if is_gdpo else estimator, "--advantage_estimator", "--scale_rewards")
    kl_coefficient = translation.value("grpo.kl_coef")
    translation.write("grpo.kl_coef", kl_coefficient, "--kl_in_reward")
    if kl_coefficient and translation.read("--kl_in_reward", estimator != "grpo", flag):
        shared.write_kl_in_reward(translation)


def _loss(translation: Translation) -> None:
    high = translation.read("--epsilon_high", translation.value("grpo.clip_low"), number)
    translation.write("grpo.clip_high", high, "--epsilon_high")
    loss, aggregation = translation.read("--loss_type", "grpo", LOSSES)
    translation.write("grpo.aggregation", aggregation, "--loss_type")
    shared.write_loss(translation, loss, "--loss_type", {name: f"--{name}" for name in ("tau_pos", "tau_neg")})
    if loss == "cispo":  # Its weight is capped at --epsilon_high itself, and has no floor.
        translation.write("grpo.clip_low", 1.0, "--loss_type")
        translation.write("grpo.clip_high", max(0.0, high - 1), "--loss_type")
    mode_key = "--rollout_importance_sampling_mode"
    cap_key = "--rollout_importance_sampling_threshold"
    mode = translation.read(mode_key, None, IMPORTANCE_MODES)
    if mode:
        translation.write("grpo.importance_cap", translation.read(cap_key, 2.0), mode_key, cap_key)
        translation.write("grpo.importance_mode", mode, mode_key)
    if translation.read("--teacher_model"):
        coefficient = translation.read("--teacher_kl_coef", 1.0, number)
        shared.write_teacher(translation, "--teacher_model", coefficient, "--teacher_kl_coef")
    redraws = translation.read("--dynamic_sample", False, flag)
    attempts = translation.read("--max_resample_times", 3)
    shared.write_redraws(translation, redraws, attempts, "--dynamic_sample", "--max_resample_times")
    shared.write_betas(translation, "--", (0.9, 0.95))


def _engine(translation: Translation, is_megatron: bool) -> None:
    has_address = translation.open_keys("--vllm_server_host", "--vllm_server_base_url")
    mode = translation.read("--vllm_mode", "server" if has_address else "colocate", same("server", "colocate"))
    uses_vllm = translation.read("--use_vllm", is_megatron, flag)
    if uses_vllm and mode == "server":
        _server(translation)
    else:
        translation.write("rollout.engine", "vllm" if uses_vllm else "embedded", "--use_vllm", "--vllm_mode")
        translation.apply(swift_keys.COLOCATED)
        if translation.value("rollout.max_lag_steps"):
            translation.refuse("--async_generate", common.BY_RELEASE + "use it with --vllm_mode server")


def _server(translation: Translation) -> None:
    translation.write("rollout.engine", "vllm_server", "--use_vllm", "--vllm_mode")
    translation.apply(swift_keys.SERVED)
    url_key = "--vllm_server_base_url"
    host_key = "--vllm_server_host"
    port_key = "--vllm_server_port"
    hosts = translation.read(host_key, "127.0.0.1", listed)
    ports = translation.read(port_key, 8000, listed)
    urls = translation.read(url_key, [f"http://{host}:{port}" for host in hosts for port in ports], listed)
    if not urls:
        raise UserError(f"{host_key} and {port_key} each need a value")
    translation.write("rollout.server.url", urls[0], url_key, host_key, port_key)
    if len(urls) > 1:
        reason = "vlrl takes one server; for several machines, use rollout.engine: vllm with colocate: false"
        translation.mark("rollout.server.url", reason)
    translation.notes.append(
        "replace `swift rollout` with `vlrl serve` on this config, and copy its --vllm_data_parallel_size to "
        "rollout.replicas and its --vllm_tensor_parallel_size to rollout.parallel.tensor"
    )


def _records(translation: Translation, is_megatron: bool) -> None:
    swift_schedule.write_interval(translation, "checkpoint.every_steps", "save", 500)
    if translation.value("data.eval") or translation.read("--split_dataset_ratio"):
        saves = translation.read("--save_steps", translation.read("--save_interval", 500))
        swift_schedule.write_interval(translation, "eval.every_steps", "eval", saves)
        group = translation.read("--num_generations_eval", translation.value("rollout.completions_per_prompt"))
        translation.write("eval.completions_per_prompt", group, "--num_generations_eval")
        for name in ("temperature", "top_p", "top_k"):
            translation.write(f"eval.{name}", translation.value(f"rollout.{name}"), f"--{name}")
    else:
        translation.write("eval.every_steps", 0)
        keys = "--eval_steps", "--eval_interval", "--eval_strategy", "--num_generations_eval"
        translation.ignore("there is no validation data", *keys)
    project = "megatron-swift" if is_megatron else os.environ.get("WANDB_PROJECT", "ms-swift")
    shared.write_trackers(translation, "--report_to", "tensorboard", "--wandb_project", project)
    shared.write_tensorboard_folder(translation, "--tensorboard_dir")
