"""The pretrained encoder, with no download: its stand-ins have random weights."""

import pytest
import timm
import torch
from torch import nn

import guard
from guard.data import ArrayDataset
from guard.models import encoder as encoders
from guard.models.encoder import Encoder, Unavailable, load_encoder
from tests.support import pictures, tiny_network

DATA = pictures(120, (3, 16, 16))


class Watcher(nn.Module):
    seen = []  # noqa: RUF012 - guard copies the module, and the copy must report here.

    def forward(self, images):
        self.seen.append(images)
        return images.flatten(1)[:, ::16]


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
@pytest.mark.parametrize("channels", [1, 3, 5])
def test_a_timm_model_gives_its_output_and_earlier_layers(name, channels):
    features = Encoder(timm.create_model(name, num_classes=0))(torch.rand(2, channels, 20, 30))
    assert set(features) == {"meaning", "style", "peaks"}
    assert all(
        each.ndim == 2 and len(each) == 2 and each.dtype == torch.float32 for each in features.values()
    )


def test_the_encoder_sees_true_pixels_under_a_loaders_normalisation():
    Watcher.seen.clear()
    data = ArrayDataset(*DATA, lambda image: (image - 0.45) / torch.tensor([0.2, 0.25, 0.3]).view(3, 1, 1))
    report = guard.audit(data, encoder=Watcher(), verbose=0)
    seen = torch.cat(Watcher.seen)
    assert len(seen) == 120 and not report.notes
    assert torch.allclose(seen.sum(0), DATA[0].sum(0), atol=1e-3)


def test_without_the_weights_the_search_runs_and_says_so(monkeypatch):
    def unreachable(repository, file, revision):
        assert len(revision) == 40
        raise ConnectionError

    monkeypatch.setattr(encoders, "hf_hub_download", unreachable)
    with pytest.raises(Unavailable):
        load_encoder(encoders.DEFAULT_ENCODER)
    report, without = guard.audit(DATA, verbose=0), guard.audit(DATA, encoder=None, verbose=0)
    assert "ran without it" in str(report) and not without.notes
    assert (report.scores == without.scores).all()


def test_what_is_no_encoder_is_refused_at_once():
    with pytest.raises(ValueError, match="no model 'dino'"):
        guard.Defend(tiny_network(), encoder="dino")
    with pytest.raises(TypeError, match="encoder must be"):
        guard.audit(DATA, encoder=True)


def test_an_encoder_does_not_become_part_of_the_model():
    with_one, without = (guard.Defend(tiny_network(), encoder=each) for each in (nn.Linear(2, 2), None))
    assert with_one.state_dict().keys() == without.state_dict().keys()
