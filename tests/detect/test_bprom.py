import json

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import guard
from guard.attacks import BadNets
from guard.cli import main
from guard.detect import border, forest, pool, shadows
from tests.support import TEST, TRAIN

CLEAN = TEST[0][:200], TEST[1][:200]


def test_gradients_teach_a_frozen_model_another_task(plain, monkeypatch):
    monkeypatch.setattr(border, "GRADIENT_STEPS", 30)
    external = border.External.prepare((TRAIN[0][:200], TRAIN[1][:200]), (1, 16, 16), 10, 0)
    start, before = border.Border((1, 16, 16), (12, 12)), plain.state_dict()["backbone.head.weight"].clone()
    learned = border.backpropagate_border(plain, external, start, 0)
    with torch.no_grad():
        first, last = (F.cross_entropy(plain(b(external.images)), external.labels) for b in (start, learned))
    assert last < 0.9 * first and torch.equal(before, plain.backbone.head.weight)
    plain.zero_grad()


def test_order_free_features_ignore_the_order_of_the_classes_and_nothing_else():
    confidences = torch.randn(2, 20, 5, generator=torch.Generator().manual_seed(0)).softmax(2)
    features = border.order_free(confidences)
    assert torch.allclose(features, border.order_free(confidences.roll(2, 2)))
    assert not torch.allclose(*features)


def test_bprom_alone_follows_the_paper_and_never_passes_a_model(plain, quick_shadows, monkeypatch, tmp_path):
    attacks, prompted, draw, prompt = [], [], shadows.random_attack, pool.backpropagate_border
    monkeypatch.setattr(shadows, "random_attack", lambda *given: attacks.append(draw(*given)) or attacks[-1])
    monkeypatch.setattr(
        pool, "backpropagate_border", lambda *given: prompted.append(given[0]) or prompt(*given)
    )
    monkeypatch.chdir(tmp_path)
    np.savez("clean.npz", x_train=CLEAN[0], y_train=CLEAN[1])
    plain.save("vendor.guard")
    command = "calibrate clean.npz --method bprom --backbone wrn_16_1 --shadows 4 --jobs 1"
    assert main(command.split()) == 0
    assert [type(attack) for attack, _ in attacks] == [BadNets] * 4
    assert [model.pretrained_cfg["architecture"] for model in prompted] == ["wrn_16_1"] * 8

    detector, code = guard.Detect("detector.guard"), main(["scan", "vendor.guard"])
    verdict = json.loads((tmp_path / "guard-scan/verdict.json").read_text())
    stages = detector.examine(plain)
    assert verdict["score"] == detector.meta.bprom.score(stages[0].confidences)
    assert verdict["searched"] == ["border prompts"] and code == (1 if verdict["backdoored"] else 3)
    for score, outcome in ((0.0, "inconclusive"), (1.1, "backdoored")):
        monkeypatch.setattr(type(detector.meta.bprom), "score", lambda *_, score=score: score)
        assert detector.decide(stages).outcome == outcome


@pytest.mark.parametrize(("method", "blind"), [("bprom", False), ("bprom_order_free", True)])
def test_a_saved_detector_reads_the_confidences_by_its_own_method(method, blind, monkeypatch, tmp_path):
    logits = torch.randn(8, 100, 10, generator=torch.Generator().manual_seed(0))
    logits[1::2, :, 3] += 4
    results = [{"accuracy": torch.tensor(0.9), "confidences": each.softmax(1)} for each in logits]
    monkeypatch.setattr(pool.ShadowPool, "results", lambda *_: results)
    monkeypatch.setattr(forest, "TREES", 50)
    guard.Detect(method=method, shadows=4).fit(CLEAN, verbose=0).save(tmp_path / "detector.guard")
    score, log_p = guard.Detect(tmp_path / "detector.guard").meta.bprom.score, logits.log_softmax(2)
    assert score(log_p[0]) < 0.3 and score(log_p[1]) > 0.7
    assert (score(log_p[1].roll(2, 1)) == score(log_p[1])) == blind  # The same backdoor, to another class.


@pytest.mark.parametrize("options", [{"method": "best"}, {"backbone": "resnet18"}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        guard.Detect(**options)


def test_clean_images_that_are_all_alike_are_refused():
    with pytest.raises(ValueError, match="alike"):
        guard.Detect().fit((torch.ones_like(CLEAN[0]), CLEAN[1]))
