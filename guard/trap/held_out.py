"""Search validation or test data, beside training data that has been searched."""

from dataclasses import replace

import numpy as np
import torch

from guard.data import Data, as_feed
from guard.defaults import DEFAULT_ENCODER
from guard.models.encoder import EncoderChoice
from guard.seeding import seeded
from guard.training.devices import pick_device
from guard.training.ranks import join
from guard.trap.audit import context_for, examine
from guard.trap.findings import POISONED, Finding
from guard.trap.report import Report


def audit_held_out(
    data: Data,
    training: Report,
    *,
    encoder: EncoderChoice = DEFAULT_ENCODER,
    seed: int = 0,
    device: str | torch.device | None = None,
    verbose: int = 1,
) -> Report:
    """Search data for triggers of its own, and for those in ``training``, however few samples carry them.

    Data that cannot be judged by itself is not inconclusive, since no model learns from it. It gets a note.
    """
    device = pick_device(device)
    ranks = join(device)
    with seeded(seed, "survey"):
        feed = as_feed(data)
        found = ranks.survey(feed)
    context, labels = context_for(found, device, seed, ranks.verbosity(verbose), ranks), found.labels.numpy()
    try:
        found.require_variety()
    except ValueError:
        own = Report(
            np.zeros(len(labels), np.float32), labels, reason="its images or its labels are all alike."
        )
    else:
        own = examine(feed, found, context, encoder)
    with seeded(seed, "trusted"):
        caught = np.setdiff1d(feed.ids, training.untriggered(feed, found.labels, context))
    caught = caught[own.status[caught] != POISONED]
    kinds = {
        label: each.kind for each in training.findings if each.status == POISONED for label in each.classes
    }
    findings = [
        Finding(
            [label], caught[labels[caught] == label], POISONED, kinds.get(label, next(iter(kinds.values())))
        )
        for label in np.unique(labels[caught]).tolist()
    ]
    scores = own.scores.copy()
    scores[caught] = 1
    notes = [f"It was searched only for the training part's triggers: {own.reason}"] if own.reason else []
    return replace(
        own,
        scores=scores,
        findings=[*own.findings, *findings],
        reason="",
        notes=[*notes, *(note for note in own.notes if note not in training.notes)],
        class_names=training.class_names,
    )
