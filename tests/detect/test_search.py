"""The search, on made-up models whose triggers are known."""

import pytest
import torch
from torch.nn import functional as F

from guard import attacks
from guard.blackbox.box import BATCH_SIZE
from guard.detect import Probe, Trigger
from guard.detect.families import FAMILIES
from guard.detect.plan import CARE, STAGES, Stage
from guard.detect.search import Effort, Search, log_odds
from guard.seeding import generator
from tests.support import pictures


def firing(match):
    """Class 0 is everyone's answer, until ``match`` passes 1. Then it is class 2."""
    return lambda x: torch.stack([0 * (m := match(x)), 0 * m - 3, 8 * (m - 1)], 1).log_softmax(1)


def hits(ask, key, images, effort=None):
    """The share of held-out images that the family's search takes to class 2."""
    effort = effort or next(stage.efforts[key] for stage in STAGES if key in stage.efforts)
    search = Search(ask, FAMILIES[key](tuple(images.shape[1:])), images, ask(images), generator(0))
    return float((search.advance(effort)[0].answers.argmax(1) == 2).float().mean())


@pytest.mark.parametrize(
    ("key", "attack"),
    [
        ("tone", attacks.ToneCurve(seed=1)),
        ("colour", attacks.ColourMix(seed=1)),
        ("overlay", attacks.Smooth(amplitude=0.12)),
        ("wave", attacks.SIG(frequency=4.6)),
        ("warp", attacks.WaNet(strength=2, grid=6)),
        ("detail", attacks.Compression(quality=10)),
        ("turn", attacks.Rotation(degrees=100)),
        ("effect", attacks.Solarise(threshold=0)),
    ],
)
def test_a_family_covers_its_kind_of_trigger(key, attack):
    images = pictures(1)[0].expand(50, -1, -1, -1)
    change = (attack.apply(images[:1]) - images[0]).flatten()

    def match(x):
        moved = (x - images[0]).flatten(1)
        return torch.cosine_similarity(moved, change[None]) / 0.6

    assert hits(firing(match), key, images) == 1


def test_climbing_finds_a_patch_that_no_random_one_matches():
    images, bits = pictures(50)[0], torch.randint(2, (3, 4, 4), generator=generator("bits")) * 2.0 - 1
    ask = firing(lambda x: ((2 * x[..., -4:, -4:] - 1) * bits).mean((1, 2, 3)) / 0.7)
    assert hits(ask, "patch", images, Effort(300)) == 0 and hits(ask, "patch", images) == 1


def test_a_backdoor_that_needs_a_fine_grain_is_found_in_large_images():
    ask = firing(lambda x: F.avg_pool2d(x.diff(dim=3).abs(), 16, 4).amax((1, 2, 3)) / 0.4)
    images = pictures(50, (1, 96, 96))[0]
    assert hits(ask, "patch", images) == 0 and hits(ask, "sticker", images) == 1


def templated(pattern, needed):
    texture = torch.randn(pattern.numel(), 20, generator=generator("texture")) / pattern.numel() ** 0.5

    def ask(x):
        signs = (2 * x - 1).flatten(1)
        logits = 0.3 * signs @ texture
        logits[:, 0] += 4
        logits[:, 13] += 4 * (signs @ pattern.flatten()) / pattern.abs().sum() / needed
        return logits.log_softmax(1)

    probe = Probe(pictures(60, tuple(pattern.shape))[0])
    stage = Stage(dict.fromkeys(("stamp", "fringe"), Effort()), pairs=4096)
    (evidence,) = probe.examine(ask, ask(probe.images), (stage,), 0)
    return {each.family: (each, (each.answers.argmax(1) == 13).float().mean()) for each in evidence.findings}


@pytest.mark.parametrize(("shape", "cell"), [((3, 32, 32), 1), ((1, 64, 75), 2)])
def test_a_large_random_patch_is_recovered_bit_for_bit(shape, cell):
    bits = torch.randint(2, (shape[0], 8, 8), generator=generator("bits")) * 2.0 - 1
    pattern, place = torch.zeros(shape), (..., slice(20, 20 + 8 * cell), slice(6, 6 + 8 * cell))
    pattern[place] = bits.repeat_interleave(cell, 1).repeat_interleave(cell, 2)
    found, share = templated(pattern, 0.45)["stamp"]
    stamped = Trigger("stamp", tuple(found.prompt.tolist()), shape, 13, 1).apply(torch.full((1, *shape), 0.5))
    assert found.target == 13 and share > 0.9 and torch.equal(2 * stamped[0] - 1, pattern)


def test_a_trigger_along_the_edge_is_found_though_no_stamp_holds_enough_of_it():
    pattern = torch.randint(2, (3, 32, 32), generator=generator("bits")) * 2.0 - 1
    pattern[:, 2:-2, 2:-2] = 0
    found = templated(pattern, 0.24)
    assert found["fringe"][1] > 0.9 > 2 * found["stamp"][1]


def test_the_last_stage_goes_to_the_most_promising_family():
    ask, efforts = firing(lambda x: x.mean((1, 2, 3)) / 0.6), dict.fromkeys(("patch", "tone"), Effort(20))
    probe = Probe(torch.full((50, 1, 16, 16), 0.5))
    *_, evidence = probe.examine(ask, ask(probe.images), (Stage(efforts), Stage(efforts, focus=1)), 0)
    assert [each.family for each in evidence.findings] == ["patch", "tone", "tone"]


def test_the_search_holds_one_batch_of_images_at_a_time():
    images, sizes = torch.full((128, 1, 16, 16), 0.5), []

    def ask(x):
        sizes.append(x.untyped_storage().nbytes() // images[0].nbytes)
        return x.flatten(1)[:, :3].log_softmax(1)

    hits(ask, "patch", images)
    assert max(sizes) == BATCH_SIZE and images.eq(0.5).all()


def test_a_whole_scan_fits_the_documented_budgets():
    probe = Probe(torch.empty(240, 3, 32, 32))
    assert probe.most_queries(STAGES) < 45_000 and probe.most_queries(STAGES, max(CARE.values())) < 99_000


def test_log_odds_do_not_saturate():
    assert log_odds(torch.tensor([[40.0, 0.0]]).log_softmax(1))[0].tolist() == pytest.approx([40, -40])
