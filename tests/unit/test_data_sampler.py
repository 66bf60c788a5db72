"""Domain interleaving."""

import random
from collections import Counter
from fractions import Fraction

import pytest

from tests.support.data import check, make_config, questions, write_jsonl
from vlrl.data import Sampler
from vlrl.data.sampler import Quotas

ROWS = {"big": 60, "small": 15, "held": 5}


@pytest.fixture(scope="module")
def sampler(tmp_path_factory, tiny_text):
    rows = [row for tag, count in ROWS.items() for row in questions(count, data_source=tag)]
    path = write_jsonl(tmp_path_factory.mktemp("rows") / "a.jsonl", rows)

    def domains(probabilities):
        return {
            n: {"tags": n, "probability": p, "rewards": ["format"]} for n, p in zip(ROWS, probabilities, strict=True)
        }

    def make(*probabilities, seed=0):
        top = {"seed": seed, "rollout": {"prompts_per_step": 5}}
        return Sampler(result.dataset("train"), make_config(tiny_text, path, domains(probabilities), top))

    with check(tiny_text, path, domains([None] * 3), workers=2) as result:
        yield make


def rows(sampler, step, attempt=0):
    return [prompt.row for prompt in sampler.prompts(step, attempt)]


def test_fractions_are_carried_and_each_domain_cycles_by_itself(sampler):
    drawing = sampler(9, 1, 0)  # half a prompt per step for the small domain
    steps = [drawing.prompts(step) for step in range(1, 61)]
    assert all(len(prompts) == 5 for prompts in steps)
    assert drawing.trainable_rows == 75
    assert Counter(prompt.domain for prompts in steps for prompt in prompts) == {"big": 270, "small": 30}
    small = [prompt.row for prompts in steps for prompt in prompts if prompt.domain == "small"]
    assert sorted(small[:15]) == sorted(small[15:]) == list(range(60, 75))
    assert small[:15] != small[15:]


def test_unset_probabilities_visit_every_row_once_per_epoch(sampler):
    drawing = sampler(None, None, 0)
    assert sorted(row for step in range(1, 16) for row in rows(drawing, step)) == list(range(75))


def test_a_step_depends_only_on_seed_step_and_attempt(sampler):
    in_order = sampler(0.63, 0.3, 0.07)
    jumping = sampler(0.63, 0.3, 0.07)
    expected = {step: rows(in_order, step) for step in range(1, 41)}
    for step in (40, 3, 4, 39, 1, 1):
        assert rows(jumping, step, 1) == rows(sampler(0.63, 0.3, 0.07), step, 1)
        assert rows(jumping, step) == expected[step]
    assert rows(sampler(0.63, 0.3, 0.07, seed=1), 1) != expected[1]
    assert rows(jumping, 100_000) == rows(in_order, 100_000)


def test_later_attempts_draw_fresh_prompts_in_the_same_mix(sampler):
    drawing = sampler(0.6, 0.4, 0)
    attempts = [drawing.prompts(2, attempt) for attempt in range(4)]
    assert len({prompt.row for prompts in attempts for prompt in prompts}) == 20
    assert all(Counter(prompt.domain for prompt in prompts) == {"big": 3, "small": 2} for prompts in attempts)
    assert sorted(rows(sampler(0, 0, 1), 1, 3)) == list(range(75, 80))  # no fresh row is left


@pytest.mark.parametrize("seed", range(10))
def test_quotas_fill_every_step_and_never_drift(seed):
    draw = random.Random(seed)
    weights = {str(n): Fraction(draw.choice([1, 3, 50, draw.randint(1, 999)])) for n in range(draw.randint(1, 7))}
    size = draw.choice([1, 3, 8, 256])
    quotas = Quotas(weights, size)
    drawn = Counter()
    for step in range(1, 300):
        spans = quotas.spans(step)
        assert sum(map(len, spans.values())) == size
        for name, span in spans.items():
            share = weights[name] * size / sum(weights.values())
            assert span.start == drawn[name]
            assert abs(len(span) - share) < 1
            assert abs(span.stop - share * step) < 2
            drawn[name] = span.stop
