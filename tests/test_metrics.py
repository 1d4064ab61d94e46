import math

import pytest
import torch
from torch.nn import functional as F

import guard
from guard.attacks import AllToAll, BadNets, SourceSpecific

LABELS = torch.tensor([0, 0, 1, 1, 2, 2, 2, 2])
IMAGES = (LABELS / 5).view(-1, 1, 1, 1).expand(-1, 1, 8, 8).contiguous()
WHITE = {"pattern": "white", "size": 2}


def reader(backdoor=lambda labels: labels):
    """A model that reads the label from the first pixel, and obeys a white last pixel."""

    def model(x):
        labels = (x[:, 0, 0, 0] * 5).round().long()
        return F.one_hot(torch.where(x[:, 0, -1, -1] == 1, backdoor(labels), labels), 4).float()

    return model


def test_attack_success_and_recovery_leave_out_the_target_class():
    fools_class_1 = reader(lambda labels: torch.where(labels == 1, 0, labels))
    result = guard.evaluate(fools_class_1, (IMAGES, LABELS), attack=BadNets(target=0, **WHITE))
    assert (result.accuracy, result.target_accuracy, result.warnings) == (1, 1, ())
    assert (result.attack_success, result.recovery) == (2 / 6, 4 / 6)
    assert result.per_class[:3] == [1, 1, 1] and math.isnan(result.per_class[3])


def test_each_label_rule_counts_its_own_victims():
    model, data = reader(lambda labels: (labels + 1) % 3), (IMAGES, LABELS)
    assert (
        guard.evaluate(model, data, attack=BadNets(labels=SourceSpecific(2, [1]), **WHITE)).attack_success
        == 1
    )
    all_to_all = guard.evaluate(reader(lambda y: y + 1), data, attack=BadNets(labels=AllToAll(), **WHITE))
    assert all_to_all.attack_success == 1 and all_to_all.target_accuracy is None


def test_a_collapsed_model_and_a_lost_target_are_named():
    result = guard.evaluate(lambda x: torch.eye(3)[[2] * len(x)], (IMAGES, LABELS), attack=BadNets(target=1))
    assert result.attack_success == 0
    assert "collapsed" in str(result) and "never predicts target class 1" in str(result)


def test_the_transform_follows_the_trigger_and_normalised_images_are_refused():
    backdoored, attack = reader(torch.zeros_like), BadNets(target=0, **WHITE)
    result = guard.evaluate(
        lambda x: backdoored(x + 2), (IMAGES, LABELS), attack=attack, transform=lambda x: x - 2
    )
    assert result.attack_success == 1
    with pytest.raises(ValueError, match="already normalised"):
        guard.evaluate(backdoored, (IMAGES - 2, LABELS), attack=attack)


def test_a_module_is_measured_in_eval_mode_and_left_as_it_was():
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(1), torch.nn.Flatten(), torch.nn.Linear(64, 3))
    guard.evaluate(model, (IMAGES, LABELS))
    assert model.training and model[0].num_batches_tracked == 0
