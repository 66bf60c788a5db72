"""Loading a config: overrides, mistakes, secrets, and the page that documents its keys."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from vlrl import UserError
from vlrl.config import dump_config, load_config
from vlrl.config.idle import idle_keys
from vlrl.config.keys import schema_keys

ROOT = Path(__file__).parents[2]
SMALLEST = "model:\n  path: some/model\ndata:\n  train: a.parquet\ndomains:\n  math:\n    rewards: [{type: math}]\n"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config.yaml").write_text(SMALLEST)
    return tmp_path / "config.yaml"


def test_an_override_reaches_any_key_and_is_read_as_yaml(path):
    overrides = ["train.learning_rate=3e-6", "domains.math.rewards.0.weight=2", "data.eval=[b, {path: c, limit: 3}]"]
    config = load_config(path, overrides)
    assert config.train.learning_rate == 3e-6
    assert config.domains["math"].rewards[0].weight == 2
    assert [(source.path, source.limit) for source in config.data.eval] == [("b", None), ("c", 3)]


def test_interpolations_are_resolved_after_all_overrides(path):
    config = load_config(path, ["name=big", "train.steps=${rollout.top_k}", "rollout.top_k=7"])
    assert config.output_dir == "output/big"
    assert config.train.steps == 7


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.freze_vision=true", "model.freze_vision: unknown key; did you mean freeze_vision?"),
        ("learning_rate=1", "did you mean train.learning_rate?"),
        ("domains.math.probabilty=1", "domains.math.probabilty: unknown key; did you mean probability?"),
        ("train.steps=many", "train.steps: should be a valid integer"),
        ("train.steps=true", "train.steps: should be a number"),
        ("train.learning_rate=.nan", "train.learning_rate: should be a finite number"),
        ("rollout.engine=sglang", "rollout.engine: should be 'embedded', 'vllm', 'vllm_server' or 'openai'"),
        ("rollout.max_completion_tokens=1000000", "less than or equal to 131072"),
        ("name=${nowhere}", "nowhere"),
        ("train.steps", "write key=value"),
        ("train.steps=[", "not valid YAML"),
        ("domains.math.rewards.4.weight=1", "domains.math.rewards"),
        ("train.steps=3 train.epochs=1", "train.steps and train.epochs"),
        ("rollout.max_lag_steps=1", "rollout.colocate: false"),
        ("rollout.engine=vllm rollout.max_lag_steps=1", "rollout.colocate: false"),
        ("train.parallel.tensor=2 train.ranks=2", "train.backend: megatron"),
        ("train.backend=megatron train.ranks=6 train.parallel.tensor=4", "4 x 1 x 1 = 4"),
        ("train.backend=megatron model.lora.rank=4", "model.lora needs train.backend: torch"),
        ("domains.other.rewards=[format]", "domains.math.tags"),
        ("domains.math.rewards=[math,math]", "give each its own `name`"),
        ("grpo.overlong_buffer.tokens=5000", "must not exceed rollout.max_completion_tokens"),
        (
            "rollout.prompts_per_step=3 train.updates_per_step=2",
            "12 completions per update, which is not whole groups of 8. For 8 or 16",
        ),
    ],
)
def test_mistakes_name_the_key_and_the_fix(path, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(path, overrides.split())


def doubling_aliases(levels):
    """A short file that would fill the memory, since each key holds the one before it twice."""
    lines = ["k0: &k0 [1]"]
    for level in range(1, levels + 1):
        lines.append(f"k{level}: &k{level} [*k{level - 1}, *k{level - 1}]")
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a config is a mapping"),
        ("- a\n", "a config is a mapping"),
        ("model:\n\tpath: x\n", "line 2"),
        (SMALLEST + "seed: 1\nseed: 2\n", "duplicate key seed"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("a: &a [*a]", "recursive aliases"),
        (doubling_aliases(levels=40), "limit of 10000"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=range(8),
)
def test_unreadable_files_are_refused(path, text, message):
    path.write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(path, encoding):
    clean = load_config(path)
    path.write_bytes(("\n" + SMALLEST).replace("\n", "\r\n\r\n").encode(encoding))
    assert load_config(path) == clean


def test_pixel_limits_come_from_the_environment_unless_set(path, monkeypatch):
    monkeypatch.setenv("MAX_PIXELS", "602112")
    assert load_config(path).data.max_pixels == 602112
    assert load_config(path, ["data.max_pixels=9000"]).data.max_pixels == 9000


def test_a_pixel_limit_in_the_environment_must_be_a_number(path, monkeypatch):
    monkeypatch.setenv("MAX_PIXELS", "lots")
    with pytest.raises(UserError, match="MAX_PIXELS"):
        load_config(path)


def test_a_dump_reads_back_the_same_and_holds_no_secret(path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "hunter2")
    rewards = "domains.math.rewards=[{type: 'j.py:judge', key: '${oc.env:JUDGE_KEY}', header: 'Bearer ${.key}'}]"
    config = load_config(path, [rewards, r"data.prompt_suffix='costs \${5}'"])
    assert config.domains["math"].rewards[0].options["header"] == "Bearer hunter2"
    dumped = dump_config(config)
    path.write_text(dumped)
    assert "hunter2" not in dumped
    assert "output/run" in dumped
    assert load_config(path) == config


@pytest.mark.parametrize("arguments", [["--help"], ["train", "CONFIG", "train.stepz=1"], ["eval", "absent.yaml"]])
def test_help_and_config_errors_answer_without_torch(path, arguments):
    arguments = [str(path) if word == "CONFIG" else word for word in arguments]
    command = [sys.executable, "-X", "importtime", "-m", "vlrl", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == (0 if arguments == ["--help"] else 2)
    assert "Traceback" not in result.stderr
    assert re.search(r"\| +pydantic\n", result.stderr)
    assert not re.search(r"\| +torch\n", result.stderr)


def test_the_manual_is_what_the_docstrings_say():
    script = runpy.run_path(str(ROOT / "scripts" / "config_docs.py"))
    assert script["PAGE"].read_text() == script["page"](), "run `make docs`"


def documented_defaults():
    """The text in the Default column of docs/config.md, by each key's name in the schema."""
    page = (ROOT / "docs" / "config.md").read_text()
    rows = re.findall(r"^\| `([\w.<>\[\]]+)` \| (.*?) \|", page, re.MULTILINE)
    return {key.replace(".<name>", "").replace("[]", ""): default for key, default in rows}


