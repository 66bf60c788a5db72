"""Losses and advantages against their papers' formulas, written out in plain Python, and a user's functions."""

import math
import os
import random
from statistics import fmean, stdev

import numpy as np
import pytest
import torch

from tests.support.scored import make_config
from vlrl import GroupScores, Tokens, UserError
from vlrl.config.sections.grpo import AdvantageConfig, GrpoConfig
from vlrl.objective.advantages import estimator, group_advantages
from vlrl.objective.losses import importance_weights
from vlrl.objective.policy_loss import loss_function, token_losses

rng = random.Random(0)
# These are the log-probs and advantages of five completions, with eight tokens each.
NEW = [-rng.uniform(0.1, 2) for _ in range(40)]
OLD = [-rng.uniform(0.1, 2) for _ in range(40)]
ADVANTAGES = [rng.choice([-1.5, -0.3, 0, 0.7, 2]) for _ in NEW]
# These are the two rewards of four groups. Their sum gives the second a weight of 0.5.
ACCURACY = [[1, 0, 0, 1], [0, 0, 0], [1, 1, 0, 1, 0], [1]]
LENGTH = [[0.1, 0.9, 0.4, 0.4], [0.3, 0.2, 0.9], [0.5] * 5, [0.2]]


def weighted_sum(accuracies, lengths):
    return [accuracy + 0.5 * length for accuracy, length in zip(accuracies, lengths, strict=True)]


REWARDS = [weighted_sum(accuracies, lengths) for accuracies, lengths in zip(ACCURACY, LENGTH, strict=True)]


def tokens():
    return Tokens(
        logprobs=torch.tensor(NEW, dtype=torch.float64, requires_grad=True),
        old_logprobs=torch.tensor(OLD, dtype=torch.float64),
        reference_logprobs=None,
        advantages=torch.tensor(ADVANTAGES, dtype=torch.float64),
        entropy=torch.zeros(40),
        completion=torch.arange(40) // 8,
    )


# Each of the next three gives one token's loss, and the derivative of that by the token's log-prob.
def clip(ratio, logprob, advantage):
    clipped_ratio = min(max(ratio, 0.8), 1.28)
    if ratio * advantage <= clipped_ratio * advantage:
        return -ratio * advantage, -ratio * advantage
    return -clipped_ratio * advantage, 0


def cispo(ratio, logprob, advantage):
    weight = min(ratio, 1.28)
    return -weight * advantage * logprob, -weight * advantage


def sapo(ratio, logprob, advantage):
    tau = 0.5 if advantage > 0 else 1.05
    gate = 1 / (1 + math.exp(-tau * (ratio - 1)))
    return -4 / tau * gate * advantage, -4 * gate * (1 - gate) * ratio * advantage


@pytest.mark.parametrize(
    ("formula", "loss"),
    [(clip, "clip"), (cispo, {"type": "cispo", "clip_low": 10}), (sapo, {"type": "sapo", "tau_pos": 0.5})],
)
def test_a_built_in_loss_has_its_papers_value_and_gradient(formula, loss):
    given = tokens()
    losses = token_losses(given, GrpoConfig(loss=loss, clip_high=0.28)).loss
    losses.sum().backward()
    for index, (new, old, advantage) in enumerate(zip(NEW, OLD, ADVANTAGES, strict=True)):
        value, derivative = formula(math.exp(new - old), new, advantage)
        assert losses[index].item() == pytest.approx(value)
        assert given.logprobs.grad[index].item() == pytest.approx(derivative)


def test_importance_weights_are_truncated_or_masked():
    trainer = torch.tensor([0.1, 0.3, 0.9]).log()
    engine = torch.tensor([0.2, 0.2, 0.2]).log()
    assert importance_weights(trainer, engine, 2, "truncate").tolist() == pytest.approx([0.5, 1.5, 2])
    assert importance_weights(trainer, engine, 2, "mask").tolist() == pytest.approx([0.5, 1.5, 0])


def groups():
    return [
        GroupScores(
            rewards=np.array(rewards, float),
            token_counts=np.arange(len(rewards)) + 1,
            parts={"accuracy": np.array(accuracy, float), "length": np.array(length), "logged": np.array(rewards)},
            weights={"accuracy": 1, "length": 0.5, "logged": 0},
        )
        for rewards, accuracy, length in zip(REWARDS, ACCURACY, LENGTH, strict=True)
    ]


def standardised(values):
    if len(set(values)) == 1:
        return [0] * len(values)
    return [(value - fmean(values)) / stdev(values) for value in values]


# Each of the next four gives the advantages of all groups, in one list.
def grpo():
    return [value for group in REWARDS for value in standardised(group)]


def rloo():
    advantages = []
    for group in REWARDS:
        for index, reward in enumerate(group):
            others = group[:index] + group[index + 1 :]
            advantages.append(reward - fmean(others) if others else 0)
    return advantages


