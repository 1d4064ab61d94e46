import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from guard.remedy.edits import FAMILIES
from guard.remedy.features import describe, disputed
from guard.remedy.rates import tolerated_rate
from guard.remedy.search import margins
from guard.remedy.trusted import Trusted
from guard.seeding import generator, seeded
from tests.support import few, pictures, same_weights, tiny_network


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 20, 45), (5, 16, 12)])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_edits_images_of_any_shape(name, shape):
    family, images = FAMILIES[name], pictures(6, shape)[0]
    with seeded(0):
        rows = family.draw(6, images).requires_grad_(family.differentiable)
    edited = family(images, rows)
    assert edited.shape == images.shape and edited.min() >= 0 and edited.max() <= 1
    assert (edited - images).abs().max() > 0.02
    assert torch.allclose(family(images[2:3], rows[2:3]), edited[2:3], atol=1e-5)
    if family.differentiable:
        assert torch.autograd.grad(edited.square().sum(), rows)[0].abs().sum() > 0
    assert all(view.isfinite().all() for view in describe(edited.detach(), None, "cpu").values())


@given(st.lists(st.floats(-200, 200), min_size=2, max_size=6))
def test_margins_are_log_odds_and_never_saturate(values):
    logits = torch.tensor([values], requires_grad=True)
    others = logits.expand(len(values), -1).masked_fill(torch.eye(len(values)).bool(), -torch.inf)
    assert torch.allclose(found := margins(logits), logits - others.logsumexp(1), atol=1e-3)
    assert torch.autograd.grad(found[0, 0], logits)[0][0, 0] == pytest.approx(1, abs=1e-3)


def test_trusted_images_are_distinct_and_any_run_holds_every_class():
    images, labels = few(200)
    labels[0], order = 10, labels.argsort(stable=True)
    with seeded(0):
        trusted = Trusted.read((images[order].repeat(2, 1, 1, 1), labels[order].repeat(2)), None, 100)
    assert len(trusted) == 200 and set(trusted.labels[:11].tolist()) == set(range(11))
    assert set(trusted.labels[-30:].tolist()) == set(range(10))
    with pytest.raises(ValueError, match="at least 100 distinct clean images, but got 60"):
        Trusted.read((images[:60].repeat(3, 1, 1, 1), labels[:60].repeat(3)), None, 100)


def test_wrong_labels_are_disputed_unless_the_encoder_cannot_tell_the_classes():
    truth = torch.arange(240) % 12
    noise = torch.randn(240, 12, generator=generator(0))
    labels = truth.clone()
    labels[:3] = 7
    assert disputed(F.one_hot(truth) + 0.1 * noise, labels == 7).nonzero()[:, 0].tolist() == [0, 1, 2]
    assert not disputed(noise, truth == 7).any()


def test_a_deeper_network_gets_a_lower_rate_and_keeps_its_weights():
    def deep():
        with seeded(0):
            layers = [torch.nn.Linear(256, 256, bias=False) for _ in range(6)]
            return torch.nn.Sequential(torch.nn.Flatten(), *layers, torch.nn.Linear(256, 10, bias=False))

    network = deep()
    assert 0 < tolerated_rate(network, *few(64)) < tolerated_rate(tiny_network(), *few(64)) / 2
    assert same_weights(network, deep())
