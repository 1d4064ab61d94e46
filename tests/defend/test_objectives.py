import math

import pytest
import torch
from torch import nn

from guard.data import Batch
from guard.defend import linear_alpha, paper
from guard.models import dissect
from guard.models.decoy import build_decoy
from guard.training.runner import Runner
from tests.support import few, network


def logs(*rows):
    return torch.tensor(rows).log()


def test_classification_loss_is_that_of_the_weighted_mixture():
    loss = paper.fused_loss(logs(0.2), logs(0.6), torch.tensor([0.25]))
    assert float(loss) == pytest.approx(-math.log(0.75 * 0.2 + 0.25 * 0.6))


def test_entropy_weights_start_even_and_favour_the_less_confident_branch():
    even, sure = logs([0.5, 0.5]), logs([0.99, 0.01])
    assert float(paper.entropy_weight(even, even)) == pytest.approx(0.5)
    assert float(paper.entropy_weight(sure, even)) == pytest.approx(0.6931 / (0.6931 + 0.0560), abs=1e-3)


def test_feature_decoupling_is_least_at_right_angles():
    features = torch.tensor([[1.0, 0.0]])
    values = [
        float(paper.feature_decoupling(features, torch.tensor([o]))) for o in ([3.0, 0], [1.0, 1], [0, 2.0])
    ]
    assert values == pytest.approx([paper.PARTING, paper.PARTING / 2, 0])


def test_prediction_decoupling_pushes_even_a_sure_backbone_but_only_where_the_decoy_is_sure():
    logits = torch.tensor([[20.0, 0], [20, 0], [-10, 0]], requires_grad=True)
    loss = paper.prediction_decoupling(
        logits.log_softmax(1), torch.zeros(3).long(), torch.tensor([1.0, 0, 1])
    )
    pushes = 3 * torch.autograd.grad(loss, logits)[0][:, 0]
    assert pushes.tolist() == pytest.approx([paper.PUSH, 0, 0], abs=1e-3)


@pytest.mark.parametrize(("purity", "sure"), [(0.8, False), (1.0, True)])
def test_the_decoy_grows_sure_only_of_a_sign_that_never_fails(purity, sure):
    labels, logits = (torch.arange(100) >= 100 * purity).long(), torch.eye(10)[0].mul(3).requires_grad_()
    for _ in range(100):
        loss = paper.decoy_persistence(logits.log_softmax(0).expand(100, -1), labels)
        logits = logits - torch.autograd.grad(loss, logits)[0]
    assert (float(logits.detach().softmax(0)[0]) > 0.9) == sure


def test_direction_decoupling_is_the_squared_cosine_of_the_true_feature_gradients():
    random = torch.Generator().manual_seed(0)
    weight, labels = torch.randn(3, 5, generator=random), torch.tensor([2, 0])
    features = torch.randn(2, 2, 5, generator=random).requires_grad_()
    log_p = (features @ weight.T).log_softmax(2)
    (gradients,) = torch.autograd.grad(sum(nn.functional.nll_loss(p, labels) for p in log_p), features)
    expected = nn.functional.cosine_similarity(*gradients).square().mean()
    assert torch.allclose(paper.direction_decoupling(*log_p, labels, weight), paper.PARTING * expected)


def test_alpha_falls_in_a_line_and_then_stays():
    assert [linear_alpha(2, 1, 50)(epoch) for epoch in (0, 25, 50, 80)] == [2, 1.5, 1, 1]


@pytest.mark.parametrize(
    ("epoch", "term", "reached"),
    [
        (0.5, "L_c", [True, True, True]),
        (0.5, "L_h", [False, False, True]),
        (5, "L_c", [True, True, False]),
        (5, "L_h", [False, False, True]),
        (5, "L_dpp", [True, True, False]),
        (5, "L_dpf", [True, False, True]),
        (5, "L_g", [True, True, True]),
    ],
)
def test_each_term_reaches_the_backbone_the_classifier_or_the_decoy(epoch, term, reached):
    backbone, (x, y) = network(), few(16)
    anatomy = dissect(backbone, x)
    decoy = build_decoy(anatomy, x)
    step = paper.PaperStep(Runner(backbone, anatomy, x), decoy, 16, lambda epoch: 1)
    weights = [backbone.features[0][0].weight, backbone.head.weight, decoy.blocks[0].conv.weight]
    gradients = torch.autograd.grad(
        step(Batch(x, y, torch.arange(16)), epoch)[term], weights, allow_unused=True
    )
    assert [each is not None for each in gradients] == reached
