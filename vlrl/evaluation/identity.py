"""What an evaluation's results depend on, so that it resumes only from rows that it would have given itself."""

import hashlib
import json
from importlib import metadata
from pathlib import Path

from vlrl.config import Config
from vlrl.config.files import public_values
from vlrl.data import Dataset
from vlrl.processing.spec import ModelSpec
from vlrl.runs.settings import flat_values, matches, weights_digest

# These keys change how an evaluation runs, or concern only training.
_NO_EFFECT = (
    "name output_dir data.workers data.cache_dir data.timeout_seconds domains.*.workers domains.*.concurrency "
    "rollout.replicas rollout.server.concurrency rollout.server.timeout_seconds rollout.server.token_env "
    "rollout.vllm.gpu_memory_utilization grpo.* train.* reference.* placement.* checkpoint.* tracking.* guards.*"
)


def evaluation_identity(config: Config, model: ModelSpec, rows: Dataset) -> str:
    settings = {
        key: value for key, value in flat_values(config.model_dump(mode="json")) if not matches(key, _NO_EFFECT)
    }
    # An option from the environment may be a key that has since been renewed.
    written = dict(flat_values(public_values(config)))
    settings |= {key: written[key] for key in settings if key.endswith((".rewards", ".tools", ".environment"))}
    parts = [
        settings,
        _vlrl_version(),
        weights_digest(model.folder) if config.engine_role.kind.needs_model else None,
        model.dtype_name,
        model.prompt_format.fingerprint,
        rows.fingerprint,
        [hashlib.sha256(path.read_bytes()).hexdigest() for path in _users_files(config) if path.is_file()],
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _users_files(config: Config) -> list[Path]:
    """The system prompts, and the files of the user's code that the config names, as a file or as a local module."""
    names = [config.data.system_prompt_file]
    for domain in config.domains.values():
        names.append(domain.system_prompt_file)
        functions = [reward.type for reward in domain.rewards] + [tool.type for tool in domain.tools]
        functions += [str(reward.options.get("function", "")) for reward in domain.rewards]
        if domain.environment:
            functions += [domain.environment.type, str(domain.environment.options.get("factory", ""))]
        for function in functions:
            where = function.rpartition(":")[0]
            names.append(where if where.endswith(".py") else where.replace(".", "/") + ".py")
    return [Path(name).expanduser() for name in names if name]


def _vlrl_version() -> str:
    try:
        return metadata.version("vlrl")
    except metadata.PackageNotFoundError:
        return ""
