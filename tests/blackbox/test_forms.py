"""Each form of answer is read as the logits are, or is known to hide too much."""

import pytest
import torch
from torch.nn import functional as F

from guard.blackbox import BlackBox
from guard.blackbox.forms import Sureness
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
    assert (box.doubts, box.sureness) == ((), Sureness.SHOWN)


PARTIAL = {
    "top 3": (lambda z: top(z.softmax(1), 3), "top 3 of 10"),
    "top 5 as percentages": (lambda z: 100 * top(z.softmax(1), 5), "top 5 of 10"),
    "top 3 records": (lambda z: records(z.softmax(1), 3), "top 3 of 10"),
    "top 3 records of logits": (lambda z: records(z, 3), "top 3 of 10"),
    "top 3 records of logarithms": (lambda z: records(z.log_softmax(1), 3), "top 3 of 10"),
    "torch's topk": (lambda z: tuple(z.softmax(1).topk(3)), "top 3 of 10"),
    "bytes": (lambda z: z.softmax(1).mul(255).round().byte(), "Ask for logits"),
    "signed bytes": (lambda z: (z.softmax(1).mul(256).round().clamp(max=255) - 128).char(), "Ask for logits"),
    "whole percentages": (lambda z: z.softmax(1).mul(100).round().long(), "Ask for logits"),
    "two decimals": (lambda z: z.softmax(1).round(decimals=2), "Ask for logits"),
}


@pytest.mark.parametrize("form", PARTIAL)
def test_a_form_that_hides_classes_keeps_its_margins_and_cannot_pass_a_model(form):
    answer, cause = PARTIAL[form]
    box, log_p = asked(answer)
    visible = (margins(TRUTH) > 0.2) & (margins(TRUTH) < 3)
    assert visible.sum() > 10 and torch.equal(log_p.argmax(1)[visible], TRUTH.argmax(1)[visible])
    assert torch.allclose(margins(log_p)[visible], margins(TRUTH)[visible], atol=0.2)
    assert cause in box.doubts[0]


@pytest.mark.parametrize("padding", [0, 90])
def test_rounding_is_harmless_while_it_shows_the_runner_up_and_most_classes(padding):
    box = BlackBox(lambda x: F.pad(logits(x) / 2, (0, padding), value=-5).softmax(1).round(decimals=2))
    box(IMAGES)
    assert box.sureness == Sureness.SHOWN
    assert ["most are zero" in doubt for doubt in box.doubts] == ([True] if padding else [])


@pytest.mark.parametrize("form", [lambda p: top(p, 1), lambda p: records(p, 1), lambda p: p.max(1)])
def test_the_top_probability_alone_gives_margins_that_vary_and_are_not_overrated(form):
    box, log_p = asked(lambda z: form(z.softmax(1)))
    sure = TRUTH.exp().amax(1) > 0.7
    shortfall = (margins(TRUTH) - margins(log_p))[sure]
    assert shortfall.min() > -0.01 and shortfall.max() < torch.tensor(9).log()
    assert "top 1 of 10" in box.doubts[0] and box.sureness == Sureness.SHOWN


@pytest.mark.parametrize(
    ("form", "sureness"),
    [
        (lambda z: records(z, 1), Sureness.HIDDEN),
        (lambda z: (z + 20).sigmoid(), Sureness.HIDDEN),
        (lambda z: z.softmax(1).round(decimals=1), Sureness.HIDDEN),
        (lambda z: (3 * z).softmax(1).mul(255).round().byte(), Sureness.CAPPED),
    ],
)
def test_a_form_that_hides_how_sure_the_model_is_is_known_to(form, sureness):
    box, _ = asked(form)
    assert box.sureness == sureness and "how sure" in " ".join(box.doubts)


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
