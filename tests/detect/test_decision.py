"""From evidence to a verdict, and the meta-classifier between them."""

import json
from dataclasses import replace

import pytest
import torch

import guard
from guard.blackbox.forms import Resolution
from guard.detect import conformal
from guard.detect.classifier import EVERY, SCATTERS, Case, Classifier, shipped
from guard.detect.evidence import looks
from guard.detect.features import SIGNS, Reading
from guard.detect.scan import MISFED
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


def test_a_model_that_seems_to_lack_its_normalisation_is_not_flagged(stages):
    (evidence,) = pushed(stages, 30)
    verdict = guard.Detect().decide([replace(evidence, doubts=(MISFED,))], images=TEST[0])
    assert verdict.outcome == "inconclusive" and verdict.p_value <= 0.05 and verdict.trigger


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


def cases(count, shift=0.0, task="varied"):
    """One finding of each backdoored model has more hits, and the family "b" has more in every model."""
    made = []
    for index in range(count):
        features = torch.randn(2, len(SIGNS), generator=generator(index, shift)).double()
        features[index // 2 % 2, 0] += 5 * (index % 2)
        features[1, 0] += shift
        features[:, SCATTERS] = 0
        made.append(Case(features, ["a", "b"], task, index % 2 == 1, torch.ones(2, dtype=torch.bool)))
    return made


def test_the_fit_finds_the_telling_feature_keeps_its_signs_and_is_refined_by_shadows():
    fitted = Classifier.fit(cases(80))
    assert max(fitted.weights, key=lambda name: abs(fitted.weights[name])) in ("hits", "unusual")
    assert all(fitted.weights[name] * sign >= 0 for name, sign in SIGNS.items())
    assert sorted(fitted.backdoored)[4] > sorted(fitted.clean_scores("varied"))[-4]
    refinement = fitted.refinement(cases(20, shift=3.0))
    assert refinement.offsets["b"] < min(-0.5, refinement.offsets["a"])
    assert len(fitted.refined(refinement).clean) == 50


def test_each_sort_of_task_gets_its_own_share_of_false_alarms():
    brittle = [
        replace(case, features=case.features + 3 * torch.eye(len(SIGNS))[3])
        for case in cases(60, 4.0, "narrow")
    ]
    fitted = Classifier.fit(cases(60) + brittle)
    assert fitted.usual_hits["narrow/b"] > fitted.usual_hits["varied/b"] + 3
    limit = conformal.threshold(0.2, fitted.clean)
    alarms = [sum(score > limit for score in part) for part in (fitted.clean[:30], fitted.clean[30:])]
    assert min(alarms) >= 4


def test_grey_images_are_told_from_colour_by_their_content(stages):
    last, grey = stages[-1], TEST[0].expand(-1, 3, -1, -1)[: len(stages[-1].answers)]
    tinted = grey * torch.tensor([1, 0.8, 0.6])[:, None, None]
    tasks = [Reading(replace(last, looks=looks(each)), Resolution.SCORES).task for each in (grey, tinted)]
    assert tasks == ["narrow", "varied"]
    few = replace(last, answers=last.answers[:, :3], looks=looks(tinted))
    assert Reading(few, Resolution.SCORES).task == "narrow"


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
        scores = [row["log_odds"][resolution.name.lower()] for row in rows if "kinds" in row]
        assert sorted(classifier.backdoored) == sorted(scores) and len(scores) >= 100 <= len(classifier.clean)
