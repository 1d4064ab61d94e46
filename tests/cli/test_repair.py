"""``guard repair`` on each form of model, with next to no training. The walk-through's test has the rest."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import guard
from tests.blackbox.published import keras_twin, resnet
from tests.remedy.hurry import hurry_repair
from tests.support import TEST

QUICK = ("--epochs", "1", "--budget", "0", "--encoder", "none", "--out", "out")


@pytest.fixture(autouse=True)
def digits(guard_json, monkeypatch):
    hurry_repair(monkeypatch.setattr)
    np.savez(
        "clean.npz", x_test=TEST[0][:160].mul(255).round().byte().permute(0, 2, 3, 1), y_test=TEST[1][:160]
    )


def same_but_trained(original, repaired):
    before, after = (torch.as_tensor(each(TEST[0][300:])) for each in (original, repaired))
    return not torch.allclose(before, after) and (before.argmax(1) == after.argmax(1)).float().mean() > 0.8


def test_a_model_that_no_scan_has_cleared_is_not_called_repaired(guard_json, plain):
    plain.save("vendor.guard")
    code, result = guard_json("repair", "vendor.guard", "clean.npz", *QUICK)
    assert code == 3 and result["outcome"] == "inconclusive" and result["scan"]["seed"] != 0
    assert result == json.loads(Path("out/summary.json").read_text())
    assert same_but_trained(plain, repaired := guard.load("out/model.guard"))
    assert (
        repaired.report.to_dict() == result["repair"]
        and len(guard.data.read("out/held_out.npz", "test")) == 50
    )
    for arguments, cause in [
        (("vendor.guard",), "--overwrite"),
        (("out/model.guard", "--overwrite"), "would replace"),
        (("vendor.guard", "--mean", "0.5", "--overwrite"), "its own normalisation"),
        (("vendor.guard", "--trigger", "vendor.guard", "--overwrite"), "trigger was expected"),
    ]:
        code, result = guard_json("repair", arguments[0], "clean.npz", *arguments[1:], *QUICK)
        assert code == 2 and cause in result["error"]


def test_a_keras_file_comes_back_taking_the_same_pixels(guard_json, plain):
    keras_twin(plain.backbone, (1, 16, 16)).save("vendor.keras")
    assert guard_json("repair", "vendor.keras", "clean.npz", *QUICK)[0] == 3
    assert same_but_trained(*map(guard.blackbox.from_keras, ("vendor.keras", "out/model.keras")))


def test_a_transformers_folder_comes_back_with_only_new_weights(guard_json):
    model = guard.Plain(resnet(1, 10), preprocess=guard.data.Preprocess(0.3, 0.4, 32))
    model.compile(lambda weights: torch.optim.Adam(weights, 0.03))
    model.fit(TEST, epochs=8, verbose=0).export_transformers("vendor")
    assert guard_json("repair", "vendor", "clean.npz", *QUICK)[0] == 3
    for name in ("config.json", "preprocessor_config.json"):
        assert Path("out/model", name).read_bytes() == Path("vendor", name).read_bytes()
    assert same_but_trained(*map(guard.blackbox.from_pretrained, ("vendor", "out/model")))


def test_a_model_with_no_weights_to_train_is_sent_to_the_filter(guard_json):
    Path("vendor.onnx").touch()
    code, result = guard_json("repair", "vendor.onnx", "clean.npz", *QUICK)
    assert code == 2 and "guard.Filter" in result["error"] and not Path("out").exists()
