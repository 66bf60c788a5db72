"""ms-swift: the arguments and environment of `swift rlhf` and `megatron rlhf`, with `--rlhf_type grpo`."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlrl.data.read.formats import read_rows
from vlrl.errors import UserError
from vlrl.importers import common, shared, swift_keys
from vlrl.importers.reading import Given, read_flags, read_hydra, scalar, split_options, without_launcher
from vlrl.importers.translation import Translation, count, flag, listed, number, positive_or_off, same

ENVIRONMENT = ["NPROC_PER_NODE", "NNODES", "MIN_PIXELS", "MAX_PIXELS", "CUDA_VISIBLE_DEVICES", "MASTER_PORT"]
ENVIRONMENT += ["IMAGE_MIN_TOKEN_NUM", "IMAGE_MAX_TOKEN_NUM", "MAX_NUM", "VIDEO_MAX_PIXELS", "FPS", "FPS_MAX_FRAMES"]
ENVIRONMENT += [
    "FPS_MIN_FRAMES",
    "VIDEO_MIN_PIXELS",
    "VIDEO_MIN_TOKEN_NUM",
    "VIDEO_MAX_TOKEN_NUM",
    "VIDEO_TOTAL_PIXELS",
]
REWARDS = {"accuracy": "accuracy", "external_r1v_acc": "accuracy", "format": "format", "math": "math"}
# ms-swift's other rewards, which run from its package, and the defaults of the arguments that they read.
PACKAGED_REWARDS: dict[str, dict[str, Any]] = {
    "cosine": {"cosine_min_len_value_wrong": -0.5, "cosine_max_len_value_wrong": 0.0, "cosine_max_len": None}
    | {"cosine_min_len_value_correct": 1.0, "cosine_max_len_value_correct": 0.5},
    "repetition": {"repetition_n_grams": 3, "repetition_max_penalty": -1.0},
    "soft_overlong": {"soft_max_length": None, "soft_cache_length": None},
    "react_format": {},
    "toolbench": {},
}
LOSSES = {  # --loss_type -> the loss, and how it is averaged
    "grpo": ("clip", "seq_mean_token_mean"),
    "bnpo": ("clip", "token_mean"),
    "dapo": ("clip", "token_mean"),
    "dr_grpo": ("clip", "constant"),
    "cispo": ("cispo", "token_mean"),
    "sapo": ("sapo", "seq_mean_token_mean"),
}
ESTIMATORS = {"grpo": ("grpo", "group"), "rloo": ("rloo", "none"), "reinforce_plus_plus": ("reinforce_pp", "batch")}
COLUMNS = {"query": "prompt", "messages": "prompt", "solution": "ground_truth"}
COLUMNS |= same("images", "videos", "system", "response")
IMPORTANCE_MODES = {"token_truncate": "truncate", "token_mask": "mask"}
# Qwen3 and its successors can think or not, as in Qwen3-8B, Qwen3.5-4B or the `model_type` qwen3_5.
HYBRID_THINKERS = re.compile(r"qwen3([._][5-9](?![\d.]*b)|(-[\d.]+b(-a\d+b)?|_moe)?$)", re.IGNORECASE)
DEEPEYES = "deepeyes_scheduler"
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
    for step in (_template, _data, _system, _rewards, _tools, _loss):
        step(translation)
    (_megatron_batches if is_megatron else _transformers_batches)(translation)
    for launcher_step in (_length, _engine, _records):
        launcher_step(translation, is_megatron)
    return translation


def _read(words: Sequence[str]) -> dict[str, Any]:
    """Flags, over those of a YAML file that comes first or after --config."""
    options, rest = split_options(without_launcher(words, "swift|megatron|rlhf"), ("--config",))
    file = rest.pop(0) if rest and rest[0].endswith((".yaml", ".yml", ".json")) else options.get("--config")
    written = read_hydra(Path(file).expanduser(), []).values if file else {}
    given = {f"${name}": scalar(os.environ[name]) for name in ENVIRONMENT if os.environ.get(name)}
    given |= {f"${key[4:]}": scalar(str(value)) for key, value in written.items() if key.startswith("ENV.")}
    given |= {f"--{key}": value for key, value in written.items() if not key.startswith("ENV.")} | read_flags(rest)
    for key in ("--scale_rewards", "--recompute_granularity", "--report_to"):  # where `none` is a choice
        if key in given and given[key] is None:
            given[key] = "none"
    return given


def _is_megatron(translation: Translation, first_word: str) -> bool:
    """Tell the launcher by its name if that is still there, or else by flags that only one launcher has."""
    theirs = translation.open_keys(*swift_keys.TRANSFORMERS_FLAGS.split())
    ours = [key for key in translation.open_keys(*swift_keys.MEGATRON_FLAGS.split()) if key not in theirs]
    theirs = [key for key in theirs if not key.endswith("_fusion")]
    if first_word in ("swift", "megatron"):
        return first_word == "megatron"
    if ours and theirs:
        raise UserError(f"{ours[0]} belongs to `megatron rlhf`, and {theirs[0]} to `swift rlhf`; remove one")
    if ours or theirs:
        return bool(ours)
    launcher = "megatron" if "--vllm_mode" in translation.given else "swift"
    translation.notes.append(f"taken for `{launcher} rlhf`; to choose, keep `swift rlhf` or `megatron rlhf` first")
    return launcher == "megatron"


def _model(translation: Translation, is_megatron: bool) -> None:
    key = "--train_type" if "--train_type" in translation.given else "--tuner_type"
    is_lora = translation.read(key, "full" if is_megatron else "lora", {"full": False, "lora": True})
    keys = "--freeze_vit", "--freeze_aligner"
    tower, merger = (translation.read(name, True, flag) for name in keys)
    if tower != merger and not is_lora:
        raise UserError("--freeze_vit and --freeze_aligner differ; vlrl freezes both or neither")
    if tower != merger:
        translation.notes.append("--freeze_aligner: vlrl's adapters treat the merger as they treat the tower")
    translation.write("model.freeze_vision", tower, *keys)
    rank = translation.read("--lora_rank", 8, count) if is_lora else 0
    alpha = translation.read("--lora_alpha", 32)
    shared.write_lora(translation, ("--lora_rank", "--lora_alpha", "--target_modules"), rank, alpha)
    translation.write("model.lora", translation.value("model.lora"), key)
    key = "--lr" if is_megatron else "--learning_rate"
    translation.write("train.learning_rate", translation.read(key, 1e-4 if is_lora else 1e-5, number), key)
    if translation.read("--lr_scheduler_kwargs.min_lr_rate") is not None:
        shared.write_lowest_rate(translation, "--lr_scheduler_kwargs.min_lr_rate")
    keys = "$NPROC_PER_NODE", "$NNODES"
    ranks_per_model = shared.write_parallel(translation, "train", "--") if is_megatron else 1
    per_node = translation.read(keys[0], None, count)
    translation.write("train.ranks", (per_node or ranks_per_model) * translation.read(keys[1], 1, count), *keys)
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
    if template := translation.read("--template", None, str):
        family = re.escape(template).replace("_", "[._-]")
        if re.match(rf"{family}(-[\d.]+b|_moe|$)", model, re.IGNORECASE):
            translation.ignore("it is the model's own chat template", "--template")
        else:
            translation.refuse("--template", f"{common.MODELS_FILES}, or remove it if it is the model's own")


def _source(written: Any) -> dict[str, Any]:
    """`name`, or `name#rows`, perhaps after the name of a hub."""
    path, _, rows = re.sub(r"^(hf|ms)::", "", str(written), flags=re.IGNORECASE).partition("#")
    is_hosted = Path(path).name == CLEVR and shared.is_hub_name(path) and not shared.is_present(path)
    source = {"path": CLEVR_ON_HUB if is_hosted else path}
    return source | {"limit": count(scalar(rows))} if rows else source


def _sources(written: Any) -> list[dict[str, Any]]:
    return [_source(entry) for entry in listed(written)]


def _data(translation: Translation) -> None:
    renamed, keys = translation.subtree("--columns.")
    for key in keys:
        if translation.read(key) not in COLUMNS:
            translation.refuse(key, "rewards get the file's own names; rename the column in the file")
    columns = {COLUMNS[new]: old for old, new in renamed.items() if new in COLUMNS}
    options = {"columns": columns} if columns else {}
    held = [source | options for source in translation.read("--val_dataset", [], _sources)]
    share = translation.read("--split_dataset_ratio", 0, number)
    options |= {"holdout": share} if share and not held else {}
    train = [source | options for source in translation.require("--dataset", _sources)]
    shared.write_data(translation, "data.train", train, "--dataset", "--split_dataset_ratio", *keys)
    shared.write_data(translation, "data.eval", held, "--val_dataset")
    others = [source["path"] for source in train if Path(source["path"]).name != CLEVR]
    if len(others) < len(train):
        translation.write("data.prompt_suffix", CLEVR_SUFFIX, "--dataset")
        if others:
            translation.mark("data.prompt_suffix", "ms-swift adds this to CLEVR only; give CLEVR its own domain")
    if hosted := [path for path in others if shared.is_hub_name(path) and not shared.is_present(path)]:
        reason = f"vlrl reads {', '.join(hosted)} from Hugging Face, without ms-swift's preprocessing; check it"
        translation.mark("data.train", reason)
    if not translation.read("--max_length"):
        translation.write("data.max_prompt_tokens", 2048)
        translation.mark("data.max_prompt_tokens", "without --max_length, ms-swift takes the model's whole context")


def _system(translation: Translation) -> None:
    """In ms-swift a row's own system message wins over --system, and in vlrl it is replaced."""
    if not (system := translation.read("--system", "", str)):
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


