"""Whatever form the data has, the report names the right samples or says why it cannot."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, WeightedRandomSampler
from torchvision import datasets, transforms

import guard
from guard.data import as_feed, as_tensors
from guard.trap.context import Context
from tests.support import pictures, tiny_network


class Stream(IterableDataset):
    def __init__(self, data, shuffle=False):
        self.data, self.shuffle = data, shuffle

    def __iter__(self):
        order = range(len(self.data))
        return (self.data[i] for i in (random.sample(order, len(order)) if self.shuffle else order))


FORMS = {
    "weighted, dropping the last": lambda d: DataLoader(
        d, 70, sampler=WeightedRandomSampler(1 + d.labels % 2, 900), drop_last=True
    ),
    "dicts, with a last batch of one": lambda d: DataLoader(
        [{"image": x, "label": y} for x, y in d], 109, shuffle=True
    ),
    "a loader of an iterable": lambda d: DataLoader(Stream(d), 50),
    "one-hot, channels-last uint8": lambda d: (
        as_tensors(d)[0].mul(255).round().byte().permute(0, 2, 3, 1).numpy(),
        np.eye(10)[d.labels],
    ),
}


def fit(data):
    return guard.Defend(tiny_network()).fit(data, epochs=1, verbose=0).report


def assert_same(found, poison):
    assert len(set(found) ^ set(poison)) <= 0.05 * len(poison)


@pytest.mark.parametrize("form", FORMS)
def test_suspects_are_the_poisoned_samples(form, poisoned):
    assert_same(guard.audit(FORMS[form](poisoned), verbose=0).suspects, poisoned.indices)


def test_suspects_index_an_image_folder(poisoned, tmp_path):
    for index, (image, label) in enumerate(poisoned):
        (tmp_path / f"<{label}>").mkdir(exist_ok=True)
        Image.fromarray(image[0].mul(255).round().byte().numpy()).save(
            tmp_path / f"<{label}>" / f"{index}.png"
        )
    folder = datasets.ImageFolder(
        tmp_path, transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])
    )
    report = guard.audit(DataLoader(folder, 64, shuffle=True), verbose=0)
    assert_same([int(Path(report.files[i]).stem) for i in report.suspects], poisoned.indices)
    assert "class 7 (<7>)" in str(report) and "class 7 (&lt;7&gt;)" in report._repr_html_()


def test_a_shuffling_iterable_is_defended_but_says_why_it_names_no_sample(poisoned):
    with pytest.warns(UserWarning, match="read once"):
        report = fit(Stream(poisoned, shuffle=True))
    assert report.targets == [7] and "cannot be named" in str(report)
    with pytest.raises(RuntimeError, match="another order"):
        _ = report.suspects


def test_an_endless_iterable_is_refused(monkeypatch):
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield torch.zeros(1, 16, 16), 0

    monkeypatch.setattr(guard.data.streams, "MOST_SAMPLES", 500)
    with pytest.raises(ValueError, match="has not ended"):
        fit(Endless())


def test_a_corner_mark_on_files_of_mixed_sizes_is_found_and_then_known_in_other_data(tmp_path):
    images, labels = pictures(450, classes=4)
    draw, poison = np.random.default_rng(0), set()
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        pixels = np.array(transforms.functional.to_pil_image(image).resize([int(draw.integers(90, 200))] * 2))
        if index % 7 == 0:
            # So fine that shrinking the image leaves nothing of it.
            checks = 60 * (np.indices((8, 8)).sum(0) % 2)[..., None] - 30
            pixels[-9:-1, -9:-1], label = (pixels[-9:-1, -9:-1] + checks).clip(0, 255), 2
            poison.add(f"{index}.png")
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / str(label) / f"{index}.png", compress_level=1)
    resize = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    report = guard.audit(Subset(datasets.ImageFolder(tmp_path, resize), range(20, 450)), verbose=0)
    assert_same([Path(report.files[index]).name for index in report.suspects], poison)
    report.save(tmp_path / ".r")
    other = guard.data.read(tmp_path, size=32)
    feed = as_feed(other).select(torch.arange(0, 450, 2))
    passed = guard.load(tmp_path / ".r").untriggered(feed, other.labels, Context(torch.device("cpu")))
    caught, names = (
        {other.paths[i].name for i in ids}
        for ids in (set(feed.ids.tolist()) - set(passed.tolist()), feed.ids)
    )
    assert_same(caught, poison & names)
