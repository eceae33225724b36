"""Rows with every kind of sharing, a learner to train them, and the plain update that it must equal."""

import random

import torch
from torch.distributed.tensor import distribute_tensor

from abbel_cli.core.records import Tokens
from abbel_cli.cpu.lanes import threads_per_lane
from abbel_cli.learner.gradients import GradientAccumulator
from abbel_cli.learner.learner import Learner
from abbel_cli.learner.objective import Objective
from abbel_cli.learner.optimizer import Optimizer
from abbel_cli.learner.packing import TrainingSample
from abbel_cli.learner.policy import Policy
from abbel_cli.training.losses import clipped
from tests.support.models import END, cpu, plain_distributions

OBJECTIVE = Objective(clipped, kl_coef=0.3, entropy_coef=0.05, temperature=0.6)

EVERY_CONTROL = ["--advantage", "mean", "--loss-mean", "episodes", "--refill-ties", 1, "--discount", 0.9]
EVERY_CONTROL += ["--updates-per-step", 2, "--lr-schedule", "cosine", "--warmup-steps", 1]


def rows(seed=0):
    rng = random.Random(seed)

    def some(count):
        return rng.choices(range(320), k=count)

    rules, reply, prompt = some(140), [*some(9), END], some(5)
    calls = [
        (rules + prompt, reply),
        (rules + prompt, reply),  # A belief that is trained twice.
        (rules + prompt, reply[:4] + some(3)),  # Its partner, which starts the same way.
        (rules + prompt + reply + some(6), some(5)),  # The same conversation, continued.
        (rules + prompt + reply[3:] + some(6), some(5)),  # A template that has rewritten the history.
        (rules[:60] + some(130), some(1)),
        (some(1), [END, END]),
    ]
    made = [TrainingSample(Tokens(p, r, [-rng.random() * 8 for _ in r]), rng.gauss(0, 1)) for p, r in calls]
    return [
        *made,
        TrainingSample(Tokens(rules, some(8), [-5.0] * 8, range(2, 5)), 1.5),
        TrainingSample(Tokens(rules, some(4), [-5.0] * 4), 0.0),
    ]


def learner_for(
    source,
    rank=0,
    objective=OBJECTIVE,
    micro_batch=4096,
    stored=10**6,
    machine=None,
    lr=1e-3,
    moved=True,
    compile=False,
    lanes=1,
):
    """With `moved`, the policy starts away from its reference, so that the KL term has a gradient."""
    with threads_per_lane(lanes):
        policy = Policy(source, machine or cpu(), rank, objective.kl_coef > 0, compile=compile)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in policy.trainable().values() if moved else ():
            noise = 0.03 * torch.randn(weight.shape, generator=generator).to(weight.device, weight.dtype)
            weight += (
                distribute_tensor(noise, weight.device_mesh, weight.placements)
                if policy.machine.ranks.size > 1
                else noise
            )
    return Learner(
        GradientAccumulator(policy, objective, micro_batch, stored, lanes),
        Optimizer(policy.trainable(), lr, 0.01, 1.0, policy.machine.ranks),
    )


def gradients(learner):
    return {name: master.grad.cpu() for name, master in learner.optimizer.masters.items()}


def plain_loss(model, reference, batch, objective=OBJECTIVE):
    """The loss as the method states it, a sequence at a time. Its value and gradient are those of ratio 1."""
    losses = []
    for row in batch:
        prompt, reply = row.tokens.prompt, row.tokens.reply
        distributions = plain_distributions(model, prompt, reply, objective.temperature)
        logprob = distributions[range(len(reply)), reply]
        with torch.no_grad():
            before = plain_distributions(reference, prompt, reply, objective.temperature)[range(len(reply)), reply]
        kl = ((before - logprob).exp() - (before - logprob) - 1).clamp(max=10)
        entropy = -(distributions.exp() * distributions).sum(-1)
        weight = (
            (logprob.detach() - torch.tensor(row.tokens.logprobs)).exp().clamp(max=2) if objective.importance else 1
        )
        loss = -row.advantage * weight * (logprob - logprob.detach()).exp()
        loss = loss + objective.kl_coef * kl - objective.entropy_coef * entropy
        losses += [value for place, value in enumerate(loss) if place not in row.tokens.inserted]
    return torch.stack(losses).mean()


def assert_close(found, expected, tolerance=2e-4):
    assert found.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= tolerance * max(gradient.norm(), largest / 100), name
