"""The trap's parts, on their own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import transforms

from guard.attacks import Sticker
from guard.data import ArrayDataset, as_feed, as_tensors, survey
from guard.seeding import seeded
from guard.trap import decision
from guard.trap.context import Context
from guard.trap.evidence import GroupEvidence
from guard.trap.leads import hear
from guard.trap.opinion import class_logits
from guard.trap.pixels import PixelScale
from guard.trap.trap import Trap
from guard.trap.views import steady_view
from guard.trap.weights import WEIGHTS
from tests.support import TRAIN, pictures

CPU = Context(torch.device("cpu"))


def test_the_steady_view_undoes_random_crops_and_erasing():
    images = torch.rand(20, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    augment = transforms.Compose([transforms.RandomCrop(16, padding=2), transforms.RandomErasing()])
    with seeded(0):
        view = steady_view(as_feed(ArrayDataset(images, torch.arange(20) % 2, augment)))
    assert torch.equal(as_tensors(view)[0], images)


@pytest.mark.parametrize(
    ("mean", "std"),
    [([0.0], [1.0]), ([0.0], [1 / 255]), ([0.5], [0.5]), ([0.49, 0.46, 0.4], [0.23, 0.22, 0.3])],
)
def test_true_pixels_come_back_from_any_normalisation(mean, std):
    images, labels = pictures(64)
    feed = as_feed((transforms.Normalize(mean, std)(images), labels))
    assert torch.allclose(PixelScale.of(feed, (3, 32, 32), CPU)(next(iter(feed))), images, atol=1e-5)


@given(seed=st.integers(0, 10**6))
def test_more_evidence_never_lowers_suspicion(seed):
    random = torch.Generator().manual_seed(seed)
    floor, ceiling = decision.BOUNDS
    evidence = floor + (ceiling - floor) * (1.4 * torch.rand(500, len(floor), generator=random) - 0.2)
    more = evidence + (ceiling - floor) * torch.randn(evidence.shape, generator=random).clamp(min=0) / 3
    rise = decision.suspicion(more) - decision.suspicion(evidence)
    assert rise.min() >= -1e-4 and rise.max() > 1


def test_the_decision_has_a_weight_for_each_figure_and_room_for_doubt():
    assert tuple(WEIGHTS) == GroupEvidence._fields
    least, most = decision.suspicion(decision.BOUNDS)
    assert least < decision.DOUBTFUL < decision.CONFIRMED < most


def test_no_sample_vouches_for_its_own_label():
    noise = torch.nn.functional.normalize(torch.randn(400, 2000, generator=torch.Generator().manual_seed(0)))
    labels = torch.arange(400) % 2
    guesses = class_logits(noise, torch.nn.functional.one_hot(labels).float()).argmax(1)
    assert 0.4 < (guesses == labels).float().mean() < 0.6


def test_a_second_hearing_turns_a_rough_lead_into_poison():
    poisoned = Sticker(target=5, size=0.3, grey=True).poison(TRAIN, 0.1)
    feed = as_feed(as_tensors(poisoned))
    with seeded(0):
        trap = Trap(feed, survey(feed), CPU)
        own = next(bank for _, bank in trap.search.classes({5}))
        lead = max(trap.search.propose(5, own), key=lambda group: group.evidence.surplus)
        heard = hear(lead, own, trap.search, trap.screen.decoy, feed)[0]
    members = set(heard.ids[heard.members].tolist())
    assert heard.suspicion >= decision.CONFIRMED
    assert len(members) > 90 and len(members - set(poisoned.indices)) <= 3


def test_a_mark_that_is_common_under_other_labels_is_only_doubtful_unless_labels_are_wrong_too():
    strong, excess = decision.BOUNDS[1], GroupEvidence._fields.index("excess")
    quiet = strong.index_fill(0, torch.tensor(excess), 0)
    assert decision.DOUBTFUL <= decision.suspicion(quiet, 0.2) < decision.CONFIRMED
    assert min(decision.suspicion(quiet, 0.5), decision.suspicion(strong, 0.2)) >= decision.CONFIRMED
