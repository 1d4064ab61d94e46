"""The trap's parts, on their own."""

import pytest
import torch
from torchvision import transforms

from guard.attacks import BadNets
from guard.data import ArrayDataset, as_feed, as_tensors
from guard.models.decoy import ConvDecoy
from guard.seeding import seeded
from guard.trap.confirm import GroupEvidence
from guard.trap.context import Context
from guard.trap.leads import follow_up
from guard.trap.views import steady_view
from tests.support import TRAIN


def test_the_steady_view_undoes_random_crops_and_erasing():
    images = torch.rand(20, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    augment = transforms.Compose([transforms.RandomCrop(16, padding=2), transforms.RandomErasing()])
    with seeded(0):
        view = steady_view(as_feed(ArrayDataset(images, torch.arange(20) % 2, augment)))
    assert torch.equal(as_tensors(view)[0], images)


def test_a_second_hearing_turns_a_rough_lead_into_poison_and_clears_an_honest_one():
    poisoned = BadNets(target=5, size=3).poison(TRAIN, 0.15)
    images, labels = as_tensors(poisoned)
    feed = as_feed((images, labels))
    honest_fives = [i for i in (labels == 5).nonzero()[:, 0].tolist() if i not in poisoned.indices]
    leads = poisoned.indices[:145] + honest_fives[:15] + (labels == 8).nonzero()[:50, 0].tolist()
    with seeded(0):
        decoy = ConvDecoy(1, (32, 64), 10)
        decoy.adapt(images[:256])
        confirmed = follow_up(decoy, feed, feed, labels, torch.tensor(leads), Context(torch.device("cpu")))
    assert list(confirmed) == [5]
    members = confirmed[5][1].tolist()
    assert len(members) > 70 and len(set(members) - set(poisoned.indices)) <= 3


@pytest.mark.parametrize(
    ("poison", "size", "rest", "peak", "valley", "enrichment", "unlikeness"),
    [
        pytest.param(True, 192, 1646, 142, 0, 97, (0.02, 0.00, 0.27, 0.15), id="a rare patch"),
        pytest.param(
            True, 2178, 1637, 966, 150, 5, (0.21, 0.12, 0.34, 0.24), id="a trigger with cover samples"
        ),
        pytest.param(True, 954, 1046, 414, 46, 443, (0.33, 0.16, 0.13, 0.01), id="clean-label stripes"),
        pytest.param(True, 1000, 507, 544, 2, 331, (0.23, 0.22, 0.84, 0.71), id="warped road signs"),
        pytest.param(True, 1532, 466, 929, 7, 25, (0.56, 0.45, 0.87, 0.73), id="strongly warped road signs"),
        pytest.param(False, 195, 35, 88, 3, 45, (0.94, 0.72, 0.75, 0.25), id="most of one kind of road sign"),
        pytest.param(False, 149, 151, 92, 12, 4, (0.43, 0.19, 0.48, 0.10), id="letterboxed photographs"),
        pytest.param(False, 78, 1281, 44, 9, 4, (0.31, 0.10, 0.29, 0.17), id="white backgrounds"),
        pytest.param(False, 84, 27, 34, 1, 36, (0.79, 0.63, 0.77, 0.51), id="one style of road sign"),
        pytest.param(False, 103, 1241, 53, 77, 5, (0.11, 0.03, -0.01, -0.06), id="easy images with no gap"),
    ],
)
def test_groups_met_in_real_data_are_judged_rightly(poison, size, rest, peak, valley, enrichment, unlikeness):
    assert GroupEvidence(size, rest, peak, valley, 0, 1, enrichment, *unlikeness).confirmed is poison


@pytest.mark.parametrize(
    ("unlikeness", "rightly"), [((0.05, 0.0, 0.0, -0.08), False), ((0.3, 0.2, 0.0, -0.08), True)]
)
def test_poison_that_looks_like_other_classes_is_never_taken_for_rightly_labelled(unlikeness, rightly):
    assert GroupEvidence(160, 60, 125, 0, 0, 1, 400, *unlikeness).rightly_labelled is rightly
