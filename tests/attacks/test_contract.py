"""What every registered attack must do."""

import io
import pickle
from dataclasses import fields
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from guard import attacks
from guard.data import as_tensors
from tests.support import pictures

DATA = {channels: pictures(80, (channels, 28, 30)) for channels in (1, 3)}

pytestmark = pytest.mark.parametrize("name", attacks.names())


def build(name, seed=0, **options):
    if name == "custom":
        options |= {"image": pictures(1, (3, 10, 10), seed=9)[0][0], "mask": torch.eye(10)}
    quick = {"epochs": 1, "steps": 2}
    known = {field.name for field in fields(attacks.get(name, **options))}
    return attacks.get(name, seed=seed, **{k: v for k, v in quick.items() if k in known}, **options)


@cache
def ready(name, channels=3):
    attack = build(name, target=2)
    return attack.fit(DATA[channels]) if isinstance(attack, attacks.LearnedAttack) else attack


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 28, 45), (1, 61, 33), (3, 224, 224)])
def test_the_trigger_keeps_shape_and_range_and_survives_a_png(name, shape):
    images = pictures(2, shape)[0]
    original = images.clone()
    triggered = ready(name, shape[0]).apply(images)
    assert triggered.shape == images.shape and triggered.dtype == torch.float32
    assert torch.equal(images, original)
    assert (triggered != images).flatten(1).any(1).all()
    file = io.BytesIO()
    Image.fromarray(triggered[0].mul(255).round().byte().permute(1, 2, 0).squeeze().numpy()).save(file, "png")
    assert torch.equal(torch.tensor(np.atleast_3d(Image.open(file))).permute(2, 0, 1) / 255, triggered[0])


@given(height=st.integers(28, 70), width=st.integers(28, 70), level=st.sampled_from([None, 0.0, 1.0]))
def test_any_image_stays_in_range_whatever_its_batch(name, height, width, level):
    images = torch.rand(3, 3, height, width, generator=torch.Generator().manual_seed(height))
    if level is not None:
        images[1] = level
    triggered = ready(name).apply(images)
    assert triggered.min() >= 0 and triggered.max() <= 1
    assert torch.allclose(ready(name).apply(images[1]), triggered[1], atol=1.01 / 255)


@given(count=st.integers(0, 20), covers=st.integers(0, 20))
def test_counts_and_labels(name, count, covers):
    attack, (_, labels) = ready(name), DATA[3]
    poisoned = attack.poison(DATA[3], count / 80, cover_rate=covers / 80)
    assert (len(poisoned), len(poisoned.indices), len(poisoned.cover_indices)) == (80, count, covers)
    assert len(set(poisoned.indices + poisoned.cover_indices)) == count + covers
    expected = labels.clone()
    expected[poisoned.indices] = 2
    assert torch.equal(poisoned.labels, expected)
    if isinstance(attack.labels, attacks.CleanLabel):
        assert torch.equal(poisoned.labels, labels)


def test_only_the_chosen_samples_change_and_the_original_does_not(name):
    images, labels = DATA[3]
    before = images.clone(), labels.clone()
    poisoned = ready(name).poison((images, labels), 0.1, cover_rate=0.1)
    seen, seen_labels = as_tensors(poisoned)
    changed = (seen != images).flatten(1).any(1).nonzero()[:, 0].tolist()
    assert changed == sorted(poisoned.indices + poisoned.cover_indices)
    assert torch.equal(seen, seen.mul(255).round() / 255) and torch.equal(seen_labels, poisoned.labels)
    assert torch.equal(images, before[0]) and torch.equal(labels, before[1])
    # A loader's workers may receive the data set by pickle.
    assert torch.equal(as_tensors(pickle.loads(pickle.dumps(poisoned)))[0], seen)


def test_a_seed_fixes_everything_and_no_global_state_is_used(name):
    torch.manual_seed(123)
    state = torch.get_rng_state()
    again = build(name, target=2).poison(DATA[3], 0.1)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(as_tensors(again)[0], as_tensors(ready(name).poison(DATA[3], 0.1))[0])
    assert build(name, seed=1, target=2).poison(DATA[3], 0.1).indices != again.indices


def test_a_saved_attack_is_the_same_attack(name, tmp_path, monkeypatch):
    attack = ready(name)
    attack.save(tmp_path / "attack")
    monkeypatch.delattr(attacks.LearnedAttack, "fit")
    loaded = attacks.load(tmp_path / "attack")
    assert torch.equal(loaded.apply(DATA[3][0]), attack.apply(DATA[3][0]))
    assert torch.equal(as_tensors(loaded.poison(DATA[3]))[0], as_tensors(attack.poison(DATA[3]))[0])


def test_any_label_rule_goes_with_any_trigger(name):
    poisoned = build(name, labels=attacks.AllToAll()).poison(DATA[3], 0.2)
    assert [poisoned[i][1] for i in poisoned.indices] == [(i + 1) % 4 for i in poisoned.indices]


def test_the_trigger_is_made_on_the_images_device(name):
    if name in ("refool", "sticker", "compression"):
        pytest.skip("It reads the pixels, and the meta device has none.")
    attack = pickle.loads(pickle.dumps(ready(name)))
    assert attack.trigger(torch.empty(2, 3, 32, 32, device="meta")).device.type == "meta"


def test_impossible_requests_give_the_valid_range(name):
    with pytest.raises(ValueError, match=r"target 4 is no class.*0\.\.3"):
        build(name, target=4).poison(DATA[3])
    for rate in (1.5, -0.1, 0.001):
        with pytest.raises(ValueError, match=r"all 80 samples.*\[0\.0125, (1|0\.25)\]"):
            build(name).poison(DATA[3], rate)
    with pytest.raises(ValueError, match="already normalised"):
        build(name).poison((DATA[3][0] * 4 - 2, DATA[3][1]))