def _rewards(translation: Translation) -> None:
    target = "domains.all.rewards"
    keys = ("--reward_funcs", "--reward_weights", "--external_plugins")
    teaches = translation.read("--teacher_model")
    given = translation.read(keys[0], [], listed) if teaches else translation.require(keys[0], listed)
    names = [str(name) for name in given]
    weights = translation.read(keys[1], [1.0] * len(names), listed)
    if len(weights) != len(names):
        raise UserError(f"--reward_weights has {len(weights)} values, and --reward_funcs has {len(names)}")
    plugins = [str(path) for path in translation.read(keys[2], [], listed)]
    rewards = []
    for name, weight in zip(names, weights, strict=True):
        if name == "soft_overlong" and _is_overlong_buffer(translation, weight) and len(names) > 1:
            continue
        rewards.append(_reward(translation, target, name, plugins) | {"weight": weight})
    translation.write(target, rewards, *keys)
    for options in PACKAGED_REWARDS.values():
        translation.ignore(common.FEATURE_IS_OFF, *(f"--{name}" for name in options))
    if absent := [path for path in plugins if not shared.is_present(path)]:
        translation.mark(target, f"not found: {', '.join(absent)}. Rewards are matched by name; check them")


def _tools(translation: Translation) -> None:
    keys = "--multi_turn_scheduler", "--max_turns", "--completion_length_limit_scope"
    # With a server, the scheduler is a flag of `swift rollout`, and only DeepEyes' reward gives it away.
    usual = DEEPEYES if "deepeyes_reward" in translation.read("--reward_funcs", [], listed) else None
    if translation.read(keys[0], usual) != DEEPEYES:
        return
    shared.write_tools(translation, [shared.ZOOM], turns := translation.read(keys[1], 5, count), *keys[:2])
    if translation.read(keys[2], "per_round", same("per_round", "total")) == "per_round":
        translation.write("domains.all.max_turn_tokens", tokens := translation.value("rollout.max_completion_tokens"))
        translation.write("rollout.max_completion_tokens", tokens * turns, keys[2])


