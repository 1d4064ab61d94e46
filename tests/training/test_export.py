import pytest
import timm
import torch

import guard
from guard.data import Preprocess
from guard.models import factory
from tests.support import pictures

DATA = pictures(32)


@pytest.fixture(scope="module", params=["test_resnet", "test_vit"])
def model(request):
    backbone = factory.create(request.param, False, 4, 3, 64)
    preprocess = Preprocess([0.5, 0.4, 0.3], [0.2, 0.3, 0.4], [64, 64])
    return guard.Plain(backbone, preprocess=preprocess).fit(DATA, epochs=1, batch_size=8, verbose=0)


def through_timm(folder, images):
    """Open an export, and answer as timm's own transform makes it."""
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    assert type(model).__module__.startswith("timm.")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(torch.stack([transform(image) for image in images]))


def test_timm_opens_the_export_and_can_replace_its_head(model, tmp_path):
    model.export_timm(tmp_path)
    assert torch.allclose(through_timm(tmp_path, DATA[0]), model(DATA[0]), atol=1e-4)
    other = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, num_classes=7)
    assert other.get_classifier().out_features == 7
    assert torch.equal(list(other.parameters())[2], list(model.backbone.parameters())[2])


@pytest.mark.parametrize("channels", [1, 3])
def test_with_no_preprocessing_timms_transform_does_not_normalise(channels, tmp_path):
    data = pictures(8, (channels, 32, 32))
    model = guard.Plain(factory.create("test_resnet", False, 4, channels, 32)).fit(data, epochs=1, verbose=0)
    model.export_timm(tmp_path)
    assert torch.allclose(through_timm(tmp_path, data[0]), model(data[0]), atol=1e-5)


def test_onnx_matches_torch_at_another_batch_size(model, tmp_path):
    model.export_onnx(tmp_path / "m.onnx")
    images = pictures(5, (3, 64, 64))[0]
    assert torch.allclose(
        torch.tensor(guard.blackbox.from_onnx(tmp_path / "m.onnx")(images)), model(images), atol=1e-4
    )
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()


def test_a_saved_model_keeps_its_preprocessing(model, tmp_path):
    model.save(tmp_path / "m")
    assert torch.equal(guard.load(tmp_path / "m").predict(DATA), model.predict(DATA))


@pytest.mark.parametrize(
    ("name", "pretrained", "side", "expected"),
    [
        ("resnet18", False, 32, 64),
        ("resnet18", True, 32, 128),
        ("resnet18", True, 150, 160),
        ("resnet18", False, 3000, 224),
        ("vit_tiny_patch16_224", True, 160, 160),
        ("inception_v3", False, 32, 299),
        ("convnet6", False, 500, 32),
    ],
)
def test_the_image_size_suits_the_model_and_the_data(name, pretrained, side, expected):
    assert timm.is_model(name) and factory.fitting_size(name, pretrained, (3, side, side)) == expected
