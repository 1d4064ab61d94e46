"""Backbones for images of about 32 pixels, registered with timm."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn
from torch.nn import functional as F

default_cfgs = generate_default_cfgs(
    {
        f"{name}.untrained": {
            "input_size": (3, 32, 32),
            "num_classes": 10,
            "crop_pct": 1.0,
            "classifier": "head",
            "first_conv": stem,
        }
        for name, stem in {
            "convnet6": "features.0.0",
            "wrn_16_1": "features.0",
            "resnet18_small": "features.0.0",
            "preact_resnet18_small": "features.0",
        }.items()
    }
)


def conv(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


def conv_bn_relu(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs, stride), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class BasicBlock(nn.Module):
    """The residual block of He et al. (2015)."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            conv_bn_relu(inputs, outputs, stride), conv(outputs, outputs), nn.BatchNorm2d(outputs)
        )
        self.skip: nn.Module = nn.Identity()
        if stride != 1 or inputs != outputs:
            self.skip = nn.Sequential(conv(inputs, outputs, stride, size=1), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.skip(x))


class PreActBlock(nn.Module):
    """The pre-activation block of He et al. (2016), which wide residual networks use too."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(inputs)
        self.branch = nn.Sequential(conv_bn_relu(inputs, outputs, stride), conv(outputs, outputs))
        self.skip = conv(inputs, outputs, stride, size=1) if stride != 1 or inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        active = F.relu(self.norm(x))
        return self.branch(active) + (x if self.skip is None else self.skip(active))


class SmallImageNet(nn.Module):
    """A stack of layers, average pooling and a linear head, with timm's usual methods."""

    def __init__(
        self,
        layers: Callable[[int], list[nn.Module]],
        width: int,
        num_classes: int = 10,
        in_chans: int = 3,
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.num_features = self.head_hidden_size = width
        self.drop_rate = drop_rate
        self.features = nn.Sequential(*layers(in_chans))
        self.reset_classifier(num_classes)

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.head: nn.Module = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()

    def forward_features(self, x: Tensor) -> Tensor:
        return self.features(x.contiguous(memory_format=torch.channels_last))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        # Pooling in this order keeps the gradient channels-last, which is faster.
        x = F.dropout(x.permute(0, 2, 3, 1).mean((1, 2)), self.drop_rate, self.training)
        return x if pre_logits else self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def _stages(
    block: Callable[[int, int, int], nn.Module], inputs: int, widths: Sequence[int]
) -> list[nn.Module]:
    """Two blocks per width. Every stage but the first halves the resolution."""
    blocks = []
    for stage, width in enumerate(widths):
        blocks += [block(inputs, width, 2 if stage else 1), block(width, width, 1)]
        inputs = width
    return blocks


def _pre_activation(channels: int, widths: Sequence[int]) -> list[nn.Module]:
    body = _stages(PreActBlock, widths[0], widths)
    return [conv(channels, widths[0]), *body, nn.BatchNorm2d(widths[-1]), nn.ReLU(inplace=True)]


@register_model
def convnet6(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """Six Conv-BN-ReLU layers: small enough to train on a laptop's CPU in a minute or two."""

    def layers(channels: int) -> list[nn.Module]:
        widths = (channels, 16, 32, 32, 64, 64, 64)
        return [conv_bn_relu(widths[i], widths[i + 1], 1 + i % 2) for i in range(6)]

    return build_model_with_cfg(SmallImageNet, "convnet6", pretrained, layers=layers, width=64, **kwargs)


@register_model
def wrn_16_1(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """WRN-16-1 (Zagoruyko and Komodakis, 2016)."""

    def layers(channels: int) -> list[nn.Module]:
        return _pre_activation(channels, (16, 32, 64))

    return build_model_with_cfg(SmallImageNet, "wrn_16_1", pretrained, layers=layers, width=64, **kwargs)


@register_model
def resnet18_small(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """ResNet-18 with a 3×3 stem and no first pooling."""

    def layers(channels: int) -> list[nn.Module]:
        return [conv_bn_relu(channels, 64), *_stages(BasicBlock, 64, (64, 128, 256, 512))]

    return build_model_with_cfg(
        SmallImageNet, "resnet18_small", pretrained, layers=layers, width=512, **kwargs
    )


@register_model
def preact_resnet18_small(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    """PreActResNet-18 with a 3×3 stem and no first pooling."""

    def layers(channels: int) -> list[nn.Module]:
        return _pre_activation(channels, (64, 128, 256, 512))

    return build_model_with_cfg(
        SmallImageNet, "preact_resnet18_small", pretrained, layers=layers, width=512, **kwargs
    )