def reinforce_pp():
    return standardised([reward - fmean(group) for group in REWARDS for reward in group])


def gdpo():
    sums = []
    for accuracies, lengths in zip(ACCURACY, LENGTH, strict=True):
        sums += weighted_sum(standardised(accuracies), standardised(lengths))
    return standardised(sums)


FORMULAS = {"grpo": grpo, "rloo": rloo, "reinforce_pp": reinforce_pp, "gdpo": gdpo}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_built_in_estimator_is_its_papers(name):
    config = AdvantageConfig(estimator=name, eps=0)
    assert np.concatenate(group_advantages(groups(), config)) == pytest.approx(FORMULAS[name]())


@pytest.mark.parametrize("name", FORMULAS)
def test_equal_rewards_give_exactly_no_advantage(name):
    equal = GroupScores(rewards=np.full(3, 0.1), token_counts=np.ones(3, int))
    all_masked = GroupScores(rewards=np.zeros(0), token_counts=np.zeros(0, int))
    advantages = group_advantages([equal, all_masked], AdvantageConfig(estimator=name, eps=0))
    assert [values.tolist() for values in advantages] == [[0, 0, 0], []]


@pytest.fixture
def mine(tmp_path):
    """Writes a user's function that returns `body`, and gives its name."""

    def write(body, parameters="x"):
        (tmp_path / "mine.py").write_text(f"import numpy as np, torch\ndef f({parameters}):\n    return {body}\n")
        return f"{tmp_path}/mine.py:f"

    return write


def test_a_users_loss_gets_its_tokens_and_options(mine):
    loss = {"type": mine("-scale * x.advantages * x.logprobs", "x, scale"), "scale": 2}
    losses = token_losses(tokens(), GrpoConfig(loss=loss)).loss
    assert losses.tolist() == pytest.approx(-2 * np.multiply(ADVANTAGES, NEW))


@pytest.mark.parametrize("kind", ["loss", "estimator"])
def test_an_edit_of_a_users_file_counts_from_the_next_run(mine, tmp_path, kind):
    field = "logprobs" if kind == "loss" else "rewards"
    named = mine(f"0 * x.{field} + 1")
    config = GrpoConfig(loss=named, advantage={"estimator": named})

    def start():
        return loss_function(config) if kind == "loss" else estimator(config.advantage)

    def value():
        if kind == "loss":
            return token_losses(tokens(), config).loss[0].item()
        return group_advantages(groups(), config.advantage)[0][0]

    start()
    mine(f"0 * x.{field} + 20")
    os.utime(tmp_path / "mine.py", (1, 1))
    assert value() == 1
    start()
    (tmp_path / "mine.py").unlink()
    assert value() == 20


def test_a_users_advantages_may_be_any_array_and_are_then_clipped(mine):
    config = AdvantageConfig(estimator=mine("torch.tensor(x.parts['accuracy'] * x.token_counts)"), clip=3)
    assert group_advantages(groups(), config)[0].tolist() == [1, 0, 0, 3]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x.logprobs.mean()", r"the shape \(\).*one value per token"),
        ("x.logprobs[:, None]", r"the shape \(40, 1\)"),
        ("x.logprobs.detach().numpy()", "a ndarray"),
        ("x.logprobs.log()", "NaN or infinity for 40 of 40"),
        ("x.advantages", "no gradient"),
        ("x.logprobs - x.reference_logprobs", "(?s)failed.*line 3.*NoneType"),
    ],
)
def test_a_loss_that_goes_wrong_is_named(mine, body, message):
    with pytest.raises(UserError, match=message) as error:
        token_losses(tokens(), GrpoConfig(loss=mine(body)))
    assert "mine.py:f" in str(error.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x.rewards.mean()", r"the shape \(\).*each of 4 completions"),
        ("None", "returned None"),
        ("{'a': 1}", "returned {'a': 1}"),
        ("x.rewards * np.nan", "NaN"),
        ("x.parts['missing']", "(?s)failed.*KeyError"),
    ],
)
def test_an_estimator_that_goes_wrong_is_named(mine, body, message):
    with pytest.raises(UserError, match=message) as error:
        group_advantages(groups(), AdvantageConfig(estimator=mine(body)))
    assert "mine.py:f" in str(error.value)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("cispoo", "did you mean cispo"),
        ("nowhere.py:f", "cannot read"),
        ({"type": "sapo", "tau": 1}, "tau: unknown key; did you mean tau_"),
        ({"type": "sapo", "tau_pos": 0}, "tau_pos: should be greater than or equal to"),
        ({"type": "clip", "dual_clip": 3}, "did you mean grpo.dual_clip"),
        ({"type": "math:sqrt", "scale": 1}, "cannot be called"),
    ],
)
def test_a_loss_that_cannot_work_is_refused(loss, message):
    with pytest.raises(UserError, match=rf"grpo\.loss.*{message}"):
        token_losses(tokens(), make_config(grpo={"loss": loss}).grpo)
