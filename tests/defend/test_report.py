"""A report stands by itself: it is saved, loaded, and trained from."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler
from torchvision import datasets, transforms

import guard
from guard.data import ArrayDataset, as_feed, as_tensors, survey
from guard.training.ranks import ALONE
from guard.trap import Finding, Report
from guard.trap.held_out import audit_held_out
from guard.trap.identity import Identity
from tests.support import TEST, few, same_weights, tiny_network

NORMALISE = transforms.Normalize([0.3], [0.3])
AUGMENT = transforms.Compose([transforms.RandomCrop(16, padding=1), NORMALISE])
IMAGES, LABELS = few(40)
IMAGES = IMAGES.mul(255).round().div(255)


@pytest.fixture(scope="module")
def loaded(poisoned, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.guard"
    guard.audit(poisoned, verbose=0).save(path)
    return guard.load(path)


@pytest.fixture
def no_search(monkeypatch):
    monkeypatch.delattr(guard.Defend, "_audit")


def test_the_audit_is_fits_search_and_survives_saving(loaded, defended, poisoned):
    assert str(loaded) == str(defended.report) and np.array_equal(loaded.scores, defended.report.scores)
    assert loaded.suspects == defended.report.suspects and set(poisoned.indices) <= set(loaded.suspects)
    assert sorted(loaded.keep + loaded.suspects) == list(range(len(poisoned)))
    assert set(loaded.status[loaded.keep]) == {"fit"} and set(loaded.status[loaded.suspects]) == {"poisoned"}


def test_a_loaded_report_gives_the_same_weights_and_the_same_honest_validation(loaded, poisoned, attack):
    validation = attack.poison(TEST, 0.3)
    alone, given = (
        guard.Defend(tiny_network()).fit(
            poisoned, report=report, epochs=3, validation_data=validation, verbose=0
        )
        for report in (None, loaded)
    )
    assert same_weights(alone, given) and alone.history.history == given.history.history
    honest = Subset(validation, sorted(set(range(len(validation))) - set(validation.indices)))
    reported = given.history.history["val_accuracy"][-1]
    assert reported == pytest.approx(given.evaluate(honest).accuracy, abs=0.01)
    assert reported > given.evaluate(validation).accuracy + 0.1


def test_a_report_serves_a_loader_that_augments_and_normalises(loaded, poisoned, attack, no_search):
    def faint(image):
        return image / 50 + 3

    validation, seen = attack.poison(TEST, 0.3), []

    class Watching(guard.Defend):
        def _train(self, setting, plan, optimizer, batches, trusted, *rest):
            seen.extend(trusted.ids.tolist())

    loader = DataLoader(ArrayDataset(*as_tensors(poisoned), transforms.Compose([AUGMENT, faint])), 50)
    held_out = ArrayDataset(*as_tensors(validation), transforms.Compose([NORMALISE, faint]))
    Watching(tiny_network()).fit(loader, report=loaded, validation_data=held_out, verbose=0)
    assert not set(seen) & set(validation.indices) and len(seen) > 0.95 * (597 - len(validation.indices))


def test_fit_refuses_a_report_of_other_data(loaded, poisoned, no_search):
    images, labels = as_tensors(poisoned)
    images[77, 0, 5, 5] = 1 - images[77, 0, 5, 5]
    with pytest.raises(ValueError, match=r"not of this data: the pixels of 1 .* sample 77"):
        guard.Defend(tiny_network()).fit((images, labels), report=loaded, verbose=0)
    with pytest.raises(TypeError, match=r"guard\.load"):
        guard.Defend(tiny_network()).fit(poisoned, report="report.guard")


class Own(Dataset):
    """Calls its transform as Albumentations wants it."""

    def __init__(self, images):
        self.images, self.transform = images, lambda image: {"image": AUGMENT(image)}

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return self.transform(image=self.images[index])["image"], LABELS[index]


class Hidden(Own):
    def __getitem__(self, index):
        return AUGMENT(self.images[index]), LABELS[index]


class Unrepeatable(Own):
    def __getitem__(self, index):
        return self.images[index] + np.random.default_rng().random(), LABELS[index]


def blank_report(data):
    """The report of a search that found nothing."""
    found = survey(feed := as_feed(data))
    scores = np.where(found.labels < 0, np.nan, 0).astype(np.float32)
    return Report(scores, found.labels.numpy(), identity=Identity.of(feed, found, ALONE))


def mismatch(searched, given):
    other = blank_report(given)
    return blank_report(searched).mismatch(torch.from_numpy(other.labels), other.identity)


PLAIN, ALTERED = (IMAGES, LABELS), IMAGES.index_add(0, torch.tensor([9]), torch.full((1, 1, 16, 16), 1e-4))
HALF = DataLoader(ArrayDataset(*PLAIN), 8, sampler=SubsetRandomSampler(range(20)))
PAIRS = {
    "bytes and floats": (PLAIN, (IMAGES.mul(255).round().byte().permute(0, 2, 3, 1).numpy(), LABELS), ""),
    "an augmented subset": (PLAIN, Subset(ArrayDataset(*PLAIN, AUGMENT), range(40)), ""),
    "a transform of one's own": (PLAIN, Own(IMAGES), ""),
    "hidden augmentation, twice": (Hidden(IMAGES), DataLoader(Hidden(IMAGES), 7, shuffle=True), ""),
    "fewer samples drawn": (PLAIN, HALF, ""),
    "more samples drawn": (HALF, PLAIN, "sample 20 was not searched"),
    "a faint change": (PLAIN, Own(ALTERED), "starting with sample 9"),
    "a change under hidden augmentation": (Hidden(IMAGES), Hidden(ALTERED), "starting with sample 9"),
    "another order": (PLAIN, (IMAGES.flip(0), LABELS.flip(0)), "order differs"),
    "another size": (PLAIN, (IMAGES[1:], LABELS[1:]), "of 40 samples"),
    "unrepeatable": (Unrepeatable(IMAGES), Unrepeatable(IMAGES), "cannot be recognised"),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_data_is_recognised_by_its_stored_pixels(pair):
    searched, given, cause = PAIRS[pair]
    found = mismatch(searched, given)
    assert cause in found and bool(found) == bool(cause)


def test_files_are_recognised_through_torchvisions_loader(tmp_path):
    for index in range(6):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (20, 20), (index * 40, 0, 0)).save(tmp_path / "ab"[index % 2] / f"{index}.png")
    augment = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    report, folder = blank_report(tmp_path), datasets.ImageFolder(tmp_path, augment)
    assert not mismatch(tmp_path, folder)
    Image.new("RGB", (20, 20), (81, 0, 0)).save(tmp_path / "a" / "2.png")
    assert "sample 1" in report.mismatch(torch.from_numpy(report.labels), blank_report(folder).identity)


@pytest.mark.parametrize("kept", [True, False])
def test_doubtful_samples_teach_the_model_only_if_they_are_kept(kept, no_search):
    # A linear model's weights for the last pixel can only come from the one image in which it is lit.
    images = IMAGES.clone()
    images[:, 0, -1, -1], images[3, 0, -1, -1] = 0, 1
    doubt = Finding([int(LABELS[3])], np.array([3]), "doubtful", "unconfirmed", kept)
    report = replace(blank_report((images, LABELS)), findings=[doubt])
    assert report.outcome == "inconclusive" and report.status[3] == "doubtful" and (3 in report.keep) == kept
    backbone = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 10))
    before = backbone[1].weight[:, -1].clone()
    model = guard.Defend(backbone).compile(lambda weights: torch.optim.SGD(weights, 0.1))
    with pytest.warns(UserWarning, match="is kept for training" if kept else "is left out of training"):
        model.fit((images, LABELS), report=report, epochs=1, verbose=0)
    assert torch.allclose(backbone[1].weight[:, -1], before, atol=1e-6) != kept


def test_a_trigger_that_only_held_out_data_has_is_found(attack):
    held_out = attack.poison(TEST, 0.15)
    report = audit_held_out(held_out, blank_report(PLAIN), verbose=0)
    assert report.targets == [7] and set(held_out.indices) <= set(report.suspects)


def test_a_reason_makes_a_report_inconclusive_and_is_saved_with_its_notes(tmp_path):
    replace(blank_report(PLAIN), reason="too few.", notes=["No colour."]).save(tmp_path / "r")
    report = guard.load(tmp_path / "r")
    assert report.outcome == "inconclusive" and str(report) == "Inconclusive: too few.\nNo colour."