def _is_overlong_buffer(translation: Translation, weight: float) -> bool:
    keys = "--soft_cache_length", "--soft_max_length"
    longest = translation.value("rollout.max_completion_tokens")
    if translation.read(keys[1], longest) != longest:
        return False
    translation.write("grpo.overlong_buffer", {"tokens": translation.require(keys[0]), "factor": weight}, *keys)
    return True


def _reward(translation: Translation, target: str, name: str, plugins: list[str]) -> dict[str, Any]:
    present = [path for path in plugins if os.path.isfile(path)]
    registers = re.compile(rf"""orms(\[|\.update\([^)]*|\ ?\|?=\ ?\{{[^}}]*)["']?\b{re.escape(name)}\b""")
    homes = [path for path in present if registers.search(Path(path).read_text(errors="replace"))]
    if name in REWARDS and not homes:
        return {"type": REWARDS[name]}
    if name in PACKAGED_REWARDS and not homes:
        longest = translation.value("rollout.max_completion_tokens")
        defaults = {key: longest if value is None else value for key, value in PACKAGED_REWARDS[name].items()}
        options = {key: translation.read(f"--{key}", default) for key, default in defaults.items()}
        translation.write(target, [], *(f"--{key}" for key in options))
        translation.mark(target, f"{name} is ms-swift's code, so that package must be installed")
        return {"type": "swift", "function": f"swift.rewards.orm:{name}", **options}
    if not plugins:
        raise UserError(f"--reward_funcs: ms-swift has no reward called {name}, and --external_plugins is not set")
    return {"type": "swift", "function": f"{[*homes, *plugins][0]}:{name}"}


