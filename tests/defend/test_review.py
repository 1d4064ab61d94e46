"""What training makes of a person's decisions."""

from dataclasses import replace

import numpy as np
import pytest

import guard
from guard.data import as_feed, survey
from guard.defend.paper import PaperStep
from guard.training.ranks import ALONE
from guard.trap import Finding, Report
from guard.trap.identity import Identity
from tests.support import TEST, few, same_weights, tiny_network

IMAGES, LABELS = few(80)
SEVENS, ONES = (np.flatnonzero(label == LABELS) for label in (7, 1))


def trained(images, kind, sevens=SEVENS[:4], objective="guided", **decisions):
    """Train with a report that calls some sevens poison of this kind, and some ones mislabelled poison."""
    feed, scores = as_feed((images, LABELS)), np.zeros(80)
    scores[[*sevens, *ONES[:3]]] = 0.9
    findings = [Finding([1], ONES[:3], "poisoned", "mislabelled"), Finding([7], sevens, "poisoned", kind)]
    report = Report(scores, LABELS.numpy(), findings, identity=Identity.of(feed, survey(feed), ALONE))
    model = guard.Defend(tiny_network(), objective=objective)
    return model.fit((images, LABELS), report=report.review(**decisions), epochs=2, batch_size=16, verbose=0)


@pytest.mark.parametrize("kind", ["mislabelled", "clean-label"])
def test_kept_samples_train_as_if_they_had_never_been_suspects(kind):
    plain = guard.Plain(tiny_network()).fit((IMAGES, LABELS), epochs=2, batch_size=16, verbose=0)
    assert same_weights(trained(IMAGES, kind, keep=[*SEVENS[:4], *ONES[:3]]), plain)
    partly = trained(IMAGES, kind, keep=SEVENS[:2])
    assert same_weights(partly, trained(IMAGES, kind, sevens=SEVENS[2:4]))
    assert not same_weights(partly, trained(IMAGES, kind))


@pytest.mark.parametrize("kind", ["mislabelled", "clean-label"])
def test_the_pixels_of_dropped_samples_make_no_difference(kind):
    dropped, other = [SEVENS[0], SEVENS[-1], np.flatnonzero(LABELS == 3)[0]], IMAGES.clone()
    other[dropped] = 1 - other[dropped]
    first, second = (trained(images, kind, keep=SEVENS[1:4], drop=dropped) for images in (IMAGES, other))
    assert same_weights(first, second)
    assert not same_weights(trained(IMAGES, kind, keep=SEVENS[1:4]), trained(other, kind, keep=SEVENS[1:4]))


def test_the_papers_objective_reads_no_dropped_sample_either(monkeypatch):
    seen, losses = set(), PaperStep.losses
    monkeypatch.setattr(
        PaperStep, "losses", lambda step, batch: seen.update(batch.ids.tolist()) or losses(step, batch)
    )
    trained(IMAGES, "clean-label", objective="paper", drop=SEVENS)
    assert seen == set(range(80)) - set(SEVENS)


def test_a_cleared_mark_is_no_longer_screened_out_of_the_validation(defended, poisoned, attack):
    seen = []

    class Watching(guard.Defend):
        def _train(self, setting, plan, optimizer, batches, validation, *rest):
            seen.append(len(validation.ids))

    found, validation = defended.report, attack.poison(TEST, 0.3)
    other = replace(found, findings=[*found.findings, Finding([1], ONES[:0], "poisoned", "mislabelled")])
    for report in (found, found.review(keep=found.suspects), other.review(keep=found.suspects)):
        Watching(tiny_network()).fit(poisoned, report=report, validation_data=validation, verbose=0)
    assert seen[0] < 0.75 * len(validation) and seen[1:] == [len(validation)] * 2
