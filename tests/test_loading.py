import numpy as np
import pytest
import timm
import torch
from torch import nn

import guard
from guard import storage
from tests.support import TEST, few, network, pictures, tiny_network


def test_a_defended_model_comes_back_whole(defended, tmp_path):
    defended.save(tmp_path / "model.guard")
    loaded = guard.load(tmp_path / "model.guard")
    assert isinstance(loaded, guard.Defend) and not loaded.training
    assert torch.equal(loaded.predict(TEST), defended.predict(TEST))
    assert loaded.history.history == defended.history.history
    assert np.array_equal(loaded.report.scores, defended.report.scores)
    assert str(loaded.report) == str(defended.report)


def test_a_resized_vit_is_rebuilt_by_name(tmp_path):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    data = pictures(16)
    vit = timm.create_model("vit_tiny_patch16_224", num_classes=4, **sizes)
    model = guard.Plain(vit).fit(data, epochs=1, verbose=0)
    model.save(tmp_path / "vit")
    assert torch.allclose(guard.load(tmp_path / "vit").predict(data), model.predict(data))


def test_any_other_module_needs_backbone_and_must_match(tmp_path):
    model = guard.Plain(tiny_network()).fit(few(), epochs=1, verbose=0)
    model.save(tmp_path / "m")
    with pytest.raises(ValueError, match="backbone="):
        guard.load(tmp_path / "m")
    with pytest.raises(ValueError, match="do not fit"):
        guard.load(tmp_path / "m", backbone=tiny_network(classes=3))
    altered = tiny_network()
    altered[2] = nn.Tanh()
    with pytest.raises(ValueError, match="other outputs"):
        guard.load(tmp_path / "m", backbone=altered)
    assert torch.equal(guard.load(tmp_path / "m", backbone=tiny_network(seed=5))(TEST[0]), model(TEST[0]))


def test_a_changed_timm_model_is_not_silently_rebuilt_as_the_stock_one(tmp_path):
    backbone = network()
    backbone.features[1][0].stride = (1, 1)
    guard.Plain(backbone).fit(few(), epochs=1, verbose=0).save(tmp_path / "m")
    with pytest.raises(ValueError, match="backbone="):
        guard.load(tmp_path / "m")


@pytest.mark.parametrize(
    "blueprint",
    [
        {"name": "local-dir:.", "arguments": {}},
        {"name": "convnet6", "arguments": {"checkpoint_path": "x.pt"}},
    ],
)
def test_a_file_cannot_make_timm_open_another(plain, tmp_path, blueprint):
    plain.save(tmp_path / "m")
    fields, tensors = storage.load(tmp_path / "m", "model")
    storage.save(tmp_path / "m", "model", fields | {"blueprint": blueprint}, tensors)
    with pytest.raises(ValueError, match="cannot build"):
        guard.load(tmp_path / "m")