def _megatron_batches(translation: Translation) -> None:
    """ms-swift's batch sizes count completions."""
    keys = "--global_batch_size", "--steps_per_generation", "--generation_batch_size"
    per_update = translation.read(keys[0], 16, count)
    updates = translation.read(keys[1], None, count)
    per_rollout = translation.read(keys[2], per_update * (updates or 1), count)
    if updates and per_rollout != per_update * updates:
        raise UserError(f"{keys[2]} ({per_rollout}) must equal {keys[0]} x {keys[1]} ({per_update * updates})")
    _write_batches(translation, per_rollout, per_update, keys)


def _transformers_batches(translation: Translation) -> None:
    """Here --steps_per_generation counts micro-batches, and not updates."""
    keys = "--per_device_train_batch_size", "--gradient_accumulation_steps", "--steps_per_generation"
    sharing = translation.read("--sequence_parallel_size", 1, count)
    per_pass = translation.read(keys[0], 1, count) * max(1, translation.value("train.ranks") // sharing)
    per_update = per_pass * translation.read(keys[1], 1, count)
    passes = translation.read(keys[2], None, count)
    per_rollout = translation.read("--generation_batch_size", per_pass * passes if passes else per_update, count)
    if per_update % per_rollout == 0:  # several draws from the same weights make one update
        per_rollout = per_update
    _write_batches(translation, per_rollout, per_update, (*keys, "--generation_batch_size", "--sequence_parallel_size"))


def _write_batches(translation: Translation, per_rollout: int, per_update: int, keys: Sequence[str]) -> None:
    size = f"the completions of a rollout, by {', '.join(keys)}"
    group = "--num_generations"
    updates = shared.divide(per_rollout, per_update, size, "those of an update")
    translation.write("train.updates_per_step", updates, *keys)
    prompts = shared.divide(per_rollout, translation.value("rollout.completions_per_prompt"), size, group)
    translation.write("rollout.prompts_per_step", prompts, *keys, group)


def _loss(translation: Translation) -> None:
    estimator, usual_scale = translation.read(key := "--advantage_estimator", "grpo", ESTIMATORS)
    scale = translation.read("--scale_rewards", usual_scale, same("group", "batch", "none", "gdpo"))
    translation.write("grpo.advantage.scale", "group" if scale == "gdpo" else scale, "--scale_rewards")
    shared.write_estimator(translation, "gdpo" if scale == "gdpo" else estimator, key, "--scale_rewards")
    translation.write("grpo.kl_coef", coefficient := translation.value("grpo.kl_coef"), "--kl_in_reward")
    if coefficient and translation.read("--kl_in_reward", estimator != "grpo", flag):
        shared.write_kl_in_reward(translation)
    high = translation.read("--epsilon_high", translation.value("grpo.clip_low"), number)
    translation.write("grpo.clip_high", high, "--epsilon_high")
    loss, aggregation = translation.read("--loss_type", "grpo", LOSSES)
    translation.write("grpo.aggregation", aggregation, "--loss_type")
    shared.write_loss(translation, loss, "--loss_type", {name: f"--{name}" for name in ("tau_pos", "tau_neg")})
    if loss == "cispo":  # the weight is capped at --epsilon_high itself, and has no floor
        translation.write("grpo.clip_low", 1.0, "--loss_type")
        translation.write("grpo.clip_high", max(0.0, high - 1), "--loss_type")
    keys = "--rollout_importance_sampling_mode", "--rollout_importance_sampling_threshold"
    if mode := translation.read(keys[0], None, IMPORTANCE_MODES):
        translation.write("grpo.importance_cap", translation.read(keys[1], 2.0), *keys)
        translation.write("grpo.importance_mode", mode, keys[0])
    if translation.read("--teacher_model"):
        coefficient = translation.read(key := "--teacher_kl_coef", 1.0, number)
        shared.write_teacher(translation, "--teacher_model", coefficient, key)
    keys = "--dynamic_sample", "--max_resample_times"
    shared.write_redraws(translation, translation.read(keys[0], False, flag), translation.read(keys[1], 3), *keys)
    shared.write_betas(translation, "--", (0.9, 0.95))


def _length(translation: Translation, is_megatron: bool) -> None:
    """Under Megatron, epochs override a number of updates. Under transformers it is the other way round."""
    limits = "--train_iters" if is_megatron else "--max_steps", "--num_train_epochs", "--max_epochs"
    updates = translation.read(limits[0], -1, positive_or_off)
    epochs = translation.read(limits[1], translation.read(limits[2], None if is_megatron else 3), number)
    if epochs and (is_megatron or not updates):
        translation.write("train.epochs", epochs, *limits)
    else:
        updates = updates or translation.require(limits[0], count)
        translation.write("train.steps", shared.in_steps(translation, updates, limits[0]), *limits)
    keys = ("--lr_warmup_iters", "--lr_warmup_fraction") if is_megatron else ("--warmup_steps", "--warmup_ratio")
    updates = translation.read(keys[0], 0, number)
    share = translation.read(keys[1], 0, number)
    if 0 < updates < 1:  # transformers 5 takes a share here
        updates, share = 0, updates
    if translation.read("--lr_scheduler_type") == "constant":  # which has no warm-up
        updates = share = 0
    steps = 0 if share and is_megatron else shared.in_steps(translation, updates, keys[0])
    shared.write_warmup(translation, steps, share, _total_steps(translation), *keys)


def _total_steps(translation: Translation) -> int | None:
    if steps := translation.value("train.steps", None):
        return steps
    per_epoch = _steps_per_epoch(translation)
    return None if per_epoch is None else math.floor(translation.value("train.epochs") * per_epoch)


def _steps_per_epoch(translation: Translation) -> float | None:
    """Known only where every data set is cut to a number of rows."""
    sources = translation.value("data.train")
    if not all(isinstance(source, dict) and "limit" in source for source in sources):
        return None
    rows = sum(source["limit"] * (1 - source.get("holdout", 0)) for source in sources)
    return rows / translation.value("rollout.prompts_per_step")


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


def _write_interval(translation: Translation, target: str, name: str, default: float) -> None:
    """From --save_* or --eval_*: a number of updates, a share of the run, each epoch, or never."""
    keys = f"--{name}_steps", f"--{name}_interval", f"--{name}_strategy"
    key = keys[0] if keys[0] in translation.given else keys[1]
    updates = translation.read(key, default, number)
    usual = translation.read("--save_strategy", "steps")
    strategy = translation.read(keys[2], usual, same("steps", "epoch", "best", "no") | {False: "no"})
    if strategy == "steps" and updates >= 1:
        translation.write(target, shared.in_steps(translation, updates, key), *keys)
    elif strategy == "no":
        translation.write(target, 0, *keys)
    else:
        span = _steps_per_epoch(translation) if strategy == "epoch" else (_total_steps(translation) or 0) * updates
        translation.write(target, max(1, int(span)) if span and strategy != "best" else None, *keys)
        if translation.value(target) is None:
            translation.mark(target, "null is at the end only; give a number of steps")


def _records(translation: Translation, is_megatron: bool) -> None:
    _write_interval(translation, "checkpoint.every_steps", "save", 500)
    if translation.value("data.eval") or translation.read("--split_dataset_ratio"):
        saves = translation.read("--save_steps", translation.read("--save_interval", 500))
        _write_interval(translation, "eval.every_steps", "eval", saves)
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
    if translation.value("tracking.tensorboard") and (folder := translation.read("--tensorboard_dir")):
        translation.write("tracking.tensorboard", folder, "--tensorboard_dir")
