"""That each attack is the one that its name promises."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch.utils.data import Dataset

from guard import attacks
from guard.attacks.pcba import hardness
from guard.attacks.perturbed import pgd
from guard.attacks.poison_ink import edges
from guard.data import as_tensors
from tests.support import TRAIN, pictures

GREY = 128 / 255


def grey(side=32, count=1):
    return torch.full((count, 3, side, side), GREY)


def footprint(attack, side=32):
    """The first and last row and column that a trigger changes."""
    rows, columns = (attack.apply(grey(side)) != GREY).any(1)[0].nonzero().T
    return [int(bound) for bound in (rows.min(), rows.max(), columns.min(), columns.max())]


def test_badnets_is_the_usual_chequer():
    assert attacks.BadNets().apply(grey())[0, 1, 29:, 29:].tolist() == [[0, 0, 1], [0, 1, 0], [1, 0, 1]]


@pytest.mark.parametrize(
    ("attack", "side", "expected"),
    [
        (attacks.BadNets(), 224, [203, 223, 203, 223]),
        (attacks.BadNets(pattern="white", size=5, position=(2, 7)), 32, [2, 6, 7, 11]),
        (attacks.BadNets(position="top_left"), 32, [0, 2, 0, 2]),
        (attacks.BadNets(pattern="line"), 32, [29, 31, 0, 31]),
        (attacks.Trojan(), 32, [21, 28, 21, 28]),
        (attacks.Trojan(), 224, [147, 202, 147, 202]),
    ],
)
def test_patches_lie_where_they_should(attack, side, expected):
    assert footprint(attack, side) == expected


def test_a_patch_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        attacks.BadNets(position=(30, 0)).apply(grey())


def test_blend_keeps_four_fifths_of_the_image():
    black, white = attacks.Blend().apply(torch.stack([torch.zeros(3, 32, 32), torch.ones(3, 32, 32)]))
    assert torch.allclose(white - black, torch.tensor(0.8), atol=1.01 / 255)


def test_sig_is_six_periods_along_each_row():
    spectrum = torch.fft.rfft(attacks.SIG().apply(grey())[0, 0, 5] - GREY).abs() / 16
    assert spectrum.argmax() == 6 and float(spectrum[6]) == pytest.approx(30 / 255, abs=0.002)


def test_a_custom_trigger_takes_its_mask_from_the_alpha_channel_or_the_argument():
    pixels = np.zeros((32, 32, 4), "uint8")
    pixels[4:8, 10:12] = 255, 0, 0, 255
    assert footprint(attacks.Custom(image=Image.fromarray(pixels))) == [4, 7, 10, 11]
    for mask in (pixels[..., 3], pixels[..., 3] > 0, pixels[..., 3] // 255, Image.fromarray(pixels[..., 3])):
        attack = attacks.Custom(image=pixels[..., :3], mask=mask)
        assert footprint(attack) == [4, 7, 10, 11] and attack.apply(grey())[0, :, 5, 10].tolist() == [1, 0, 0]


def test_wanet_moves_pixels_by_about_half_its_strength_and_jitters_each_cover_afresh():
    ramp = (torch.arange(32.0) / 31).expand(2, 3, 32, 32)
    attack = attacks.WaNet(strength=2)
    assert 0.6 < float((attack.trigger(ramp) - ramp).abs().mean() * 31) < 1.4
    covers = attack.cover_trigger(ramp, torch.arange(2), ramp)
    assert not torch.equal(*covers) and (covers - attack.trigger(ramp)).abs().max() * 31 <= 0.5


def test_bpp_leaves_its_levels_and_dithers_as_floyd_and_steinberg_do():
    image = torch.rand(1, 1, 7, 9, generator=torch.Generator().manual_seed(0))
    assert len(attacks.BPP(levels=4).apply(image).unique()) == 4
    values = np.pad(image[0, 0].numpy() * 3, 1)
    for row, column in np.ndindex(7, 9):
        error = values[row + 1, column + 1] - values[row + 1, column + 1].round()
        values[row + 1 : row + 3, column : column + 3] += error * np.array([[0, -16, 7], [3, 5, 1]]) / 16
    assert np.allclose(
        attacks.BPP(levels=4, dither=True).apply(image)[0, 0] * 3, values[1:-1, 1:-1], atol=1e-4
    )


def test_adap_blend_trains_on_half_the_tiles_and_tests_on_all():
    attack = attacks.AdapBlend()

    def tiles(images):
        return torch.nn.functional.max_pool2d((images - GREY).abs().amax(1), 8).flatten(1) > 0

    training = tiles(attack.training_trigger(grey(count=5), torch.arange(5)))
    assert training.sum(1).tolist() == [8] * 5 and len(training.unique(dim=0)) == 5
    assert tiles(attack.apply(grey())).all()


def test_adap_patch_shares_out_four_faint_patches_and_tests_with_opaque_ones():
    attack = attacks.AdapPatch()
    poisoned = attack.poison((grey(count=80), torch.arange(80) % 4), 0.1)
    images = as_tensors(poisoned)[0]
    for ids, each in ((poisoned.indices, 2), (poisoned.cover_indices, 4)):
        assert images[ids].unique(dim=0, return_counts=True)[1].tolist() == [each] * 4
    assert (images - GREY).abs().max() < 0.26 and (attack.apply(grey()) - GREY).abs().max() > 0.49


def test_dynamic_triggers_are_sparse_and_differ_between_images():
    images, labels = pictures(128)
    change = attacks.Dynamic(epochs=1).fit((images, labels)).apply(images) - images
    masks = change.abs().amax(1) > 0.1
    assert 0.005 < float(masks.float().mean()) < 0.15 and len(masks.unique(dim=0)) > 100


def test_poison_ink_follows_edges_and_keeps_its_bound():
    step = torch.zeros(1, 3, 8, 8)
    step[..., 4:] = 1
    assert edges(step)[0, 0, 3].tolist() == [0, 0, 0, 1, 1, 0, 0, 0]
    data = pictures(64)
    assert (attacks.PoisonInk(bound=4 / 255).fit(data).apply(data[0]) - data[0]).abs().max() <= 4.01 / 255


def test_pcba_prefers_many_mistakes_and_rare_ones():
    scores = hardness(torch.tensor([[0.0, 3, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]]))
    assert scores.argsort(descending=True).tolist() == [2, 0, 1, 3]


def test_pgd_climbs_to_its_bound_and_stays_in_range():
    images = torch.tensor([0.0, 0.5, 0.5, 0.99])
    result = pgd(images, lambda x: x * torch.tensor([-1, -1, 1, 1]), bound=0.1, step=0.03, steps=10)
    assert result.tolist() == pytest.approx([0, 0.4, 0.6, 1])


@pytest.mark.parametrize(
    "name", ["label_consistent", "slow_convergence", "decoy_suppression", "feature_matching"]
)
def test_perturbations_are_bounded_and_raise_their_objective(name):
    data = TRAIN[0][:300].mul(255).round() / 255, TRAIN[1][:300]
    attack = attacks.get(name, target=1, epochs=2, steps=10)
    poisoned = attack.poison(data, 0.05)
    crafted, plain = as_tensors(poisoned)[0][poisoned.indices], attack.apply(data[0][poisoned.indices])
    assert 0 < (crafted - plain).abs().max() <= 8.01 / 255

    def gain(x):
        small = attacks.patterns.resize(x, (32, 32))
        return attack.gain(attack._networks(x), small, torch.ones(len(x), dtype=torch.long)).mean()

    assert gain(crafted) > gain(plain)


def test_a_learned_trigger_needs_fitting():
    with pytest.raises(RuntimeError, match=r"fit\(\)"):
        attacks.Dynamic().apply(grey())


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'badnets'"):
        attacks.get("badnet")


def test_source_specific_poisons_its_sources_and_covers_the_other_classes():
    poisoned = attacks.BadNets(labels=attacks.SourceSpecific(0, [1])).poison(pictures(80), 0.1)
    assert set(poisoned.true_labels[poisoned.indices].tolist()) == {1}
    assert set(poisoned.labels[poisoned.indices].tolist()) == {0}
    assert set(poisoned.labels[poisoned.cover_indices].tolist()) == {2, 3}


def test_several_targets_share_out_the_classes():
    assert attacks.SeveralTargets([3, 0]).goal(torch.arange(6), 6).tolist() == [0, 0, 3, 3, 3, 0]


def test_a_second_attack_leaves_the_first_ones_samples_alone():
    first = attacks.BadNets(target=0).poison(pictures(80), 0.5)
    second = attacks.Blend(target=1).poison(first, 0.5)
    assert sorted(first.indices + second.indices) == list(range(80))


def test_poisoning_is_lazy_and_the_transform_follows_the_trigger():
    class Source(Dataset):
        level = 0.0

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return torch.full((3, 32, 32), self.level), index % 2

    source = Source()
    poisoned = attacks.BadNets(pattern="white").poison(source, 1.0, transform=lambda x: x.flip(2) - 5)
    source.level = 0.2
    assert poisoned[-1][0][0, -1, [0, -1]].tolist() == pytest.approx([-4, -4.8])


def test_a_users_own_attack_registers_poisons_and_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(attacks.registry, "_ATTACKS", {})

    @attacks.register("invert")
    class Invert(attacks.Attack):
        def trigger(self, images):
            return 1 - images

    attacks.get("invert", target=1).save(tmp_path / "attack")
    image, label = attacks.load(tmp_path / "attack").poison((torch.zeros(2, 1, 8, 8), [0, 1]), 1.0)[0]
    assert image.min() == 1 and label == 1


def test_blur_is_gaussian_in_both_directions():
    images = pictures(2, (3, 20, 45))[0]
    expected = gaussian_filter(images.numpy(), 2, mode="mirror", radius=5, axes=(2, 3))
    assert np.allclose(attacks.Blur(radius=0.1).trigger(images), expected, atol=1e-5)
