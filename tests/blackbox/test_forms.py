"""Each form of answer is read as the logits are, as far as it shows them."""

from contextlib import closing

import pytest
import torch
from torch.nn import functional as F

from guard.blackbox import BlackBox
from guard.blackbox.forms import Resolution
from guard.blackbox.journal import Journal
from tests.blackbox.toys import IMAGES, logits

NAMES = list("jihgfedcba")
TRUTH = logits(IMAGES).log_softmax(1)


def margins(log_p):
    return -log_p.topk(2).values.diff()[:, 0]


def top(scores, k):
    best = scores.topk(k)
    return torch.zeros_like(scores).scatter(1, best.indices, best.values)


def records(scores, k):
    best = scores.topk(k)
    return [
        [{"label": NAMES[label], "score": score} for label, score in zip(*row, strict=True)]
        for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def asked(form, classes=10):
    box = BlackBox(lambda x: form(logits(x)), classes, class_names=NAMES[:classes])
    return box, box(IMAGES)


WHOLE = {
    "logits": lambda z: z,
    "positive logits": lambda z: z + 20,
    "log-probabilities": lambda z: z.log_softmax(1),
    "probabilities": lambda z: z.softmax(1).numpy().astype("float64"),
    "nested lists": lambda z: z.softmax(1).tolist(),
    "percentages": lambda z: 100 * z.softmax(1),
    "sigmoids": lambda z: z.sigmoid(),
    "sigmoids as percentages": lambda z: 100 * z.sigmoid(),
    "softmax twice": lambda z: z.softmax(1).softmax(1),
    "log-softmax of softmax": lambda z: z.softmax(1).log_softmax(1),
    "every label with its score": lambda z: records(z.softmax(1), 10),
    "maps": lambda z: [dict(zip(NAMES, row, strict=True)) for row in z.softmax(1).tolist()],
    "pairs": lambda z: [[[name, v] for name, v in zip(NAMES, row, strict=True)] for row in z.tolist()],
    "a map of logits": lambda z: {"aux_logits": -z, "logits": z},
    "features first": lambda z: (z.repeat(1, 3), z),
}


@pytest.mark.parametrize("form", WHOLE)
def test_a_form_that_loses_nothing_reads_as_the_logits_do(form):
    box, log_p = asked(WHOLE[form])
    seen = TRUTH > -10
    assert torch.allclose(log_p[seen], TRUTH[seen], atol=0.03)
    assert (box.doubts, box.resolution) == ((), Resolution.SCORES)


PARTIAL = {
    "top 3": (lambda z: top(z.softmax(1), 3), Resolution.TOP),
    "top 5 as percentages": (lambda z: 100 * top(z.softmax(1), 5), Resolution.TOP),
    "top 3 records": (lambda z: records(z.softmax(1), 3), Resolution.TOP),
    "top 3 records of logits": (lambda z: records(z, 3), Resolution.TOP),
    "top 3 records of logarithms": (lambda z: records(z.log_softmax(1), 3), Resolution.TOP),
    "torch's topk": (lambda z: tuple(z.softmax(1).topk(3)), Resolution.TOP),
    "bytes": (lambda z: z.softmax(1).mul(255).round().byte(), Resolution.ROUNDED),
    "signed bytes": (
        lambda z: (z.softmax(1).mul(256).round().clamp(max=255) - 128).char(),
        Resolution.ROUNDED,
    ),
    "whole percentages": (lambda z: z.softmax(1).mul(100).round().long(), Resolution.ROUNDED),
    "two decimals": (lambda z: z.softmax(1).round(decimals=2), Resolution.ROUNDED),
}


@pytest.mark.parametrize("form", PARTIAL)
def test_a_form_that_hides_classes_keeps_its_margins_and_is_known_to(form):
    answer, resolution = PARTIAL[form]
    box, log_p = asked(answer)
    visible = (margins(TRUTH) > 0.2) & (margins(TRUTH) < 3)
    assert visible.sum() > 10 and torch.equal(log_p.argmax(1)[visible], TRUTH.argmax(1)[visible])
    assert torch.allclose(margins(log_p)[visible], margins(TRUTH)[visible], atol=0.2)
    assert box.resolution == resolution


@pytest.mark.parametrize(
    "form",
    [
        lambda p: top(p, 1),
        lambda p: records(p, 1),
        lambda p: p.max(1),
        lambda p: F.pad(p, (0, 990)).round(decimals=2),
    ],
)
def test_the_top_probability_is_kept_however_many_classes_are_left_out(form):
    log_p = BlackBox(lambda x: form(logits(x).softmax(1)))(IMAGES)
    assert torch.allclose(log_p.exp().amax(1), TRUTH.exp().amax(1), atol=0.02)


@pytest.mark.parametrize(
    "form",
    [
        lambda z: z.argmax(1),
        lambda z: z.argmax(1).tolist(),
        lambda z: [NAMES[label] for label in z.argmax(1)],
        lambda z: [{"label": NAMES[label]} for label in z.argmax(1)],
        lambda z: F.one_hot(z.argmax(1), 10),
        lambda z: 0.9 * F.one_hot(z.argmax(1), 10) + 0.01,
        lambda z: records(z, 1),
    ],
)
def test_labels_alone_are_read_and_known_as_such(form):
    box, log_p = asked(form)
    assert box.resolution == Resolution.LABELS and torch.equal(log_p.argmax(1), TRUTH.argmax(1))


@pytest.mark.parametrize("form", [lambda z: (z + 20).sigmoid(), lambda z: z.softmax(1).round(decimals=1)])
def test_scores_that_hide_how_sure_the_model_is_count_as_labels(form):
    assert asked(form)[0].resolution == Resolution.LABELS


@pytest.mark.parametrize(
    ("count", "resolution"), [(1, Resolution.TOP), (3, Resolution.TOP), (10, Resolution.SCORES)]
)
def test_named_classes_need_no_list_even_if_one_appears_late(count, resolution, tmp_path):
    late = TRUTH.argmax(1) == 4
    with closing(Journal(tmp_path / "answers")) as journal:
        box = BlackBox(lambda x: records(logits(x).softmax(1), count), journal=journal)
        answers = [box(IMAGES[~late]), box(IMAGES[late])]
        assert {box.class_names[label] for label in answers[1].argmax(1)} == {NAMES[4]}
        again = BlackBox(None, journal=journal)
        assert all(
            torch.equal(again(x), a) for x, a in zip((IMAGES[~late], IMAGES[late]), answers, strict=True)
        )
    assert box.resolution == resolution and again.class_names == box.class_names


def test_numbered_classes_keep_their_numbers_up_to_a_limit():
    assert torch.equal(BlackBox(lambda x: logits(x).argmax(1))(IMAGES).argmax(1), TRUTH.argmax(1))
    with pytest.raises(ValueError, match="up to 1,024"):
        BlackBox(lambda x: 5000 + logits(x).argmax(1))(IMAGES)
    with pytest.raises(ValueError, match="labels as integers"):
        BlackBox(lambda x: logits(x).argmax(1).float())(IMAGES)


@pytest.mark.parametrize(
    "form",
    [
        lambda z: z,
        lambda z: z.sigmoid(),
        lambda z: z.sigmoid()[:, None],
        lambda z: 100 * z.sigmoid(),
        lambda z: ((z > 0).long(), z.sigmoid()),
    ],
)
def test_one_score_for_two_classes(form):
    box, log_p = asked(lambda z: form(z[:, 1] - z[:, 0]), classes=2)
    assert torch.allclose(log_p, TRUTH[:, :2].log_softmax(1), atol=0.02) and not box.doubts


def test_huge_logits_keep_the_ratios_of_their_margins():
    ratios = margins(asked(lambda z: 100 * z)[1]) / margins(TRUTH)
    assert ratios.std() < 0.05 * ratios.mean()


def test_a_label_that_the_data_lacks_is_named():
    with pytest.raises(ValueError, match=r"(?s)class_names=.*\n  a\n"):
        BlackBox(lambda x: records(logits(x), 3), 10)(IMAGES)
