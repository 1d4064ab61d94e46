import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from guard.data import ArrayDataset, as_feed, as_tensors, crop_flip, read, survey
from guard.data.pinning import Pin, private_generators

PIXELS = np.random.default_rng(0).integers(0, 256, (13, 8, 6, 3), dtype=np.uint8)
LABELS = np.arange(13) % 3
IMAGES = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
DATASET = TensorDataset(IMAGES, torch.from_numpy(LABELS))

FORMS = {
    "channels last": (PIXELS, LABELS),
    "float64, with a column of labels": (IMAGES.double().numpy(), LABELS[:, None]),
    "one-hot": (IMAGES, np.eye(3)[LABELS]),
    "list of labels": (IMAGES, LABELS.tolist()),
    "data set": DATASET,
    "PIL images": [(Image.fromarray(x), int(y)) for x, y in zip(PIXELS, LABELS, strict=True)],
    "dict samples": DataLoader([{"image": x, "label": y} for x, y in DATASET], batch_size=4),
    "workers": DataLoader(DATASET, batch_size=4, num_workers=1),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tensors(form):
    for data in (FORMS[form], as_feed(FORMS[form])):
        images, labels = as_tensors(data)
        assert torch.equal(images, IMAGES) and labels.tolist() == LABELS.tolist()


def test_an_npz_gives_the_part_asked_for(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=PIXELS, y_train=LABELS, x_test=PIXELS[:2], y_test=LABELS[:2])
    assert torch.equal(as_tensors(tmp_path / "d.npz")[0], IMAGES)
    assert torch.equal(as_tensors(str(tmp_path / "d.npz"), "test")[0], IMAGES[:2])


@pytest.mark.parametrize(
    ("options", "reachable"),
    [
        ({"shuffle": True}, range(9)),
        ({"shuffle": True, "drop_last": True}, range(9)),
        ({"sampler": SubsetRandomSampler([1, 4, 5, 7])}, [1, 4, 5, 7]),
        ({"sampler": WeightedRandomSampler([0, 1, 1, 0, 0, 0, 0, 0, 3], 12)}, [1, 2, 8]),
    ],
)
def test_indices_refer_to_the_loaders_own_data_set(options, reachable):
    subset = Subset(DATASET, range(4, 13))
    feed = as_feed(DataLoader(subset, batch_size=4, **options))
    assert feed.ids.tolist() == list(reachable)
    for batch in feed:
        assert len(batch.x) > 1 and set(batch.ids.tolist()) <= set(reachable)
        assert torch.equal(batch.x, IMAGES[batch.ids + 4])


def test_mixed_labels_are_refused_by_name():
    def mix_up(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x, 0.7 * torch.eye(3)[y] + 0.3 * torch.eye(3)[y.roll(1)]

    def two_labels(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x, y, y.roll(1), 0.7

    for collate in (mix_up, two_labels):
        with pytest.raises(ValueError, match="MixUp"):
            survey(as_feed(DataLoader(DATASET, batch_size=13, collate_fn=collate)))


def test_crop_flip_only_shifts_and_mirrors():
    images = IMAGES[:1].expand(200, -1, -1, -1)
    padded = torch.nn.functional.pad(IMAGES[0], [1] * 4)
    crops = [padded[:, i : i + 8, j : j + 6] for i in range(3) for j in range(3)]
    expected = torch.stack(crops + [crop.flip(2) for crop in crops])
    torch.manual_seed(0)
    assert torch.equal(crop_flip(images, 1).unique(dim=0), expected.unique(dim=0))


class Jitter:
    """Draws from every global generator, and from one of each kind that it keeps to itself."""

    def __init__(self):
        self.own = [torch.Generator(), random.Random(), np.random.RandomState(), np.random.default_rng()]

    def __call__(self, image):
        shared = torch.rand(()) + random.random() + np.random.rand()
        return image + shared + torch.rand((), generator=self.own[0]) + sum(g.random() for g in self.own[1:])


def test_a_pinned_feed_augments_all_samples_alike_and_disturbs_no_generator():
    jitter = Jitter()
    feed = as_feed(ArrayDataset(torch.zeros(6, 1, 2, 2), LABELS[:6], lambda image: jitter(image)))
    before = random.getstate(), jitter.own[1].getstate()
    assert len(as_tensors(replace(feed, pin=Pin(3, private_generators(feed.dataset))))[0].unique()) == 1
    assert before == (random.getstate(), jitter.own[1].getstate())
    assert len(as_tensors(feed)[0].unique()) == 6


@pytest.mark.parametrize("kind", [np.uint8, np.float32])
def test_a_read_only_memory_map_is_neither_copied_nor_written(tmp_path, kind):
    np.save(tmp_path / "x.npy", PIXELS if kind is np.uint8 else IMAGES.numpy())
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")[::2]
    data = ArrayDataset(mapped, LABELS[::2], lambda image: image.mul_(2))
    assert data.images.data_ptr() == as_feed(mapped).dataset.tensors[0].data_ptr() == mapped.ctypes.data
    assert torch.equal(as_tensors(data)[0], 2 * IMAGES[::2])


def test_a_huge_label_is_refused(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=PIXELS[:2], y_train=[0, 500_000_000])
    for data in (tmp_path / "d.npz", (PIXELS[:2], [0, 5e8]), [(IMAGES[0], 500_000_000)]):
        with pytest.raises(ValueError, match="500,000,000, but the limit is 100,000 classes"):
            as_tensors(data)


def test_names_that_are_the_labels_themselves_set_their_outputs(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=PIXELS, y_train=LABELS)
    assert read(tmp_path / "d.npz", class_names=["background", "0", "1", "2"]).labels.tolist() == list(
        LABELS + 1
    )
    assert read(tmp_path / "d.npz", class_names=["a", "b", "c"]).labels.tolist() == list(LABELS)


class Noisy:
    """Each image holds the id of the process that read it, and a random number."""

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([[[os.getpid(), torch.rand(()) + random.random() + np.random.rand()]]]), 0


def test_persistent_workers_serve_every_pass_and_each_pass_follows_its_seed():
    def one_pass(feed, seed):
        torch.manual_seed(seed)
        return torch.cat([batch.x for batch in feed]).view(-1, 2).T

    feed = as_feed(DataLoader(Noisy(), batch_size=2, num_workers=1, persistent_workers=True))
    first = one_pass(feed, 0)
    next(iter(feed))
    second, pinned, again = one_pass(feed, 1), one_pass(replace(feed, pin=Pin(3)), 2), one_pass(feed, 0)
    (worker,) = torch.cat([each[0] for each in (first, second, pinned, again)]).unique()
    assert worker != os.getpid() and torch.equal(first, again) and len(pinned[1].unique()) == 1
    assert len(torch.cat([first[1], second[1]]).unique()) == 12
    assert all(torch.equal(a.ids, b.ids) for a, b in zip(feed, feed, strict=True))
