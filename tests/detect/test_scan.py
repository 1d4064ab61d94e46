"""The budget, saved answers, and the checks that keep a broken setup from passing."""

import contextlib
from dataclasses import replace

import pytest
import torch

import guard
from guard.blackbox import ModelChangedError, budget_for
from tests.blackbox.unsynced import unsynced  # noqa: F401
from tests.support import NAMES, TEST, shorten_fit


class Counting:
    def __init__(self, model, fail_after=float("inf")):
        self.model, self.fail_after, self.sent = model, fail_after, 0

    def __call__(self, images):
        self.sent += len(images)
        if self.sent > self.fail_after:
            raise KeyboardInterrupt
        return self.model(images)


@pytest.mark.parametrize(("budget", "stages"), [(0, 0), (3000, 0), (10_000, 1)])
def test_the_budget_is_never_exceeded_and_a_short_scan_passes_no_model(detector, defended, budget, stages):
    verdict = detector.scan(model := Counting(defended), budget=budget, verbose=0)
    assert verdict.queries == model.sent <= budget
    assert verdict.outcome == "inconclusive" and f"budget covered {stages} of" in str(verdict)
    assert (verdict.to_dict()["score"] is None) == (stages == 0)


def test_a_scan_stops_with_the_verdict_that_all_of_its_questions_would_give(detector, plain):
    verdict, stages = detector.scan(plain, verbose=0), detector.examine(plain)
    assert replace(detector.decide(stages), queries=verdict.queries) == verdict
    assert verdict.queries < stages[1].queries
    assert stages[-1].queries <= budget_for(detector.meta.probe.most_queries(detector.meta.stages))


def test_an_interrupted_scan_resumes_and_can_be_replayed(detector, plain, tmp_path):
    options = {"answers": tmp_path / "answers.db", "verbose": 0}
    whole = detector.scan(plain, verbose=0)
    broken, resumed = Counting(plain, 1500), Counting(plain)
    with pytest.raises(KeyboardInterrupt):
        detector.scan(broken, **options)
    assert detector.replay(options["answers"]).outcome == "inconclusive"
    verdict = detector.scan(resumed, **options)
    assert whole.backdoored and replace(verdict, queries=whole.queries) == whole
    # Only the batch in flight, and four images that check the model at each start, cost extra.
    assert verdict.queries == broken.sent + resumed.sent <= whole.queries + 128 + 8
    assert detector.replay(options["answers"]) == verdict


def test_the_budget_holds_across_interruptions(detector, plain, tmp_path):
    budget, models = 5000, [*(Counting(plain, 300) for _ in range(9)), Counting(plain)]
    for model in models:
        with contextlib.suppress(KeyboardInterrupt):
            verdict = detector.scan(model, budget=budget, answers=tmp_path / "a", verbose=0)
    assert sum(model.sent for model in models) <= budget and verdict.inconclusive


def test_answers_of_another_model_and_foreign_files_are_refused(detector, plain, defended, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        detector.scan(Counting(defended, 500), answers=tmp_path / "a", verbose=0)
    with pytest.raises(ValueError, match="another model"):
        detector.scan(plain, answers=tmp_path / "a", verbose=0)
    (tmp_path / "b").write_text("my notes")
    with pytest.raises(ValueError, match="not a file of answers"):
        detector.scan(plain, answers=tmp_path / "b", verbose=0)
    assert (tmp_path / "b").read_text() == "my notes"


def test_the_false_alarm_rate_sets_the_threshold_and_needs_enough_shadows(detector, defended):
    verdict = detector.scan(defended, false_alarm_rate=0.4, budget=10_000, verbose=0)
    assert verdict.threshold == sorted(verdict.clean_scores)[-42] and len(verdict.clean_scores) == 104
    with pytest.raises(ValueError, match="at least 99 shadows, but this one has 4"):
        detector.scan(Counting(defended, 0), false_alarm_rate=0.005)


def test_a_broken_setup_is_refused_before_the_budget_is_spent(detector, plain):
    model = Counting(lambda x: plain(x).flip(1))
    with pytest.raises(ValueError, match=r"pixel range.*channel order.*order of the labels"):
        detector.scan(model, verbose=0)
    assert model.sent == len(detector.meta.probe.images) + 8


def test_a_model_far_less_accurate_than_the_shadows_does_not_pass(detector, defended):
    verdict = detector.scan(lambda x: defended(x)[:, [0, 1, 2, 3, 5, 6, 7, 8, 9, 4]], verbose=0)
    assert verdict.outcome == "inconclusive" and "Check its pixel range" in str(verdict)


def top(logits, count):
    best = logits.softmax(1).topk(count)
    rows = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [[{"label": NAMES[label], "score": p} for label, p in zip(*row, strict=True)] for row in rows]


@pytest.mark.parametrize(
    ("form", "passes"),
    [
        (lambda z: z.softmax(1).mul(255).round().byte(), True),
        (lambda z: top(z, 1), True),
        (lambda z: z.argmax(1), False),
    ],
)
def test_no_form_of_answer_passes_a_backdoor_or_flags_a_clean_model(plain, defended, form, passes):
    found, clean = (
        guard.Detect().scan(lambda x, m=m: form(m(x)), images=TEST[0], verbose=0) for m in (plain, defended)
    )
    assert found.backdoored and (found.class_names or NAMES)[found.target] == "seven"
    assert clean.outcome == ("no backdoor found" if passes else "inconclusive")


def test_a_server_that_turns_uniform_gets_no_verdict(detector, plain):
    model = Counting(lambda x: plain(x).mul(model.sent < 500).softmax(1))
    with pytest.raises(ModelChangedError, match="no longer answers"):
        detector.scan(model, verbose=0)


def test_nan_in_the_middle_of_a_scan_is_an_error(detector, defended):
    def query_fn(images):
        return defended(images) * (1 if torch.isin(images.flatten(1).sum(1), sums).all() else torch.nan)

    sums = TEST[0].mul(255).round().div(255).flatten(1).sum(1)
    with pytest.raises(ValueError, match="NaN"):
        guard.Detect(detector.meta).scan(query_fn, verbose=0)


def test_a_model_that_lacks_its_normalisation_does_not_pass(defended, monkeypatch):
    shorten_fit(monkeypatch.setattr)
    faint = 0.25 + TEST[0] / 2  # The model was trained on twice this contrast.
    wrong, right = (guard.Detect().examine(defended, images=each)[-1].doubts for each in (faint, TEST[0]))
    assert "twice their contrast" in wrong[-1] and not right
