"""A transformers classifier and a Keras model as the backbone, with no wrapper."""

import copy

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import to_pil_image

import guard
from guard.blackbox import from_keras, from_pretrained
from guard.cli import main
from guard.data import ArrayDataset, Preprocess, as_tensors
from guard.models import dissect, looks_trained
from guard.models.keras_backbone import KerasBackbone
from guard.models.keras_files import library
from tests.blackbox.published import keras_twin, resnet, same_logits
from tests.support import TEST, few, pictures, same_weights

keras = library()
layers = keras.layers
X, Y = pictures(64, (3, 16, 16), classes=3)
DATA = ArrayDataset(X, Y)
DATA.class_names = ["c", "a", "b"]
NORMALISE = Preprocess((0.4, 0.5, 0.6), (0.3, 0.2, 0.1))


def small(*first, last="softmax", classes=10):
    keras.utils.set_random_seed(0)
    body = layers.Conv2D(8, 3, 2), layers.BatchNormalization(momentum=0.5), layers.ReLU(), layers.Flatten()
    return keras.Sequential([*first, *body, layers.Dropout(0.1), layers.Dense(classes, last)])


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return ViTForImageClassification(ViTConfig(image_size=16, patch_size=8, num_labels=3, **sizes))


@pytest.mark.parametrize("make", [resnet, vit])
def test_a_transformers_classifier_trains_and_saves_in_both_formats(make, tmp_path):
    from transformers import pipeline

    network = make()
    before = copy.deepcopy(network)
    model = guard.Plain(network, preprocess=NORMALISE, device="cpu").fit(DATA, epochs=2, verbose=0)
    assert not same_weights(before, network)
    model.save(tmp_path / "model.guard")
    assert same_logits(guard.load(tmp_path / "model.guard")(X), model(X))
    model.export_transformers(tmp_path / "own")
    answer = pipeline("image-classification", str(tmp_path / "own"), device="cpu")(to_pil_image(X[0]))
    expected = dict(zip(DATA.class_names, model(X[:1]).softmax(1)[0].tolist(), strict=True))
    assert {each["label"]: each["score"] for each in answer} == pytest.approx(expected, abs=1e-4)
    assert same_logits(from_pretrained(tmp_path / "own", device="cpu")(X), model(X))
    with pytest.raises(ValueError, match="export_transformers"):
        model.export_timm(tmp_path / "timm")


@pytest.mark.parametrize(
    ("first", "preprocess"),
    [
        (lambda: [], None),
        (lambda: [keras.Input((16, 16, 3)), layers.Rescaling(1 / 255)], None),
        (lambda: [keras.Input((3, 16, 16)), layers.Permute((2, 3, 1))], NORMALISE),
        (lambda: [layers.Rescaling(1 / 255)], Preprocess(size=24)),
    ],
)
def test_a_keras_model_trains_in_place_and_saves_in_both_formats(first, preprocess, tmp_path):
    network = small(*first(), classes=3)
    model = guard.Plain(network, preprocess=preprocess, device="cpu").fit(
        DATA, epochs=8, batch_size=32, verbose=0
    )
    norm = next(each for each in network.layers if isinstance(each, layers.BatchNormalization))
    statistics = norm.moving_mean.value.clone()
    assert model.evaluate(DATA).accuracy > 0.8 and statistics.any()
    assert torch.equal(model(X), model(X)) and torch.equal(statistics, norm.moving_mean.value)
    model.save(tmp_path / "model.guard")
    assert same_logits(guard.load(tmp_path / "model.guard")(X), model(X))
    assert same_logits(guard.load(tmp_path / "model.guard", backbone=small(*first(), classes=3))(X), model(X))
    model.export_keras(tmp_path / "model.keras")
    exported = from_keras(tmp_path / "model.keras")
    assert same_logits(exported(X), model.predict(X)) and exported.class_names == DATA.class_names


@pytest.mark.parametrize(("last", "classes"), [("softmax", 10), ("sigmoid", 1), (None, 10)])
def test_a_keras_head_gives_its_features_and_logits_however_sure_it_is(last, classes):
    backbone, images = KerasBackbone(small(last=last, classes=classes)), few(4)[0]
    backbone.adapt(images)
    anatomy, logits = dissect(backbone, images), backbone.eval()(images)
    assert (anatomy.width, anatomy.classes) == (8 * 7 * 7, max(classes, 2))
    backbone.model.layers[-1].kernel.assign(1000 * backbone.model.layers[-1].kernel.value)
    assert same_logits(backbone(images) / 1000, logits)


def test_one_of_keras_own_applications_is_rebuilt(tmp_path):
    network = keras.applications.MobileNetV3Small((32, 32, 3), 0.1, True, weights=None, classes=3)
    images, labels = pictures(6, classes=3)
    model = guard.Plain(network, device="cpu").fit((images, labels), epochs=1, verbose=0)
    model.save(tmp_path / "model.guard")
    assert model.backbone.scale == 255 and torch.equal(
        guard.load(tmp_path / "model.guard")(images), model(images)
    )


def test_frozen_keras_layers_stay_until_they_are_freed():
    network = small(keras.Input((16, 16, 1)))
    model, data = guard.Plain(network, device="cpu").compile(precision="bfloat16"), few(32)
    for trainable in (False, True):
        network.layers[1].trainable = trainable
        before = network.layers[1].get_weights()
        model.fit(data, epochs=1, verbose=0)
        assert [(a != b).any() for a, b in zip(before, network.layers[1].get_weights(), strict=True)] == [
            trainable
        ] * 4


def test_moving_a_keras_backbone_moves_the_models_own_statistics():
    backbone = KerasBackbone(small(keras.Input((16, 16, 1)))).double()
    assert {weight.value.dtype for weight in backbone.model.weights} == {torch.float64}


def test_trained_keras_weights_are_told_from_fresh_ones(plain):
    twin = keras_twin(plain.backbone, plain.image_shape)
    assert looks_trained(KerasBackbone(twin))
    assert not looks_trained(KerasBackbone(keras.Sequential.from_config(twin.get_config())))


def test_a_keras_backbone_is_defended(poisoned, attack, defended):
    def fit(kind, **options):
        model = kind(small(layers.Rescaling(1 / 255)), device="cpu").fit(
            poisoned, epochs=6, verbose=0, **options
        )
        return model.evaluate(TEST, attack=attack)

    plain, guarded = fit(guard.Plain), fit(guard.Defend, report=defended.report)
    assert plain.attack_success > 0.8 and guarded.attack_success < 0.05 and guarded.target_accuracy > 0.85


def test_guard_defend_takes_a_transformers_folder_and_writes_one(tmp_path, monkeypatch, defended, poisoned):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(guard.Defend, "_report_on", lambda *_: defended.report)
    images, labels = as_tensors(poisoned)
    np.savez("data.npz", x_train=images.numpy(), y_train=labels.numpy())
    resnet(channels=1).save_pretrained("start")
    assert (
        main(["defend", "data.npz", "--backbone", "start", "--size", "24", "--epochs", "1", "--out", "out"])
        == 0
    )
    exported = from_pretrained("out/transformers", device="cpu")
    assert same_logits(exported(images[:8]), guard.load("out/model.guard")(images[:8]))
