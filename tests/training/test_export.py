import subprocess
import sys

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import guard
from guard.data import Preprocess
from guard.models import factory
from tests.support import pictures

DATA = pictures(32)
PLAIN_TIMM = """
import sys
sys.modules["guard"] = None
import timm, torch, safetensors.torch as files
model = timm.create_model("local-dir:.", pretrained=True).eval()
config = timm.data.resolve_model_data_config(model)
x = torch.nn.functional.interpolate(files.load_file("x")["x"], config["input_size"][1:], mode="bilinear")
x = (x - torch.tensor(config["mean"]).view(3, 1, 1)) / torch.tensor(config["std"]).view(3, 1, 1)
files.save_file({"y": model(x).detach()}, "y")
"""


@pytest.fixture(scope="module", params=["test_resnet", "test_vit"])
def model(request):
    backbone = factory.create(request.param, False, 4, 3, 64)
    preprocess = Preprocess([0.5, 0.4, 0.3], [0.2, 0.3, 0.4], [64, 64])
    return guard.Plain(backbone, preprocess=preprocess).fit(DATA, epochs=1, batch_size=8, verbose=0)


def test_plain_timm_opens_the_export_without_guard(model, tmp_path):
    model.export_timm(tmp_path)
    save_file({"x": DATA[0].contiguous()}, tmp_path / "x")
    subprocess.run([sys.executable, "-c", PLAIN_TIMM], cwd=tmp_path, check=True)
    assert torch.allclose(load_file(tmp_path / "y")["y"], model(DATA[0]), atol=1e-4)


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
