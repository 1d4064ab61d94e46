"""Decoy branches: small networks that learn a trigger sooner than they learn the classes."""

from collections.abc import Sequence

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from guard.models.anatomy import Anatomy

LARGEST_SIDE = 64


class Whitening(nn.Module):
    """A fixed filter that removes what neighbouring pixels predict, so that faint triggers stand out.

    It is the centre pixel's row of a patch-ZCA transform, and does not depend on how the images were
    normalised. Each channel comes out twice: as it is, and as a log magnitude, which shows blur and
    quantisation as a plain change of level.
    """

    SIZE = 5
    EPSILON = 1.6e-3  # As a share of the pixels' variance.

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.filter = nn.Conv2d(channels, channels, self.SIZE).requires_grad_(False)

    @torch.no_grad()
    def estimate(self, images: Tensor) -> None:
        """Set the filter from some of the images that it will see."""
        channels, area = images.shape[1], self.SIZE**2
        padded = self._pad(images.cpu())
        patches = F.unfold(padded, self.SIZE, stride=max(2, images.shape[-1] // 16)).transpose(1, 2)
        patches = patches.flatten(0, 1).double()
        variances, directions = torch.linalg.eigh(torch.cov(patches.T))
        floor = self.EPSILON * variances.mean().clamp(min=1e-12)
        zca = directions * (variances.clamp(min=0) + floor).rsqrt() @ directions.T
        centres = zca[area // 2 :: area]
        self.filter.weight.copy_(centres.view(channels, channels, self.SIZE, self.SIZE))
        self.filter.bias.copy_(-centres @ patches.mean(0))  # type: ignore[union-attr]

    def _pad(self, images: Tensor) -> Tensor:
        return F.pad(images, [self.SIZE // 2] * 4, mode="replicate")

    def forward(self, images: Tensor) -> Tensor:
        white = self.filter(self._pad(images))
        both = torch.cat([white, (white.abs() + 0.05).log() + 1], 1)
        return both.contiguous(memory_format=torch.channels_last)


def shrink(images: Tensor, side: int) -> Tensor:
    """Average a batch down to at most ``side`` pixels each way."""
    size = (min(side, images.shape[2]), min(side, images.shape[3]))
    return images if images.shape[2:] == size else F.adaptive_avg_pool2d(images, size)


class DecoyBlock(nn.Module):
    """Conv-Attention-BN-ReLU: a stride-2 convolution, scaled at each place by a one-channel map."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False)
        self.attention = nn.Linear(outputs, 1)  # A 1×1 convolution, in its faster form.
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x).permute(0, 2, 3, 1)
        return F.relu(self.norm((x * self.attention(x).sigmoid()).permute(0, 3, 1, 2)))


class ConvDecoy(nn.Module):
    """One block per width, pooling and a linear head.

    A ``sensitive`` decoy shrinks its input to 64 pixels, whitens it, and adds some max pooling to its
    average pooling, which keeps a tiny patch visible. The paper's decoy does none of these.
    """

    def __init__(self, channels: int, widths: Sequence[int], classes: int, sensitive: bool = True) -> None:
        super().__init__()
        self.whitening = Whitening(channels) if sensitive else None
        self.peak_weight = 0.3 if sensitive else 0.0
        self.blocks = nn.Sequential(
            *map(DecoyBlock, (2 * channels if sensitive else channels, *widths), widths)
        )
        self.head = nn.Linear(widths[-1], classes)

    def adapt(self, images: Tensor) -> None:
        """Estimate the whitening filter from some of the data."""
        if self.whitening is not None:
            self.whitening.estimate(shrink(images, LARGEST_SIDE))

    def maps(self, images: Tensor) -> Tensor:
        return self.blocks(images if self.whitening is None else self.whitening(shrink(images, LARGEST_SIDE)))

    def tokens(self, images: Tensor) -> Tensor:
        """Return N × places × width."""
        return self.maps(images).permute(0, 2, 3, 1).flatten(1, 2)

    def features(self, images: Tensor) -> Tensor:
        tokens = self.tokens(images)
        return tokens.mean(1) + self.peak_weight * tokens.max(1).values

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


class TransformerDecoy(ConvDecoy):
    """A transformer whose tokens come from the decoy's convolutional blocks.

    A linear patch embedding, trained from scratch, is slow to find a trigger that augmentation
    moves about.
    """

    GRID = 4

    def __init__(
        self, channels: int, widths: Sequence[int], classes: int, depth: int, sensitive: bool = True
    ) -> None:
        super().__init__(channels, widths, classes, sensitive)
        width = widths[-1]
        heads = width // 32 if width % 32 == 0 else 1
        self.positions = nn.Parameter(torch.zeros(self.GRID**2, width))
        self.transformer = nn.Sequential(*(Block(width, heads, 2.0, init_values=0.1) for _ in range(depth)))

    def tokens(self, images: Tensor) -> Tensor:
        maps = self.maps(images)
        pooled = F.adaptive_avg_pool2d(maps, self.GRID) + self.peak_weight * F.adaptive_max_pool2d(
            maps, self.GRID
        )
        return self.transformer(pooled.permute(0, 2, 3, 1).flatten(1, 2) + self.positions)


def build_decoy(anatomy: Anatomy, examples: Tensor, *, sensitive: bool = True) -> ConvDecoy:
    """Return a decoy to train beside a backbone: a half-depth transformer for a plain ViT, or else blocks.

    It has one block per downsampling, and ends at the backbone's width so that it can share the classifier.
    """
    count = max(1, anatomy.downsamplings)
    widths = [max(min(16, anatomy.width), anatomy.width >> stage) for stage in reversed(range(count))]
    sizes = examples.shape[1], widths, anatomy.classes
    if anatomy.attention_blocks:
        decoy: ConvDecoy = TransformerDecoy(*sizes, max(1, anatomy.attention_blocks // 2), sensitive)
    else:
        decoy = ConvDecoy(*sizes, sensitive)
    decoy.adapt(examples)
    return decoy