def schema_fields():
    fields = {}
    for key, field in schema_keys():
        fields.setdefault(key, field)  # In a union, the first member gives the default.
    return fields


def test_the_manual_lists_every_key_and_no_other():
    keys = set(schema_fields())
    sections = {key for key in keys if any(other.startswith(f"{key}.") for other in keys)}
    listed_elsewhere = {key for key in keys if key.startswith(("data.eval.", "reference.parallel."))}
    documented = set(documented_defaults())
    assert keys - sections - listed_elsewhere <= documented
    assert documented <= keys


def test_the_manual_states_each_keys_default():
    fields = schema_fields()
    for key, default in documented_defaults().items():
        field = fields[key]
        if field.is_required():
            assert default == "required", key
        else:
            stated = yaml.safe_load(default.strip("`"))
            expected = list(field.default) if isinstance(field.default, tuple) else field.default
            assert stated == expected, key


def test_overrides_reach_into_shorthands_and_keep_references(path, monkeypatch):
    monkeypatch.setenv("ROWS", "private.parquet")
    short = ["domains.math.rewards=[math, format]", "data.train=${oc.env:ROWS}", "data.eval={path: '${oc.env:ROWS}'}"]
    config = load_config(path, [*short, "domains.math.rewards.1.weight=2", "data.train.0.limit=4"])
    assert [(reward.type, reward.weight) for reward in config.domains["math"].rewards] == [("math", 1), ("format", 2)]
    assert config.data.train[0].path == "private.parquet"
    assert config.data.train[0].limit == 4
    dumped = dump_config(config)
    path.write_text(dumped)
    assert "private" not in dumped
    assert load_config(path).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("rollout.vllm.sleep_level=1", "rollout.vllm.sleep_level: no effect, since rollout.engine is embedded"),
        ("grpo.kl_coef=0 reference.path=other", "reference.path: no effect, since grpo.kl_coef is 0"),
        ("grpo.loss=sapo grpo.clip_high=0.3", "grpo.clip_high: no effect, since grpo.loss is not clip or cispo"),
    ],
)
def test_a_key_without_an_effect_gets_a_warning(path, overrides, warning):
    assert list(idle_keys(load_config(path, overrides.split()))) == [warning]


def test_a_key_of_the_chosen_engine_gets_no_warning(path):
    config = load_config(path, ["rollout.engine=vllm", "rollout.vllm.sleep_level=1"])
    assert list(idle_keys(config)) == []
