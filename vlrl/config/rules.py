"""Combinations of keys that cannot work. Each message names the keys and a fix."""

import re
from collections import Counter
from collections.abc import Iterator

from vlrl.config.roles import ModelRole
from vlrl.config.schema import Config
from vlrl.config.sections.training import Parallel
from vlrl.errors import suggest

# These share the `reward/` prefix of metrics with the domains.
RESERVED_DOMAIN_NAMES = ("mean", "errors")
_HELD_OUT_SCORE = re.compile(
    r"(?P<kind>eval|eval_tags)/(?P<name>.*?)/(reward|success_rate|(mean|pass|maj)@\d+|coco_ap(50|75)?|parts/.+)"
)


def conflicts(config: Config) -> list[str]:
    return [
        *_sources(config),
        *_domains(config),
        *_lost_backslashes(config),
        *_batches(config),
        *_layouts(config),
        *_engine(config),
        *_keep_best(config),
        *_others(config),
    ]


def _sources(config: Config) -> Iterator[str]:
    for split, sources in (("train", config.data.train), ("eval", config.data.eval)):
        for index, source in enumerate(sources):
            key = f"data.{split}.{index}"
            if source.holdout and split == "eval":
                yield f"{key}.holdout: it moves training rows to evaluation, so it belongs under data.train"
            if source.keep and source.keep.min_pass_rate > source.keep.max_pass_rate:
                yield f"{key}.keep: min_pass_rate must not exceed max_pass_rate"
            if source.template and source.columns.prompt:
                yield f"{key}: template takes the place of columns.prompt; use that column in the template"
            problem = _template_problem(source.template) if source.template else None
            if problem:
                yield f"{key}.template: {problem}"


