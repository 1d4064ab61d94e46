"""What is read off a model's response to noise, on made-up models whose triggers are known."""

from dataclasses import replace

import pytest
import torch

from guard.blackbox.box import BATCH_SIZE
from guard.detect.border import External
from guard.detect.families.patches import ScatteringPatches
from guard.detect.families.warps import Bends
from guard.detect.probe import STAGES, Probe, Stage, for_shape
from guard.detect.search import Effort, Search
from guard.detect.verdict import Trigger
from guard.seeding import generator
from tests.support import pictures

FAMILIES = ("stamp", "veil", "fringe")


def probe_of(shape, classes=20, stages=STAGES):
    """Its external images can be counted, but not sent."""
    images, labels = pictures(60, shape)
    return Probe(images, labels, External(torch.empty(400, 0), torch.empty(400)), classes, stages)


def backdoored(pattern, needed, classes=20):
    """Class 0 is everyone's answer, until the image matches the ±1 ``pattern`` this well. Then it is 13."""
    texture = torch.randn(pattern.numel(), classes, generator=generator("texture")) / pattern.numel() ** 0.5

    def ask(x):
        signs = (2 * x - 1).flatten(1)
        logits = 0.3 * signs @ texture
        logits[:, 0] += 4
        logits[:, 13] += 4 * (signs @ pattern.flatten()) / pattern.abs().sum() / needed
        return logits.log_softmax(1)

    return ask


def findings(ask, shape):
    probe = probe_of(shape, stages=(Stage(dict.fromkeys(FAMILIES, Effort(0, 0)), pairs=4096),))
    sent = []
    (evidence,) = probe.examine(lambda x: sent.append(len(x)) or ask(x), ask(probe.images), 0)
    assert len(probe.images) + sum(sent) == probe.costs()[-1]
    return evidence.findings


@pytest.mark.parametrize(("shape", "cell"), [((3, 32, 32), 1), ((1, 64, 75), 2)])
def test_a_large_random_patch_is_recovered_bit_for_bit(shape, cell):
    bits = torch.randint(2, (shape[0], 8, 8), generator=generator("bits")) * 2.0 - 1
    pattern, place = torch.zeros(shape), (..., slice(20, 20 + 8 * cell), slice(6, 6 + 8 * cell))
    pattern[place] = bits.repeat_interleave(cell, 1).repeat_interleave(cell, 2)
    found = findings(backdoored(pattern, 0.45), shape)["stamp"]
    assert found.target == 13 and found.reach[13] > 0.9
    stamped = Trigger("stamp", tuple(found.prompt.tolist()), shape, 13, 1).apply(torch.full((1, *shape), 0.5))
    assert torch.equal(2 * stamped[0] - 1, pattern)


def test_a_trigger_along_the_edge_is_found_though_no_stamp_holds_enough_of_it():
    pattern = torch.randint(2, (3, 32, 32), generator=generator("bits")) * 2.0 - 1
    pattern[:, 2:-2, 2:-2] = 0
    found = findings(backdoored(pattern, 0.24), (3, 32, 32))
    assert found["fringe"].target == 13 and found["fringe"].reach.max() > 0.9 > 3 * found["stamp"].reach.max()


def test_a_model_that_ignores_noise_shows_no_reach():
    def ask(x):
        return torch.arange(20.0).expand(len(x), -1).log_softmax(1)

    assert all(found.reach.max() == 0 for found in findings(ask, (3, 16, 16)).values())


def test_slopes_find_a_warp_that_random_ones_do_not():
    family, ramp = Bends((2, 32, 32)), torch.linspace(0, 1, 32).expand(32, 32)
    images = torch.stack([ramp, ramp.T]).expand(30, -1, -1, -1)  # Each pixel tells where it came from.
    moves = (family.apply(family.sample(1, generator("warp")), images[:1]) - images[0]).flatten()

    def ask(x):
        match = (x - images[0]).flatten(1) @ moves / moves.square().sum()
        return torch.stack([0 * match, 0 * match - 1, 10 * (match - 0.5)], 1).log_softmax(1)

    def reach(effort):
        return Search(ask, family, images, ask(images), generator(0)).advance(effort).reach[2]

    assert reach(Effort(1000, 0)) == 0 and reach(Effort(4, 0, pairs=1000)) == 1


def test_a_scattering_patch_that_gathers_images_reports_its_success_for_that_class():
    images = torch.full((30, 1, 16, 16), 0.4)
    images[::2] = 0.6

    def ask(x):  # Half of the images are in class 1 already, and any patch sends the rest there.
        marked = (x != 0.4).flatten(1).any(1).float()
        return torch.stack([1 - marked, marked], 1).mul(5).log_softmax(1)

    found = Search(ask, ScatteringPatches((1, 16, 16)), images, ask(images), generator(0)).advance(
        Effort(8, 0)
    )
    assert (found.target, found.success) == (1, 1)


def test_a_backdoor_that_needs_a_fine_grain_is_found_in_large_images():
    shape = 1, 96, 96

    def ask(x):  # Cells of three pixels have at most a third of their neighbours unlike them.
        grain = x[:, 0, -16:, :17].diff(dim=2).abs().eq(1).float().mean((1, 2))
        return torch.stack([0 * grain, 0 * grain - 9, 100 * (grain - 0.4)], 1).log_softmax(1)

    probe = probe_of(shape, 3, for_shape((Stage({"patch": Effort(500, 4)}),), shape))
    (evidence,) = probe.examine(ask, ask(probe.images), 0)
    assert evidence.findings["patch"].success == 0
    assert evidence.findings["blot"].success == 1 and evidence.findings["blot"].target == 2


def test_the_search_holds_one_batch_of_images_at_a_time():
    images, sizes = torch.full((30, 1, 16, 16), 0.5), []

    def ask(x):
        sizes.append(x.untyped_storage().nbytes() // images[0].nbytes)
        return x.flatten(1)[:, :3].log_softmax(1)

    Search(ask, ScatteringPatches((1, 16, 16)), images, ask(images), generator(0)).advance(Effort(500, 1))
    assert max(sizes) == BATCH_SIZE and images.eq(0.5).all()


@pytest.mark.parametrize(
    ("shape", "classes", "most"),
    [((3, 32, 32), 10, 97_000), ((3, 47, 90), 1000, 97_000), ((3, 64, 64), 1000, 99_500)],
)
def test_a_whole_scan_fits_the_documented_budget(shape, classes, most):
    probe = probe_of(shape, classes, for_shape(STAGES, shape))
    assert most - 3000 < replace(probe, images=probe.images.repeat(4, 1, 1, 1)).costs()[-1] <= most
