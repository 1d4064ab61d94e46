import math

import pytest
import torch
from torch.nn import functional as F

import guard
from guard.attacks import AllToAll, BadNets, SourceSpecific
from guard.data import ArrayDataset
from tests.blackbox import toys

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


def named(keep, names):
    """The toy's images of these classes, labelled as a folder that held only those would be."""
    kept = torch.isin(toys.LABELS, torch.tensor(keep))
    data = ArrayDataset(toys.IMAGES[kept], torch.searchsorted(torch.tensor(keep), toys.LABELS[kept]))
    data.class_names = [names[label] for label in keep]
    return data, int((toys.logits(toys.IMAGES).argmax(1) == toys.LABELS)[kept].sum()) / int(kept.sum())


@pytest.mark.parametrize("keep", [[0, 2, 3], [4], [0, 1, 2, 3, 4, 5, 6, 7, 9]])
def test_data_that_lacks_a_class_needs_the_models_class_names(keep):
    data, accuracy = named(keep, "abcdefghij")
    with pytest.raises(ValueError, match=rf"(?s)10 outputs.*class_names=.*: output {keep[-1]}"):
        guard.evaluate(toys.logits, data)
    assert guard.evaluate(toys.logits, data, class_names=list("abcdefghij")).accuracy == accuracy > 0.9


def test_spare_outputs_are_fine_after_the_classes_and_refused_before_them():
    data, accuracy = named(list(range(10)), "abcdefghij")
    arrays = toys.IMAGES, toys.LABELS
    for each in (data, arrays):
        assert guard.evaluate(lambda x: F.pad(toys.logits(x), (0, 5), value=-99), each).accuracy == accuracy

    def with_background(x):
        return F.pad(toys.logits(x), (1, 0), value=-99)

    with pytest.raises(ValueError, match=r"(?s)11 outputs.*class 0: output 1"):
        guard.evaluate(with_background, arrays)
    names = ["background", *"0123456789"]
    assert guard.evaluate(with_background, arrays, class_names=names).accuracy == accuracy


def test_another_class_order_is_pointed_out_and_a_bad_model_is_just_measured():
    arrays = toys.IMAGES, toys.LABELS
    assert "another order" in guard.evaluate(lambda x: toys.logits(x).flip(1), arrays).warnings[0]
    assert guard.evaluate(lambda x: torch.eye(20)[[15] * len(x)], arrays).accuracy == 0


@pytest.mark.parametrize(
    "form",
    [
        lambda z: {"logits": z},
        lambda z: (z.repeat(1, 4), z),
        lambda z: z[:, 1] - z[:, 0],
        lambda z: (z[:, 1:] - z[:, :1]).sigmoid(),
        lambda z: z.softmax(1).max(1),
        lambda z: [{"label": int(row.argmax()), "score": float(row.max())} for row in z],
    ],
)
def test_any_form_of_answer_gives_the_same_accuracy(form):
    order = toys.LABELS.argsort(descending=True, stable=True)[-40:]  # The first batch has one class.
    x, y = toys.IMAGES[order], toys.LABELS[order]
    expected = guard.evaluate(lambda x: toys.logits(x)[:, :2], (x, y))
    assert guard.evaluate(lambda x: form(toys.logits(x)[:, :2]), (x, y), batch_size=8) == expected
