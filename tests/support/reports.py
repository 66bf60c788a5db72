"""Run folders made without a model, for tests of the report."""

import json
import re

from tests.support.scored import group, make_config, outcome
from vlrl.config import dump_config
from vlrl.monitoring.records import Records
from vlrl.types import Box

CAT = Box("cat", (100, 200, 500, 600))
NEAR = Box("cat", (120, 220, 520, 620))
FAR = Box("cat", (600, 0, 1400, 100))


def boxes(*predicted, true=(CAT,), correct=False):
    return outcome(0.5, true_boxes=true, predicted_boxes=predicted, correct=correct)


def make_run(folder, **fields):
    """Leaving the `Records` that this returns writes the report."""
    config = make_config(tracking={"tensorboard": False}, **fields)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(dump_config(config))
    return Records(config, folder)


def evaluate(records, step, rewards, **settings):
    groups = [group(outcome(float(reward)), row=row) for row, reward in enumerate(rewards)]
    return records.evaluation(step, groups, settings, 0)


def page_data(path):
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', path.read_text())[1])
