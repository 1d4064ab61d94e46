"""Small real data and networks that many tests share."""

import torch
from PIL import Image
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from guard.cli.demo import digits
from guard.data.synthetic import scenes
from guard.detect import border, forest, plan, shadows
from guard.detect.plan import Stage
from guard.detect.search import Effort
from guard.models import convnet6
from guard.seeding import seeded

TRAIN, TEST = digits(seed=11)
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

# Short plans for a scan, from the most work to the least.
PATCHES_ALONE = Stage({"patch": Effort(100, ((2, 4),), goals=3)}), Stage(generations=1)
A_GLANCE = Stage({"patch": Effort(4, goals=2)}), Stage(generations=1)


def shorten_fit(assign=setattr, stages=A_GLANCE, steps=2):
    """Make fits and scans do less. ``assign`` is a monkeypatch's, except in a spare process."""
    assign(plan, "STAGES", stages)
    assign(plan, "BPROM_STAGES", (Stage(generations=2),))
    assign(border, "GRADIENT_STEPS", 4)
    assign(shadows, "STEPS", steps)
    assign(shadows, "TRIES", 1)
    assign(forest, "TREES", 30)
    assign(border, "MOST_IMAGES", 80)
    assign(border, "BATCH_SIZE", 2)
    assign(border, "QUERIES_PER_GENERATION", 2 * border.POPULATION)


class Operations(TorchDispatchMode):
    """Notes each operation's name, with the type of its first argument."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append((function.overloadpacket.__name__, args and getattr(args[0], "dtype", None)))
        return function(*args, **kwargs or {})


def network(channels=1, classes=10, seed=0):
    with seeded(seed):
        return convnet6(in_chans=channels, num_classes=classes)


def tiny_network(classes=10, seed=0):
    """For tests of mechanics, which need no accuracy."""
    with seeded(seed):
        layers = nn.Conv2d(1, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 49, classes)
        return nn.Sequential(*layers)


def few(count=128):
    return TRAIN[0][:count].clone(), TRAIN[1][:count].clone()


def pictures(count, shape=(3, 32, 32), classes=4, seed=0):
    """Drawn 8-bit images, with labels that can be learned."""
    labels = torch.arange(count) % classes
    return scenes(labels, shape, seed).mul(255).round().div(255), labels


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def write_images(root, *names, shade=0):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (shade,) * 3).save(root / name)
