import math

import pytest
import torch
from torch import nn

from guard.data import Batch
from guard.defend import linear_alpha, paper
from guard.defend.fusion import fused_loss
from guard.models import dissect
from guard.models.decoy import build_decoy
from guard.training.runner import Runner
from tests.support import few, network


def logs(*rows):
    return torch.tensor(rows).log()


FIRST = torch.tensor([0])


def test_classification_loss_is_that_of_the_weighted_mixture():
    loss = fused_loss(logs([0.2, 0.8]), logs([0.6, 0.4]), torch.tensor([0.25]), FIRST)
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
    assert values == pytest.approx([1, 0.5, 0])


def test_prediction_decoupling_is_the_chance_of_agreement():
    assert float(paper.prediction_decoupling(logs([0.9, 0.1]), logs([0.2, 0.8]))) == pytest.approx(0.26)


def test_decoy_persistence_pushes_the_decoy_further_the_way_it_leans():
    logits = torch.tensor([[0.0, 1.0, 0.0]], requires_grad=True)
    paper.decoy_persistence(logits).backward()
    assert logits.grad[0].sign().tolist() == [1, -1, 1]


def test_direction_decoupling_is_the_squared_cosine_of_the_true_feature_gradients():
    random = torch.Generator().manual_seed(0)
    weight, labels = torch.randn(3, 5, generator=random), torch.tensor([2, 0])
    features = torch.randn(2, 2, 5, generator=random).requires_grad_()
    log_p = (features @ weight.T).log_softmax(2)
    (gradients,) = torch.autograd.grad(sum(nn.functional.nll_loss(p, labels) for p in log_p), features)
    expected = nn.functional.cosine_similarity(*gradients).square().mean()
    assert torch.allclose(paper.direction_decoupling(*log_p, labels, weight), expected)


def test_alpha_falls_in_a_line_and_then_stays():
    assert [linear_alpha(2, 1, 50)(epoch) for epoch in (0, 25, 50, 80)] == [2, 1.5, 1, 1]


def test_l_h_reaches_the_decoy_alone_and_the_other_terms_reach_both():
    backbone, (x, y) = network(), few(16)
    anatomy = dissect(backbone, x)
    decoy = build_decoy(anatomy, x, paper=True)
    terms = paper.PaperStep(Runner(backbone, anatomy, x), decoy, lambda epoch: 1)(
        Batch(x, y, torch.arange(16)), 1.5
    )
    weights = [backbone.features[0][0].weight, backbone.head.weight, decoy.blocks[0].conv.weight]

    def reaches(name):
        return [
            g is not None
            for g in torch.autograd.grad(terms[name], weights, retain_graph=True, allow_unused=True)
        ]

    assert reaches("L_h") == [False, False, True]
    assert reaches("L_dpf") == [True, False, True]
    assert reaches("L_c") == reaches("L_dpp") == reaches("L_g") == [True, True, True]
