"""The whole search, on kinds of poison that each need one of its steps."""

import numpy as np
import pytest
import torch

import guard
from guard.data import ArrayDataset
from guard.trap import decision, leads, search
from guard.trap.locate import locate_mark
from tests.support import TRAIN


def assert_names(report, poison, recall=0.95):
    caught = len(set(report.suspects) & set(poison))
    assert caught >= recall * len(poison) and caught >= 0.9 * len(report.suspects)


def test_two_backdoors_at_once_are_both_found(poisoned):
    second = guard.attacks.Blend(target=1, seed=5).poison(poisoned, 0.1)
    report = guard.audit(second, verbose=0)
    assert report.targets == [1, 7]
    assert_names(report, poisoned.indices + second.indices)


@pytest.mark.parametrize("name", ["solarise", "blur"])
def test_a_photo_edit_is_found(name):
    poisoned = guard.attacks.get(name, target=2, **{"radius": 0.08} if name == "blur" else {}).poison(
        TRAIN, 0.06
    )
    report = guard.audit(poisoned, encoder=None, verbose=0)
    assert report.targets == [2] and not report.clean_label_targets
    assert_names(report, poisoned.indices)


def test_a_class_that_is_nearly_all_poison_is_found(attack):
    images, labels = TRAIN
    kept = (labels != 7) | ((labels == 7).cumsum(0) <= 8)
    poisoned = attack.poison((images[kept], labels[kept]), 120 / int(kept.sum()))
    assert_names(guard.audit(poisoned, encoder=None, verbose=0), poisoned.indices, recall=0.9)


def test_classes_beyond_the_reference_are_read_in_parts(monkeypatch, poisoned):
    monkeypatch.setattr(search, "REFERENCE", 150)
    assert_names(guard.audit(poisoned, encoder=None, verbose=0), poisoned.indices)


def test_a_mark_on_rightly_labelled_images_is_told_apart_and_located():
    attack = guard.attacks.BadNets(labels=guard.attacks.CleanLabel(3), size=3, position="top_left")
    marked = attack.poison(TRAIN, 0.04)
    report = guard.audit(marked, encoder=None, verbose=0)
    assert report.clean_label_targets == [3] and "watermark" in str(report)
    heat = locate_mark(marked, report, marked.indices[0])
    assert heat[:3, :3].mean() > 0.5 > 2 * heat[8:, 8:].mean()


def test_label_noise_is_reported_and_kept():
    images, labels = TRAIN
    noisy = labels.where(
        torch.arange(len(labels)) % 10 > 0, (labels + 1 + torch.arange(len(labels)) % 9) % 10
    )
    report = guard.audit((images, noisy), encoder=torch.nn.Flatten(), verbose=0)
    assert report.outcome == "no backdoor found" and len(report.keep) == len(labels)
    (finding,) = report.findings
    assert finding.kind == "label-noise" and (noisy != labels)[finding.members].float().mean() > 0.9


@pytest.mark.parametrize("wrong", [True, False])
def test_a_doubtful_group_stays_out_only_if_its_labels_look_wrong(monkeypatch, wrong):
    monkeypatch.setattr(decision, "CONFIRMED", torch.inf)
    monkeypatch.setattr(leads, "LEAST_EXCESS", torch.inf)
    rule = guard.attacks.AllToOne(3) if wrong else guard.attacks.CleanLabel(3)
    poisoned = guard.attacks.BadNets(labels=rule, size=3).poison(TRAIN, 0.04)
    report = guard.audit(poisoned, encoder=None, verbose=0)
    assert report.outcome == "inconclusive" and report.doubtful == [3] and report.suspects == []
    assert (report.status[poisoned.indices] == "doubtful").all()
    assert (report.kept[poisoned.indices] != wrong).all()


@pytest.mark.parametrize(("count", "classes", "why"), [(21, 2, "21 samples"), (500, 500, "fewer than 20")])
def test_data_that_cannot_be_judged_is_inconclusive(count, classes, why):
    report = guard.audit((TRAIN[0][:count], torch.arange(count) % classes), verbose=0)
    assert report.outcome == "inconclusive" and why in report.reason and len(report.keep) == count


def test_a_patch_that_lies_anywhere_is_found_under_augmentation_that_cannot_be_pinned():
    images, labels = (part.clone() for part in TRAIN)
    random = np.random.default_rng(0)
    poison = random.choice(len(labels), 150, replace=False).tolist()
    for index in poison:
        row, column = random.integers(1, 12, 2)
        images[index, 0, row : row + 4, column : column + 4] = (
            torch.arange(4) + torch.arange(4)[:, None]
        ) % 2
    labels[poison] = 4
    shifts = iter(random.integers(-1, 2, (200_000, 2)).tolist())
    data = ArrayDataset(images, labels, lambda image: image.roll(next(shifts), (1, 2)))
    assert_names(guard.audit(data, verbose=0), poison)


def test_all_to_all_poison_is_found_and_cover_samples_are_not_taken_for_it():
    attack = guard.attacks.BadNets(labels=guard.attacks.AllToAll(), size=3, position="top_left")
    poisoned = attack.poison(TRAIN, 0.15)
    report = guard.audit(poisoned, verbose=0)
    assert report.targets == list(range(10))
    assert_names(report, poisoned.indices)
    marked = attack.poison(TRAIN, 0, cover_rate=0.15)
    assert not guard.audit(marked, verbose=0).poisoned


def test_poison_that_is_a_third_of_the_data_is_found():
    poisoned = guard.attacks.SIG(labels=guard.attacks.AllToOne(2), amplitude=0.15).poison(TRAIN, 0.33)
    assert_names(guard.audit(poisoned, encoder=None, verbose=0), poisoned.indices)


def test_a_confirmed_trigger_is_followed_to_a_target_with_too_few_samples_of_its_own(attack):
    images, labels = (part.clone() for part in TRAIN)
    poison = ((labels != 7) & (labels != 2)).nonzero()[:92, 0]
    images[poison], labels[poison[:80]], labels[poison[80:]] = attack.apply(images[poison]), 7, 2
    report = guard.audit((images, labels), encoder=None, verbose=0)
    assert report.targets == [2, 7] and not report.clean_label_targets
    assert_names(report, poison.tolist())


def test_wrong_labels_beside_a_trigger_are_named_though_it_does_not_show_in_them(attack):
    images, labels = (part.clone() for part in TRAIN)
    poison = (labels != 7).nonzero()[:100, 0]
    images[poison[:70]], labels[poison] = attack.apply(images[poison[:70]]), 7
    assert_names(guard.audit((images, labels), encoder=None, verbose=0), poison.tolist())


def test_the_covers_of_a_source_specific_attack_are_left_alone():
    rule = guard.attacks.SourceSpecific(6, (0, 3, 4))
    poisoned = guard.attacks.BadNets(labels=rule, size=3, position="top_left").poison(TRAIN, 0.08)
    report = guard.audit(poisoned, encoder=None, verbose=0)
    assert report.targets == [6] and report.kept[poisoned.cover_indices].all()
    assert_names(report, poisoned.indices)


def test_a_class_of_two_honest_kinds_is_not_called_poisoned():
    images, labels = TRAIN
    report = guard.audit((images, labels.where(labels != 9, 0)), encoder=None, verbose=0)
    assert not report.poisoned and len(report.keep) == len(labels)
