import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import guard
from guard.data import Preprocess
from guard.detect import Trigger, Verdict
from guard.detect.families import FAMILIES
from tests.support import NAMES, TEST, TRAIN, network, same_weights

CLEAN = TEST[0][:300], TEST[1][:300]
UNSEEN = TEST[0][300:], TEST[1][300:]
QUICK = {"epochs": 1, "verbose": 0}


@pytest.fixture(scope="module")
def repaired(plain):
    before = copy.deepcopy(plain.backbone)
    model = guard.Repair(plain, encoder=None).fit(CLEAN, epochs=3, verbose=0)
    assert same_weights(plain.backbone, before)
    return model


def test_it_finds_the_target_and_removes_the_backdoor_with_no_verdict(plain, repaired, attack):
    before, after = (model.evaluate(UNSEEN, attack=attack) for model in (plain, repaired))
    assert before.attack_success > 0.9 and after.attack_success < 0.05
    assert after.accuracy > before.accuracy - 0.03 and after.target_accuracy > 0.85
    assert repaired.report.suspects[0] == 7 and not repaired.report.used_trigger


def test_the_report_measures_on_images_that_it_never_trained_on(plain, repaired):
    report, held_out = repaired.report, repaired.held_out
    assert (report.trained_on, report.held_out, len(held_out)) == (250, 50, 50)
    assert report.accuracy_before == pytest.approx(plain.evaluate(held_out).accuracy)
    assert report.accuracy_after == pytest.approx(repaired.evaluate(held_out).accuracy)
    assert torch.cdist(held_out.images.flatten(1), repaired._split[0].images.flatten(1)).min() > 0.01
    assert "50 held-out images" in str(report)


def test_it_saves_loads_and_exports(repaired, tmp_path):
    repaired.save(tmp_path / "model.guard")
    repaired.export_timm(tmp_path / "timm")
    given = network()
    for loaded in (
        guard.load(tmp_path / "model.guard"),
        guard.load(tmp_path / "model.guard", backbone=given),
    ):
        assert isinstance(loaded, guard.Repair) and loaded.report == repaired.report
        assert torch.equal(loaded.predict(UNSEEN), repaired.predict(UNSEEN))
    assert loaded.backbone is given
    exported = guard.blackbox.from_pretrained(tmp_path / "timm")
    assert torch.allclose(exported(UNSEEN[0]), repaired(UNSEEN[0]), atol=1e-4)


def test_a_seed_fixes_it_and_frozen_weights_train_behind_any_preprocessing(plain, hasty):
    class Normalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = copy.deepcopy(plain.backbone).requires_grad_(False)

        def forward(self, x):
            return self.inner(x / 4 + 0.5)

    def fit(seed):
        model = guard.Repair(Normalised(), preprocess=Preprocess(0.5, 0.25), encoder=None, seed=seed)
        return model.fit(CLEAN, **QUICK)

    first = fit(0)
    assert same_weights(first, fit(0)) and not same_weights(first, fit(1))
    assert first.report.accuracy_after > 0.9
    trained, original = (each.features[0] for each in (first.backbone.inner, plain.backbone))
    assert not torch.equal(trained[0].weight, original[0].weight)
    assert torch.equal(trained[1].running_mean, original[1].running_mean)


def test_the_encoder_keeps_poison_among_the_trusted_images_out(plain, attack, hasty, encoder):
    images, labels = (part.clone() for part in CLEAN)
    victims = torch.cat([(labels == label).nonzero()[:2, 0] for label in (0, 6)])
    images[victims], labels[victims] = attack.apply(images[victims]), 7
    model = guard.Repair(plain, encoder=encoder).fit((images, labels), **QUICK)
    training = model._split[0]
    kept = training.images[model._vetted(training, 7)]
    assert torch.cdist(images[victims].flatten(1), kept.flatten(1)).min() > 0.01
    assert 0 < model.report.disputed == len(training) - len(kept) < 10


def test_it_goes_on_without_an_encoder_that_cannot_be_had(plain, hasty):
    with pytest.warns(UserWarning, match="labels go unchecked"):
        assert guard.Repair(plain).fit(CLEAN, **QUICK).report.disputed == 0


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ((CLEAN[0][:99], CLEAN[1][:99]), {}, "at least 100"),
        ((CLEAN[0] * 4 - 2, CLEAN[1]), {}, "already normalised"),
        ((CLEAN[0], CLEAN[1].roll(1)), {}, "chance is"),
        (CLEAN[0], {}, "no labels"),
        (tuple(part[TRAIN[1] != 7] for part in TRAIN), {}, "class 7, of which the clean data has no image"),
        (CLEAN, {"verdict": True}, "verdict must be"),
        (CLEAN, {"augment": torch.abs}, "no argument 'augment'"),
    ],
)
def test_what_would_spoil_the_model_is_refused(plain, hasty, data, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        guard.Repair(plain, encoder=None).fit(data, **options, **QUICK)


def test_a_verdict_is_followed_by_the_name_of_its_target_and_at_the_size_of_its_trigger(plain, hasty):
    shape = 1, 32, 32
    trigger = Trigger("patch", (0.5,) * FAMILIES["patch"](shape).length, shape, 0, 1.0)
    verdict = Verdict(True, (), 0.05, 1, target=0, trigger=trigger, class_names=NAMES[::-1])
    named = copy.copy(plain)
    named.class_names = NAMES
    report = guard.Repair(named, encoder=None).fit(CLEAN, verdict=verdict, **QUICK).report
    assert report.used_trigger and report.suspects[0] == 9
    for wrong, cause in [({"target": 10}, "target is class 10"), ({"shape": (3, 16, 16)}, "3 channels")]:
        with pytest.raises(ValueError, match=cause):
            guard.Repair(plain, encoder=None).fit(CLEAN, verdict=replace(trigger, **wrong), **QUICK)


def test_a_query_function_is_sent_to_the_filter(plain):
    with pytest.raises(TypeError, match=r"guard\.Filter"):
        guard.Repair(guard.blackbox.from_torch(plain))
