import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_pil_image

import guard
from guard import storage
from guard.blackbox import BlackBox
from guard.data.unlabelled import some_images
from guard.detect import border
from guard.detect.forest import Forest
from tests.support import TEST, TRAIN, few, pictures


def test_a_backdoored_model_is_flagged_from_queries_alone_with_no_fit_and_no_labels(plain, tmp_path):
    sent = []

    def query_fn(images):
        assert images.dtype == torch.float32 and images.shape[1:] == (1, 16, 16)
        assert not images.requires_grad and images.min() >= 0 and images.max() <= 1
        sent.append(len(images))
        return plain(images).softmax(1).numpy()

    verdict = guard.Detect().scan(query_fn, images=TEST[0][:50].mul(255).byte().numpy(), verbose=0)
    assert verdict.backdoored and not verdict.inconclusive and verdict.target == 7
    assert verdict.p_value <= 0.05 and verdict.score > verdict.threshold
    assert verdict.queries == sum(sent) < 10_000
    assert [(each.before[0] != 7, each.after[0]) for each in verdict.examples] == [(True, 7)] * 6
    verdict.trigger.save(tmp_path / "trigger")
    assert guard.load(tmp_path / "trigger") == verdict.trigger
    assert guard.evaluate(plain, TEST, attack=verdict.trigger.as_attack()).attack_success > 0.8
    others = TRAIN[0][TRAIN[1] != 7]
    fooled = float((plain(verdict.trigger.apply(others)).argmax(1) == 7).float().mean())
    assert fooled > 0.8 and fooled == pytest.approx(verdict.trigger.success, abs=0.1)


def test_a_defended_model_passes_and_a_saved_detector_agrees(detector, defended, tmp_path):
    verdict = detector.scan(defended, verbose=0)
    assert not verdict.backdoored and not verdict.inconclusive and verdict.target is None
    assert str(verdict).startswith("No backdoor found") and "small patches" in str(verdict)
    detector.save(tmp_path / "detector")
    assert guard.Detect(tmp_path / "detector").scan(defended, verbose=0) == verdict
    with pytest.raises(TypeError, match="three outcomes"):
        bool(verdict)


@pytest.mark.parametrize(
    "damage",
    [
        lambda fields, tensors: fields["refinements"].pop("top"),
        lambda fields, tensors: tensors.update(images=torch.zeros(0, 3, 10**6, 10**6)),
        lambda fields, tensors: fields.update(refinements=None),
        lambda fields, tensors: fields["stages"].append({}),
    ],
)
def test_a_damaged_detector_is_refused_as_it_opens(detector, tmp_path, damage):
    detector.save(tmp_path / "d")
    fields, tensors = storage.load(tmp_path / "d", "detector")
    damage(fields, tensors)
    storage.save(tmp_path / "d", "detector", fields, tensors)
    with pytest.raises(ValueError, match="damaged detector"):
        guard.Detect(tmp_path / "d")


def test_a_wrong_shape_is_refused_at_the_first_query(detector):
    calls = []
    with pytest.raises(ValueError, match="returned shape"):
        detector.scan(lambda x: calls.append(x) or torch.rand(len(x), 3), verbose=0)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((TEST[0] * 4 - 2, TEST[1]), "already normalised"),
        ((TEST[0] * 255, TEST[1]), "0-255"),
        ((TEST[0] / 0, TEST[1]), "NaN"),
        ((TEST[0], TEST[1] * 0), "only one class"),
        (few(30), "at least 100"),
        (few(0), "empty"),
    ],
)
def test_bad_clean_data_is_refused(data, cause):
    with pytest.raises(ValueError, match=cause):
        guard.Detect().fit(data)


def test_scanning_needs_images_or_a_fitted_detector(plain):
    with pytest.raises(RuntimeError, match=r"images=.*fit\(\)"):
        guard.Detect().scan(plain)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"images": TEST[0][:49]}, "at least 50"),
        ({"images": TEST[0] * 255}, "0-255"),
        ({"images": TEST[0][TEST[1] == 3].repeat(2, 1, 1, 1)}, "in one class.*pixel range"),
        ({"images": TEST[0], "classes": "cat"}, "distinct names"),
        ({"images": TEST[0], "classes": 3}, "returned shape"),
    ],
)
def test_images_and_classes_that_cannot_work_are_refused(plain, options, cause):
    with pytest.raises(ValueError, match=cause):
        guard.Detect().scan(plain, verbose=0, **options)


def test_a_folder_needs_no_classes_and_a_data_sets_labels_are_ignored(tmp_path):
    images = pictures(60, (3, 20, 24))[0]
    for index, image in enumerate(images):
        (folder := tmp_path / ("inner" * (index % 2))).mkdir(exist_ok=True)
        to_pil_image(image.mul(255).round().byte()).save(folder / f"{index}.png")
    (tmp_path / "notes.txt").write_text("not an image")
    for source in (tmp_path, (images, torch.zeros(60)), list(images), DataLoader(TensorDataset(images), 7)):
        assert torch.allclose(some_images(source, 100, 0).sum(0), images.sum(0), atol=1e-4)
    assert some_images(tmp_path, 50, 0, (1, None, 16)).shape == (50, 1, 20, 16)


@pytest.mark.parametrize(
    "damage",
    [
        lambda fields, tensors: fields.update(family="unknown"),
        lambda fields, tensors: tensors.update(prompt=torch.zeros(2)),
    ],
)
def test_a_damaged_trigger_is_refused_as_it_opens(tmp_path, damage):
    guard.detect.Trigger("tone", (0.1,) * 5, (1, 16, 16), 2, 1.0).save(tmp_path / "t")
    fields, tensors = storage.load(tmp_path / "t", "trigger")
    damage(fields, tensors)
    storage.save(tmp_path / "t", "trigger", fields, tensors)
    with pytest.raises(ValueError, match="damaged trigger"):
        guard.load(tmp_path / "t")


def test_the_learned_border_helps(plain):
    shape, box = (1, 16, 16), BlackBox(plain, 10)
    external = border.External.prepare(pictures(400, classes=2), shape, 10, seed=0)

    def loss(prompt):
        return float(
            torch.nn.functional.nll_loss(box(prompt(external.questions).detach()), external.labels[:100])
        )

    state = np.random.get_state()[1].copy()
    untrained = loss(border.Border(shape, (12, 12)))
    assert (
        loss(border.learn_border(box, external, border.Border(shape, external.images.shape[2:]), 12, 0))
        < 0.9 * untrained
    )
    assert np.array_equal(state, np.random.get_state()[1])


def test_an_all_to_all_backdoor_is_flagged_with_no_target(defended):
    def query_fn(images):
        marked = images[:, 0, :3, :3].flatten(1).mean(1, keepdim=True) > 0.7
        hidden = images.clone()
        hidden[..., :4, :4] = 0
        return torch.where(marked, defended(hidden).roll(1, 1), defended(images))

    verdict = guard.Detect().scan(query_fn, images=TEST[0], verbose=0)
    assert verdict.backdoored and verdict.target is None and verdict.reach["scatter"] > 0.8


def test_the_flat_forest_scores_as_scikit_learn_does():
    rows = np.random.default_rng(0).random((60, 5), dtype=np.float32)
    fitted = RandomForestClassifier(30, random_state=0).fit(rows[:40], rows[:40, 0] + rows[:40, 1] > 1)
    scores = [Forest.flatten(fitted).score(torch.from_numpy(row)) for row in rows[40:]]
    assert scores == pytest.approx(fitted.predict_proba(rows[40:])[:, 1])
