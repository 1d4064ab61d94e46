"""Small networks of widely different designs, for populations of suspects."""

from collections.abc import Callable

import timm
from timm.models.mlp_mixer import MlpMixer
from torch import nn

from guard.models.backbones import BasicBlock, conv_bn_relu

Builder = Callable[[int, int, int], nn.Module]  # From channels, side and classes.


def _stem(channels: int, side: int, width: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    """A first layer that strides further over larger images, so that all of them cost about the same."""
    zoom = round(side / 32)
    return nn.Conv2d(channels, width, size + 2 * (zoom // 2), stride * zoom, size // 2 + zoom // 2)


def _pooled(width: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]


def mlp(channels: int, side: int, classes: int) -> nn.Module:
    hidden = [nn.Linear(channels * side**2, 192), nn.ReLU(), nn.Linear(192, 128), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, classes))


def lenet(channels: int, side: int, classes: int) -> nn.Module:
    """No normalisation, and a dense head."""
    body = [_stem(channels, side, 16, 4, 2), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
    head = [nn.Flatten(), nn.Linear(32 * (side // round(side / 32) // 4) ** 2, 128), nn.ReLU()]
    return nn.Sequential(*body, *head, nn.Linear(128, classes))


def vgg(channels: int, side: int, classes: int) -> nn.Module:
    """Max pooling, dropout and a dense head."""
    body = [_stem(channels, side, 16), nn.MaxPool2d(2), nn.BatchNorm2d(16), nn.ReLU()]
    body += [conv_bn_relu(16, 32), nn.MaxPool2d(2), conv_bn_relu(32, 64), nn.AdaptiveMaxPool2d(3)]
    head = [nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * 9, 128), nn.ReLU(), nn.Linear(128, classes)]
    return nn.Sequential(*body, *head)


def allconv(channels: int, side: int, classes: int) -> nn.Module:
    body = [_stem(channels, side, 16), nn.BatchNorm2d(16), nn.ReLU(), conv_bn_relu(16, 32, 2)]
    body += [conv_bn_relu(32, 48, 2), conv_bn_relu(48, 64), conv_bn_relu(64, 96, 2)]
    return nn.Sequential(*body, *_pooled(96, classes))


def resnet(channels: int, side: int, classes: int) -> nn.Module:
    body = [_stem(channels, side, 24, 3, 2), nn.BatchNorm2d(24), nn.ReLU()]
    return nn.Sequential(*body, BasicBlock(24, 48, 2), BasicBlock(48, 96, 2), *_pooled(96, classes))


def vit(channels: int, side: int, classes: int) -> nn.Module:
    sizes = {"img_size": side, "patch_size": side // 4, "embed_dim": 64, "depth": 3, "num_heads": 2}
    return timm.create_model(
        "vit_tiny_patch16_224", in_chans=channels, num_classes=classes, mlp_ratio=2, **sizes
    )


def mixer(channels: int, side: int, classes: int) -> nn.Module:
    return MlpMixer(classes, side, channels, side // 4, num_blocks=3, embed_dim=96, mlp_ratio=(0.5, 2))


def pretrained_vit(channels: int, side: int, classes: int) -> nn.Module:
    name = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    return timm.create_model(name, True, in_chans=channels, num_classes=classes, img_size=side)


def pretrained_resnet(channels: int, side: int, classes: int) -> nn.Module:
    return timm.create_model("resnet18.a1_in1k", True, in_chans=channels, num_classes=classes)


# Each network, how many images its usual training shows it, and AdamW's peak rate.
NETWORKS: dict[str, tuple[Builder, int, float]] = {
    "mlp": (mlp, 100_000, 2e-3),
    "lenet": (lenet, 100_000, 4e-3),
    "vgg": (vgg, 40_000, 5e-3),
    "allconv": (allconv, 45_000, 8e-3),
    "resnet": (resnet, 55_000, 8e-3),
    "vit": (vit, 50_000, 2e-3),
    "mixer": (mixer, 50_000, 3e-3),
    "pretrained_vit": (pretrained_vit, 4_000, 3e-4),
    "pretrained_resnet": (pretrained_resnet, 4_000, 1.5e-3),
}