def _lost_backslashes(config: Config) -> Iterator[str]:
    r"""Within double quotes, YAML reads the \b of \boxed as a backspace, and the \t of \times as a tab."""
    texts = {"data.prompt_suffix": config.data.prompt_suffix}
    texts |= {f"domains.{name}.prompt_suffix": domain.prompt_suffix for name, domain in config.domains.items()}
    for split, sources in (("train", config.data.train), ("eval", config.data.eval)):
        texts |= {f"data.{split}.{index}.template": source.template for index, source in enumerate(sources)}
    for key, text in texts.items():
        if text and re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f]|\t(imes|heta|ext\w*\{)|\r[a-z]", text):
            yield f"{key}: has a control character where a backslash was meant; put the text in single quotes"


def _template_problem(template: str) -> str | None:
    import jinja2

    if template.endswith((".jinja", ".j2", ".jinja2")):
        return "give the template's text, not a file's name"
    try:
        jinja2.Environment().compile(template)
    except jinja2.TemplateSyntaxError as error:
        return f"not valid Jinja, in line {error.lineno}: {error.message}"
    single_braces = re.search(r"\{(\w+)\}", template.replace("boxed{", ""))
    if single_braces and "{{" not in template:
        return f"{single_braces[0]} would stay as it is; a column is filled in as {{{{ {single_braces[1]} }}}}"
    return None


def _domains(config: Config) -> Iterator[str]:
    buffer = config.grpo.overlong_buffer
    for name, domain in config.domains.items():
        if domain.min_pixels and domain.max_pixels and domain.min_pixels > domain.max_pixels:
            yield f"domains.{name}.min_pixels ({domain.min_pixels}) must not exceed its max_pixels"
        if buffer and domain.max_completion_tokens and buffer.tokens > domain.max_completion_tokens:
            yield f"domains.{name}.max_completion_tokens must be at least grpo.overlong_buffer.tokens ({buffer.tokens})"
        if name in RESERVED_DOMAIN_NAMES or "/" in name:
            yield f"domains.{name}: rename it; metric names reserve 'mean', 'errors' and '/'"
        if domain.environment and domain.tools:
            yield f"domains.{name}: set `tools` or `environment`, not both; an environment reads the calls itself"
        if domain.environment and config.eval.blind:
            yield f"eval.blind shuffles rows' images, and cannot shuffle those of domains.{name}.environment"
        is_trained = config.data.train and domain.probability != 0
        if is_trained and not (domain.rewards or config.supervised or config.grpo.distill):
            yield f"domains.{name}.rewards: is required; only `vlrl sft` (check --sft) and grpo.distill need none"
        if not domain.tags and len(config.domains) > 1:
            yield f"domains.{name}.tags: list the tags that it takes, or '*' for all that no other domain takes"
        for label, count in Counter(reward.label for reward in domain.rewards).items():
            if count > 1:
                yield f"domains.{name}.rewards: {count} rewards are called {label}; give each its own `name`"
        for label, count in Counter(tool.label for tool in domain.tools).items():
            if count > 1:
                yield f"domains.{name}.tools: {count} tools are called {label}; give each a different `name`"
    unset = [name for name, domain in config.domains.items() if domain.probability is None]
    total = sum(domain.probability or 0 for domain in config.domains.values())
    if unset and total > 0:
        yield f"domains.{unset[0]}.probability: set it, since other domains set theirs; or leave it out of all"


def _batches(config: Config) -> Iterator[str]:
    train = config.train
    rollout = config.rollout
    if train.steps is not None and train.epochs is not None:
        yield "train.steps and train.epochs are both set; set one of them to null"
    prompts = rollout.prompts_per_step
    size = rollout.completions_per_prompt
    updates = train.updates_per_step
    if prompts % updates:
        groups_per_update = prompts // updates
        nearest = [groups for groups in (groups_per_update, groups_per_update + 1) if groups]
        completion_counts = " or ".join(str(groups * size) for groups in nearest)
        prompt_counts = " or ".join(str(groups * updates) for groups in nearest)
        yield (
            f"rollout.prompts_per_step ({prompts} prompts x {size} completions) / train.updates_per_step ({updates}) "
            f"is {prompts * size / updates:g} completions per update, which is not whole groups of {size}. For "
            f"{completion_counts} completions per update, set rollout.prompts_per_step to {prompt_counts}"
        )
    buffer = config.grpo.overlong_buffer
    if buffer and buffer.tokens > rollout.max_completion_tokens:
        yield (
            f"grpo.overlong_buffer.tokens ({buffer.tokens}) must not exceed "
            f"rollout.max_completion_tokens ({rollout.max_completion_tokens})"
        )


def _layout(role: ModelRole) -> Iterator[str]:
    key = role.section
    ranks = role.ranks
    parallel = role.parallel
    if role.backend == "torch" and parallel != Parallel():
        yield f"{key}.parallel needs {key}.backend: megatron; the torch backend is data-parallel only"
    elif ranks % parallel.ranks_per_model:
        yield (
            f"{key}.ranks ({ranks}) must be a multiple of {key}.parallel's tensor x pipeline x context = "
            f"{parallel.tensor} x {parallel.pipeline} x {parallel.context} = {parallel.ranks_per_model}"
        )


def _layouts(config: Config) -> Iterator[str]:
    train = config.train
    reference = config.reference
    yield from _layout(config.policy_role)
    if train.backend == "megatron" and config.model.lora:
        yield "model.lora needs train.backend: torch"
    if train.backend == "megatron" and train.master_weights == "compensated":
        yield "train.master_weights: compensated needs train.backend: torch; Megatron keeps float32 master weights"
    if not (config.uses_reference or config.grpo.distill):
        return
    if not config.has_reference_model:
        if reference.backend == "megatron" or reference.parallel or reference.ranks or not reference.colocate:
            yield "reference: under model.lora it is the policy with adapters off; remove its keys or set its path"
        return
    if reference.parallel or reference.ranks or reference.backend:
        yield from _layout(config.reference_role)
    if reference.colocate and config.reference_role.ranks > train.ranks:
        yield (
            f"reference.ranks ({reference.ranks}) exceeds train.ranks ({train.ranks}), whose devices it shares; "
            "lower it or set reference.colocate: false"
        )


def _engine(config: Config) -> Iterator[str]:
    rollout = config.rollout
    engine = config.engine_role
    yield from engine.kind.rules(rollout, config.max_sequence_tokens)
    if rollout.max_lag_steps and engine.on_trainer_devices:
        yield (
            "rollout.max_lag_steps above 0 generates while training, so the engine needs devices of its own: "
            "set rollout.engine: vllm_server or rollout.colocate: false"
        )
    if rollout.weight_transfer == "ipc" and not engine.on_trainer_devices:
        yield "rollout.weight_transfer: ipc needs the engine on the trainer's GPUs; use nccl or files"
    if rollout.weight_transfer == "nccl" and engine.kind.has_gpu_routes and engine.on_trainer_devices:
        yield "rollout.weight_transfer: nccl cannot join two processes on one GPU; use ipc or rollout.colocate: false"


def _keep_best(config: Config) -> Iterator[str]:
    metric = config.checkpoint.keep_best
    if not metric:
        return
    if config.data.train and (not config.data.evaluates or config.eval.every_steps == 0):
        yield "checkpoint.keep_best goes by evaluations, so it needs data.eval or a holdout, and eval.every_steps not 0"
    if metric == "eval/loss":
        if not config.supervised:
            yield "checkpoint.keep_best: only `vlrl sft` has an eval/loss"
        return
    match = _HELD_OUT_SCORE.fullmatch(metric)
    if not match:
        yield (
            f"checkpoint.keep_best: {metric} is not a held-out score; give eval/<domain>/ or eval_tags/<tag>/, "
            f"and then reward, pass@<k>, coco_ap or parts/<reward>, as in eval/{next(iter(config.domains))}/reward"
        )
    elif match["kind"] == "eval" and match["name"] not in config.domains:
        yield f"checkpoint.keep_best: there is no domain {match['name']}; {suggest(match['name'], config.domains)}"


def _others(config: Config) -> Iterator[str]:
    data = config.data
    train = config.train
    if data.min_pixels and data.max_pixels and data.min_pixels > data.max_pixels:
        yield f"data.min_pixels ({data.min_pixels}) must not exceed data.max_pixels ({data.max_pixels})"
    if train.min_learning_rate > train.learning_rate:
        yield f"train.min_learning_rate ({train.min_learning_rate}) must not exceed train.learning_rate"
    if config.grpo.dynamic_sampling_attempts > 1 and config.rollout.completions_per_prompt == 1:
        yield "grpo.dynamic_sampling_attempts above 1 needs rollout.completions_per_prompt above 1"
