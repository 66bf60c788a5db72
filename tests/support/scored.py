"""Scored groups and a config, for tests of what a run records."""

import numpy as np

from vlrl.config import load_config
from vlrl.types import Completion, Media, Outcome, Prompt, ScoredGroup


def outcome(reward, **fields):
    return Outcome(**{"response": "r", "reward": reward, "parts": {"math": reward}, "correct": reward >= 1, **fields})


def media_of(images):
    return tuple(map(Media.of_image, images))


def group(*outcomes, truncated=0, slot=0, images=(), **fields):
    fields = {"file": "data/test.parquet", "row": 0, "tag": "t", "domain": "d", "media": media_of(images), **fields}
    completions = tuple(
        Completion(token_ids=np.zeros(3), logprobs=np.zeros(3), finish_reason="length" if i < truncated else "stop")
        for i in range(len(outcomes))
    )
    prompt = Prompt(token_ids=np.zeros(1), **fields)
    return ScoredGroup(slot=slot, prompt=prompt, completions=completions, outcomes=outcomes)


def make_config(**fields):
    return load_config({"model": {"path": "m"}, "domains": {"d": {"rewards": ["format"]}}, **fields})
