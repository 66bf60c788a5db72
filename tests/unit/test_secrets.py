"""Errors are stored and shown, so the environment's secrets are taken out of them."""

from urllib.parse import quote_plus

import pytest

from vlrl.system.secrets import redacted
from vlrl.workers.protocol import MAX_ERROR_CHARS, describe


@pytest.mark.parametrize(
    ("name", "value", "quoted"),
    [
        ("JUDGE_KEY", "hunter2", "hunter2"),
        ("judge_token", " sk-1/2+3=\n", quote_plus("sk-1/2+3=")),
        ("GRADER", "d41d8cd98f00b204", "d41d8cd98f00b204"),
        ("GRADER_URL", "https://me:swordfish@grader.test/v1", "swordfish"),
        ("GRADER_URL", "https://grader.test/v1?sig=swordfish&x=1", "swordfish"),
        ("HEADER", "Bearer swordfish", "swordfish"),
    ],
)
def test_a_secret_is_replaced_by_its_name(monkeypatch, name, value, quoted):
    monkeypatch.setenv(name, value)
    assert redacted(f"429 for '{quoted}'") == f"429 for '${{{name}}}'"


def test_paths_and_short_words_stay(monkeypatch, tmp_path):
    monkeypatch.setenv("KEY_FOLDER", str(tmp_path))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    text = f"{tmp_path}/rewards.py returned false"
    assert redacted(text) == text


def test_cutting_a_long_traceback_leaves_no_part_of_a_secret(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "first-half-second-half")
    error = RuntimeError("first-half-second-half" + "." * (MAX_ERROR_CHARS - len("second-half")))
    assert "second-half" not in describe(error)
