import math

import pytest
import torch
from torch import nn

from guard.data import Batch
from guard.defend import guided, pressure
from guard.models import dissect
from guard.training.runner import Runner


def test_the_decoys_weight_runs_from_no_opinion_to_certainty():
    label, weight = guided.decoy_opinion(torch.tensor([0, 0.7, 1]), 10)
    entropy = -0.73 * math.log(0.73) - 9 * 0.03 * math.log(0.03)
    assert label.tolist() == pytest.approx([0.1, 0.73, 1])
    assert weight.tolist() == pytest.approx([0, 1 - entropy / math.log(10), 1], abs=1e-6)


def step_for(labels, poisoned, targets=(0,)):
    """A step whose images are their own logits. The first ``poisoned`` samples are trapped."""
    beliefs, examples = (torch.arange(len(labels)) < poisoned).float(), torch.zeros(2, 3, 1, 1)
    runner = Runner(nn.Identity(), dissect(nn.Flatten(), examples), examples[..., 0, 0])
    return guided.GuidedStep(runner, beliefs, targets, torch.ones(3), lambda epoch: 1)


def gradient(logits, labels, poisoned, term, push=1.0):
    """That of one term, summed over the batch."""
    step, logits = step_for(labels, poisoned), logits.clone().requires_grad_()
    step.pressure.review = lambda epoch: [push]
    step(Batch(logits, labels, torch.arange(len(labels))), 0)[term].backward()
    return logits.grad * len(labels)


def test_trapped_samples_teach_nothing_and_honest_ones_teach_as_usual():
    found = gradient(torch.zeros(3, 3), torch.tensor([0, 0, 1]), 1, "loss", push=0)
    assert torch.allclose(found, torch.tensor([[0, 0, 0], [-2, 1, 1], [1, -2, 1]]) / 3, atol=1e-5)


@pytest.mark.parametrize("term", ["L_dpp", "L_dpf"])
def test_both_decoupling_terms_push_trapped_samples_off_the_target(term):
    logits = torch.ones(4, 3)
    logits[0, 0] += 1
    assert float(gradient(logits, torch.tensor([0, 0, 1, 2]), 1, term)[0, 0]) > 0.01


def test_the_push_does_not_lower_the_target_for_a_backbone_that_ignores_the_trigger():
    found = gradient(torch.ones(8, 3), torch.tensor([0, 0, 0, 1, 1, 2, 2, 2]), 1, "L_dpp")
    assert float(found[0, 0]) > 0.01 and float(found[:, 0].sum()) == pytest.approx(0, abs=1e-6)


def test_the_push_does_not_grow_with_the_poison_rate():
    def total_push(poisoned):
        labels = torch.cat([torch.zeros(poisoned), torch.arange(70) % 3]).long()
        logits = 3 * (torch.arange(len(labels)) < poisoned)[:, None] * torch.eye(3)[0]
        return float(gradient(logits, labels, poisoned, "L_dpp")[:poisoned, 0].sum())

    assert total_push(70) == pytest.approx(total_push(10), rel=1e-3) and total_push(10) > total_push(5) > 0


def pushes(leans, targets=(0,)):
    """The push at the end of each review's steps, in which trapped samples lean this far to the target."""
    labels = torch.cat([torch.zeros(8), torch.arange(60) % 3]).long()
    step, found = step_for(labels, 8, targets), []
    for lean in leans:
        logits = lean * (torch.arange(68) < 8)[:, None] * torch.eye(3)[0]
        for _ in range(pressure.INTERVAL):
            step(Batch(logits, labels, torch.arange(68)), 0)
        found.append(float(step.push.sum()) * step.pushing)
    return found


def test_pressure_builds_while_the_backbone_leans_to_the_target_and_ends_when_it_stops():
    found = pushes([3] * 4 + [-3] * 6)
    assert 0 == found[0] < found[1] < found[2] < found[3] and found[-1] == 0


def test_there_is_no_pressure_without_a_lean_or_a_wrongly_labelled_target():
    assert not any(pushes([0] * 5) + pushes([3] * 5, targets=()))
