"""The learner and the optimizer, against a plain GRPO written over transformers and torch.optim.AdamW."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.backends import (
    GRADIENT_PROBE,
    TEMPERATURE,
    make_backend,
    make_config,
    make_work,
    probed_gradients,
    prompt_format_of,
    weights_of,
    worst_gradient_error,
)
from tests.support.tiny import Plain, mixed_prompts, random_groups
from vlrl.placement.local import LocalPlacement
from vlrl.training.learner import Learner, learning_rate
from vlrl.training.work import Work, share
from vlrl.types import Media, Outcome, Prompt, ScoredGroup

REWARDS = [(1.0, 0.0, 0.5, 0.0), (0.0, 0.0, 1.0, 1.0), (0.2, 0.9, 0.1, 0.4), (1.0, 1.0, 1.0, 1.0)]
BASE = ["rollout.prompts_per_step=4", "train.learning_rate=1e-3", "train.adam_eps=1e-4"]


def scored_groups(folder, rewards=REWARDS):
    described = prompt_format_of(folder)
    groups = random_groups([*mixed_prompts(described), mixed_prompts(described, 1)[1]])
    return [
        ScoredGroup(**vars(group), outcomes=tuple(Outcome(response="", reward=reward) for reward in values))
        for group, values in zip(groups, rewards, strict=True)
    ]


def with_completions(group, **changes):
    return replace(group, completions=tuple(replace(completion, **changes) for completion in group.completions))


def make_learner(folder, *overrides, reference=None):
    backend = make_backend(folder, *BASE, *overrides)
    placement = LocalPlacement()
    policy = placement.worker_group("policy", "policy", lambda _: backend)
    workers = (
        placement.worker_group("reference", "reference", lambda _: make_backend(reference, trains=False))
        if reference
        else None
    )
    return Learner(backend.spec.config, policy, workers, total_steps=10), backend


def test_two_passes_of_two_updates_match_plain_grpo(tiny_model, tiny_vl):
    other = tiny_model("qwen2_5_vl", seed=1)
    options = (
        "grpo.kl_coef=0.05 grpo.entropy_coef=0.01 grpo.clip_high=0.28 train.updates_per_step=2 train.passes_per_step=2"
    )
    options += " train.weight_decay=0.1 train.max_grad_norm=0.5 grpo.importance_cap=2 train.max_tokens_per_pack=60"
    learner, backend = make_learner(tiny_vl, *options.split(), reference=other)
    groups = scored_groups(tiny_vl)
    plain = Plain(tiny_vl)
    reference = Plain(other)
    groups = [
        replace(g, completions=tuple(replace(c, logprobs=np.full(len(c.token_ids), -6.0)) for c in g.completions))
        for g in groups
    ]
    metrics, _ = learner.train(groups, step=1)

    barred = prompt_format_of(tiny_vl).barred_ids
    allowed = [token for token in range(275) if token not in barred]
    with torch.no_grad():
        fixed = {
            c: (
                plain.logprobs(g.prompt, c.token_ids, TEMPERATURE, barred),
                reference.logprobs(g.prompt, c.token_ids, TEMPERATURE, barred),
                (plain.logprobs(g.prompt, c.token_ids, TEMPERATURE, barred) + 6).exp().clamp(max=2),
            )
            for g in groups
            for c in g.completions
        }
    weights = list(plain.model.parameters())
    decayed = [{"params": [w for w in weights if (w.ndim > 1) == d], "weight_decay": 0.1 * d} for d in (True, False)]
    optimizer = torch.optim.AdamW(decayed, lr=1e-3, eps=1e-4)
    for part in 2 * np.split(np.random.default_rng([42, 1]).permutation(4), 2):
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        for index in part:
            rewards = torch.tensor(REWARDS[index])
            for completion, advantage in zip(
                groups[index].completions, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True
            ):
                old, frozen, importance = fixed[completion]
                policy = torch.distributions.Categorical(
                    logits=plain.logits(groups[index].prompt, completion.token_ids)[:, allowed] / TEMPERATURE
                )
                new = policy.log_prob(torch.tensor(completion.token_ids))
                ratio = (new - old).exp()
                gap = frozen - new
                gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
                loss = -importance * gain + 0.05 * (gap.exp() - gap - 1).clamp(max=10) - 0.01 * policy.entropy()
                (loss.mean() / 8).backward()
        torch.nn.utils.clip_grad_norm_(weights, 0.5)
        optimizer.step()
    expected = {name: weight.detach() for name, weight in plain.model.named_parameters()}
    torch.testing.assert_close(weights_of(backend), expected, atol=2e-5, rtol=0)
    assert metrics["updates/applied"] == 4
    assert metrics["clip_share"] > 0


def test_an_update_favours_the_winner(tiny_vl):
    learner, backend = make_learner(tiny_vl, "train.learning_rate=1e-4")

    def margin():
        found = backend.logprobs(make_work(tiny_vl))
        return found[1, 0][0].mean() - found[1, 2][0].mean()

    before = margin()
    learner.train(scored_groups(tiny_vl, [(0,) * 4, (1, 0.5, 0, 0.5), (0,) * 4, (0,) * 4]), step=1)
    assert margin() > before + 0.01


def test_skipping_groups_without_gradient_changes_nothing(tiny_vl):
    skipping, first = make_learner(tiny_vl)
    passing, second = make_learner(tiny_vl, "grpo.entropy_coef=1e-30")
    for step, rewards in enumerate([REWARDS, [(1, 1, 1, 1)] * 4], 1):
        few, many = (learner.train(scored_groups(tiny_vl, rewards), step)[0] for learner in (skipping, passing))
        assert few["tokens/trained"] < many["tokens/trained"]
    torch.testing.assert_close(weights_of(first), weights_of(second), atol=1e-6, rtol=0)


def test_a_masked_error_is_as_if_it_had_not_been_drawn(tiny_vl):
    masking, first = make_learner(tiny_vl)
    omitting, second = make_learner(tiny_vl)
    one, *rest = scored_groups(tiny_vl)
    failed = Outcome(response="", reward=0, error="timeout", masked=True)
    rest[0] = replace(rest[0], outcomes=(failed,) * 4)
    _, advantages = masking.train([replace(one, outcomes=(*one.outcomes[:3], failed)), *rest], 1)
    omitting.train([replace(one, completions=one.completions[:3], outcomes=one.outcomes[:3]), *rest], 1)
    assert [advantages.get((0, i)) for i in range(4)] == pytest.approx([1, -1, 0, None], abs=1e-4)
    torch.testing.assert_close(weights_of(first), weights_of(second), atol=0, rtol=0)


def test_overlong_masking_keeps_metrics_finite_and_skips_an_empty_step(tiny_vl, caplog):
    options = ["grpo.overlong_filter=true", "grpo.kl_coef=0.1", "train.max_tokens_per_pack=1"]
    learner, backend = make_learner(tiny_vl, *options, reference=tiny_vl)
    capped = [with_completions(group, finish_reason="length") for group in scored_groups(tiny_vl)]
    partly, _ = learner.train([capped[0], *scored_groups(tiny_vl)[1:]], 1)
    before = weights_of(backend)
    wholly, _ = learner.train(capped, 2)
    assert all(map(math.isfinite, [*partly.values(), *wholly.values()]))
    assert (partly["updates/applied"], wholly["updates/applied"], wholly["updates/empty"]) == (1, 0, 1)
    assert "every completion is masked" in caplog.text
    torch.testing.assert_close(weights_of(backend), before, atol=0, rtol=0)


def test_nothing_that_is_not_finite_reaches_the_weights(tiny_vl, monkeypatch):
    learner, backend = make_learner(tiny_vl, "grpo.kl_coef=0.1", reference=tiny_vl)
    before = weights_of(backend)
    hook = backend.network.model.lm_head.weight.register_hook(lambda gradient: gradient + torch.inf)
    infinite, _ = learner.train(scored_groups(tiny_vl), 1)
    hook.remove()
    not_a_number, _ = learner.train(scored_groups(tiny_vl, [(math.nan, 0, 1, 0), *REWARDS[1:]]), 2)
    torch.testing.assert_close(weights_of(backend), before, atol=0, rtol=0)
    assert not any(tensor.any() for tensor in backend._optimizer_tensors())

    plain = type(backend).logprobs
    monkeypatch.setattr(
        type(backend), "logprobs", lambda *given: {key: values + 100 for key, values in plain(*given).items()}
    )
    far_apart, _ = learner.train(scored_groups(tiny_vl), 3)
    assert [metrics["updates/non_finite"] for metrics in (infinite, not_a_number, far_apart)] == [1, 1, 0]
    assert far_apart["kl"] == 10
    assert all(math.isfinite(value) for metrics in (infinite, not_a_number, far_apart) for value in metrics.values())
    assert all(tensor.isfinite().all() for tensor in [*weights_of(backend).values(), *backend._optimizer_tensors()])


@pytest.mark.parametrize("kind", ["float32", "compensated"])
def test_bfloat16_follows_float32_at_a_learning_rate_of_a_millionth(tiny_text, kind):
    backend = make_backend(
        tiny_text, "model.dtype=bfloat16", f"train.master_weights={kind}", "train.max_grad_norm=null"
    )
    # A matrix of small weights, and a norm whose weights are so large that a step is a 10,000th of their spacing.
    weights = [backend.network.model.model.layers[0].mlp.up_proj.weight, backend.network.model.model.norm.weight]
    exact = [torch.nn.Parameter(weight.detach().float()) for weight in weights]
    start = exact[0].detach().clone()
    optimizer = torch.optim.AdamW(exact, 1e-6, weight_decay=0)
    torch.manual_seed(0)
    for _ in range(600):
        for weight, twin in zip(weights, exact, strict=True):
            twin.grad = (1 + 0.5 * torch.randn_like(twin)).bfloat16().float()
            (weight.float() * twin.grad).sum().backward()
        optimizer.step()
        backend.step(1e-6)
    assert (weights[0] != start).float().mean() > 0.5
    assert (weights[0] == exact[0].bfloat16()).float().mean() > 0.98
    torch.testing.assert_close(
        backend._optimizer._portable()["model.norm.weight.master"], exact[1].detach(), atol=2e-5, rtol=0
    )


def test_bfloat16_gradients_add_up_in_float32(tiny_text):
    backend = make_backend(tiny_text, "model.dtype=bfloat16")
    for amount in [1.0] + [2.0**-10] * 8:
        (amount * backend.network.model.model.norm.weight.sum()).backward()
    assert backend.step(0.0) == pytest.approx((1 + 2**-7) * 128**0.5)


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_schedules_match_transformers(tiny_text, schedule):
    import transformers

    options = [
        f"train.schedule={schedule}",
        "train.warmup_steps=2",
        "train.updates_per_step=2",
        "train.learning_rate=1",
    ]
    config = make_config(tiny_text, *options).train
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    rule = transformers.get_scheduler(
        schedule.replace("constant", "constant_with_warmup"), optimizer, 4, 20
    ).lr_lambdas[0]
    # transformers spends its first update at rate 0; here warm-up starts one update further on.
    expected = [rule(update + 1 if update < 4 else update) for update in range(20)]
    assert [learning_rate(config, update, 10) for update in range(20)] == pytest.approx(expected)


def test_ranks_get_whole_groups_of_even_cost_with_images_counted():
    def group(tokens, side=0):
        media = (Media.of_image(np.zeros((side, side, 3), np.uint8)),) if side else ()
        return Work(Prompt(file="", row=0, tag="", domain="", token_ids=np.zeros(tokens), media=media), ())

    # The image's 400 cells make the first group as dear as the other five together.
    work = [group(100, side=560), *(group(100) for _ in range(5))]
    assert [len(part) for part in share(work, 2)] == [1, 5]
    work = [group(tokens) for tokens in np.random.default_rng(0).integers(50, 1000, 64)]
    shares = share(work, 4)
    assert sorted(id(group) for part in shares for group in part) == sorted(map(id, work))
    loads = [sum(group.token_count for group in part) for part in shares]
    assert max(loads) < 1.02 * min(loads)


def reinforce(tokens):
    return -tokens.advantages * tokens.logprobs


@pytest.mark.parametrize("backend", ["torch", "megatron"])
def test_a_users_reinforce_loss_gives_the_default_losss_first_gradient(tiny_vl, backend):
    def gradients(loss):
        made = make_backend(tiny_vl, *GRADIENT_PROBE, f"train.backend={backend}", f"grpo.loss={loss}")
        return probed_gradients(made, make_work(tiny_vl, tools=True))[0]

    assert worst_gradient_error(gradients(f"{__file__}:reinforce"), gradients("clip")) < 1e-5
