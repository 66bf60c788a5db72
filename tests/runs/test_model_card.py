"""A trained model's README.md, and the code in it."""

import itertools
import json

import pytest
import yaml
from markdown_it import MarkdownIt

import vlrl
from tests.support.commands import read_lines, read_summary
from tests.support.tiny import noise_image
from vlrl.cli import main
from vlrl.runs.model_card import EXAMPLE_QUESTION

SYSTEM_PROMPT = 'Be "brief".\n```\n# Not a heading'


def train(folder, model, data=(), domain=(), **model_settings):
    """Train for one step on the card's own question, and evaluate on it greedily."""
    noise_image(0, (300, 200)).save(folder / "image.png")
    row = {"prompt": EXAMPLE_QUESTION, "answer": "1"}
    if (model / "preprocessor_config.json").exists() or (model / "processor_config.json").exists():
        row |= {"prompt": f"<image>{EXAMPLE_QUESTION}", "image": "image.png"}
    rows = folder / "rows.jsonl"
    rows.write_text(json.dumps(row))
    system = folder / "system.txt"
    system.write_text(SYSTEM_PROMPT)
    config = {
        "output_dir": str(folder / "run"),
        "model": {"path": str(model), **model_settings},
        "data": {"train": str(rows), "eval": str(rows), "workers": 1, "system_prompt_file": str(system), **dict(data)},
        "domains": {"shapes": {"rewards": ["format"], "workers": 0, "prompt_suffix": "One word.", **dict(domain)}},
        "rollout": {"prompts_per_step": 1, "completions_per_prompt": 2, "max_completion_tokens": 6},
        "train": {"steps": 1},
        "eval": {"temperature": 0, "before_training": False},
        "tracking": {"tensorboard": False},
    }
    return vlrl.train(config)


def parsed(card):
    _, metadata, body = card.read_text().split("---\n", 2)
    return yaml.safe_load(metadata), MarkdownIt("commonmark").enable("table").parse(body)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_5_vl", {"domain": {"max_pixels": 300 * 200, "min_pixels": 56 * 56}}),
        ("internvl", {"processor_args": {"crop_to_patches": False}}),
        ("glm4v", {"data": {"max_pixels": 20_000}}),
        ("qwen3", {}),
    ],
)
def test_the_cards_code_gives_the_runs_greedy_answer(tiny_model, tmp_path, monkeypatch, capsys, family, settings):
    run = train(tmp_path, tiny_model(family, tied=False), **settings)
    assert main(["export", str(run), str(tmp_path / "exported")]) == 0
    monkeypatch.chdir(tmp_path / "exported")
    (tmp_path / "image.png").rename("image.png")
    _, tokens = parsed(tmp_path / "exported" / "README.md")
    (code,) = [token.content for token in tokens if token.info == "python"]
    capsys.readouterr()
    exec(code, {})
    (sample,) = read_lines(run / "eval" / "step-000001" / "samples.jsonl")
    assert capsys.readouterr().out == sample["response"] + "\n"


def test_a_card_gives_the_prompts_as_text_and_the_scores_but_no_path_or_secret(tiny_text, tmp_path, monkeypatch):
    monkeypatch.setenv("HOUSE_RULES", "the password is swordfish")
    run = train(tmp_path, tiny_text, domain={"prompt_suffix": "${oc.env:HOUSE_RULES}"})
    card = run / "model" / "README.md"
    metadata, tokens = parsed(card)
    assert metadata["pipeline_tag"] == "text-generation"
    assert [token.content for token in tokens if token.info == "text"] == [
        f"{SYSTEM_PROMPT}\n",
        "${oc.env:HOUSE_RULES}\n",
    ]
    cells = [following.content for token, following in itertools.pairwise(tokens) if token.type == "td_open"]
    assert cells[:3] == ["`shapes`", "1", f"{read_summary(run, 1)['domains']['shapes']['reward']:.3f}"]
    assert "swordfish" not in card.read_text()
    assert str(tiny_text.parent) not in card.read_text()
    assert card.read_text() == (run / "checkpoints" / "step-000001" / "model" / "README.md").read_text()
