import pytest
import timm
import torch

from guard.models import dissect, looks_trained
from guard.models.decoy import ConvDecoy, TransformerDecoy, build_decoy
from tests.support import network, pictures

# The counts for the three published networks are the ones in common use.
SIZES = {
    "convnet6": 107_610,
    "wrn_16_1": 175_066,
    "resnet18_small": 11_173_962,
    "preact_resnet18_small": 11_172_170,
}


@pytest.mark.parametrize("name", SIZES)
def test_backbones_are_timm_models(name):
    assert sum(p.numel() for p in timm.create_model(name).parameters()) == SIZES[name]
    model, x = timm.create_model(name, num_classes=7, in_chans=1).eval(), torch.rand(2, 1, 28, 36)
    features = model.forward_head(model.forward_features(x), pre_logits=True)
    assert features.shape == (2, model.num_features)
    assert torch.equal(model.get_classifier()(features), model(x)) and model(x).shape == (2, 7)


@pytest.mark.parametrize(("name", "widths"), [("wrn_16_1", [32, 64]), ("resnet18_small", [128, 256, 512])])
def test_the_papers_decoy_has_a_block_per_downsampling_and_the_backbones_width(name, widths):
    images = pictures(8)[0]
    decoy = build_decoy(dissect(timm.create_model(name), images), images)
    assert [block.conv.out_channels for block in decoy.blocks] == widths


@pytest.mark.parametrize(
    ("name", "options", "depth"),
    [
        ("vit_tiny_patch16_224", {"img_size": 64}, 6),
        ("deit_tiny_distilled_patch16_224", {"img_size": 64, "depth": 4}, 2),
        ("swin_tiny_patch4_window7_224", {"img_size": 64, "depths": (1, 1, 1, 1)}, None),
        ("levit_128s", {"img_size": 64}, None),
        ("mixer_s32_224", {"img_size": 64}, None),
        ("mobilevit_xxs", {}, None),
    ],
)
def test_only_plain_transformers_get_the_transformer_decoy(name, options, depth):
    images = pictures(8, (3, 64, 64))[0]
    decoy = build_decoy(dissect(timm.create_model(name, num_classes=4, **options), images), images)
    assert type(decoy) is (TransformerDecoy if depth else ConvDecoy)
    assert len(getattr(decoy, "transformer", ())) == (depth or 0)
    assert decoy(images).shape == (8, 4)


def test_whitening_cancels_normalisation():
    images, outputs = pictures(32)[0], []
    for x in (images, 4 * images - 2):
        decoy = ConvDecoy(3, [8], 2)
        decoy.adapt(x)
        outputs.append(decoy.whitening(x)[:, :3])
    assert torch.allclose(*outputs, atol=1e-3)


def test_trained_weights_are_told_from_fresh_ones(plain):
    assert looks_trained(plain.backbone)
    assert not looks_trained(network())
    for name in ("resnet18", "vit_tiny_patch16_224", "mobilenetv2_100", "convnext_atto"):
        assert not looks_trained(timm.create_model(name))
