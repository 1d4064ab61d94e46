"""From evidence to a verdict, and the meta-classifier between them."""

import json
from dataclasses import replace

import pytest
import torch

import guard
from guard.blackbox.forms import Resolution
from guard.detect import conformal
from guard.detect.classifier import EVERY, Case, Classifier, shipped
from guard.detect.features import SIGNS, Reading
from guard.seeding import generator
from recipes.benchmarks.tables.zoo import ZOO
from tests.support import TEST


@pytest.fixture(scope="module")
def stages(defended):
    return guard.Detect().examine(defended, images=TEST[0])


def pushed(stages, by):
    """The same evidence, but that one prompt adds this much to its target's logit."""
    first, *rest = (last := stages[-1]).findings
    lift = by * torch.eye(10)[first.target]
    moved = {
        "answers": (first.answers + lift).log_softmax(1),
        "halved": (first.halved + lift / 2).log_softmax(1),
    }
    return [replace(last, findings=(replace(first, **moved), *rest))]


def test_a_prompt_that_gets_further_is_first_doubted_and_then_flagged(stages):
    outcomes = [guard.Detect().decide(pushed(stages, by / 2), images=TEST[0]).outcome for by in range(60)]
    assert list(dict.fromkeys(outcomes)) == ["no backdoor found", "inconclusive", "backdoored"]
    assert outcomes == sorted(outcomes, key=outcomes.index)


def test_no_later_stage_lowers_the_score_so_stopping_early_adds_no_false_alarm(stages):
    scores = [guard.Detect().decide([each], images=TEST[0]).score for each in stages]
    assert scores == sorted(scores) and scores[0] < scores[-1]


@pytest.mark.parametrize("resolution", Resolution)
def test_features_ignore_the_order_of_the_classes(stages, resolution):
    last, order = stages[-1], torch.randperm(10, generator=generator(0))
    place = order.argsort().tolist()

    def shuffled(finding):
        answers = {key: getattr(finding, key)[:, order] for key in ("answers", "halved", "rival")}
        target = None if finding.target is None else place[finding.target]
        return replace(finding, target=target, rival_target=place[finding.rival_target], **answers)

    findings = tuple(map(shuffled, last.findings))
    other = replace(
        last, answers=last.answers[:, order], confidences=last.confidences[:, order], findings=findings
    )
    aimed = [
        finding.target is not None for finding in findings
    ]  # Where images scatter, ties go by the order.
    tables = (Reading(each, resolution).table()[aimed] for each in (last, other))
    assert torch.allclose(*tables, atol=1e-3, equal_nan=True)


def test_shadows_can_excuse_a_model_from_a_flag_but_not_from_doubt(stages, detector):
    lenient = dict.fromkeys(Resolution, Classifier({}, {}, {EVERY: -30.0}))
    verdict = guard.Detect(replace(detector.meta, refinements=lenient)).decide(pushed(stages, 30))
    assert verdict.outcome == "inconclusive" and verdict.trigger


def cases(count, shift=0.0):
    """One finding of each backdoored model has more hits, and the family "b" has more in every model."""
    made = []
    for index in range(count):
        features = torch.randn(2, len(SIGNS), generator=generator(index, shift)).double()
        features[index // 2 % 2, 0] += 5 * (index % 2)
        features[1, 0] += shift
        made.append(Case(features, ["a", "b"], index % 2 == 1, torch.ones(2, dtype=torch.bool)))
    return made


def test_the_fit_finds_the_telling_feature_keeps_its_signs_and_is_refined_by_shadows():
    fitted = Classifier.fit(cases(80))
    assert max(fitted.weights, key=lambda name: abs(fitted.weights[name])) == "hits"
    assert all(fitted.weights[name] * sign >= 0 for name, sign in SIGNS.items())
    assert sorted(fitted.backdoored)[4] > sorted(fitted.clean)[-4]
    refinement = fitted.refinement(cases(20, shift=3.0))
    assert refinement.offsets["b"] < min(-0.5, refinement.offsets["a"])
    assert len(fitted.refined(refinement).clean) == 50


def test_the_p_value_holds_its_rate_and_reaches_one_in_a_hundred():
    scores = torch.rand(101, generator=generator(0)).tolist()
    for rate in (0.01, 0.05, 0.3):
        others = [scores[:at] + scores[at + 1 :] for at in range(101)]
        flags = [conformal.p_value(*pair) <= rate for pair in zip(scores, others, strict=True)]
        assert flags == [
            own > conformal.threshold(rate, rest) for own, rest in zip(scores, others, strict=True)
        ]
        assert sum(flags) == int(101 * rate)


def test_the_shipped_scores_are_those_of_the_population():
    rows = json.loads((ZOO / "population.json").read_text()).values()
    for resolution, classifier in shipped().items():
        clean = [row["log_odds"][resolution.name.lower()] for row in rows if "kinds" not in row]
        assert list(classifier.clean) == clean and len(clean) >= 100 <= len(classifier.backdoored)
