"""The two filters of the Adversarial Robustness Toolbox. They need the ``benchmarks`` extra."""

import numpy as np
from torch import Tensor, nn

from guard.seeding import seeded

FILTERS = ("activation_clustering", "spectral_signatures")


def flag(name: str, backbone: nn.Module, images: Tensor, labels: Tensor, rate: float) -> list[int]:
    """Return the samples that a filter rejects, from the last hidden layer of a convnet6 trained on them.

    Both have their defaults, except that spectral signatures is told the true poison ``rate``.
    """
    from art.defences.detector.poison import ActivationDefence, SpectralSignatureDefense
    from art.estimators.classification import PyTorchClassifier

    # ART reads the output of the last layer that it is given.
    hidden = nn.Sequential(backbone.features, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    classes = backbone.num_classes
    classifier = PyTorchClassifier(
        hidden, nn.CrossEntropyLoss(), images.shape[1:], classes, device_type="cpu"
    )
    data = classifier, images.numpy(), np.eye(classes)[labels.numpy()]
    with seeded(0):
        if name == "activation_clustering":
            _, clean = ActivationDefence(*data).detect_poison()
        else:
            _, clean = SpectralSignatureDefense(*data, expected_pp_poison=rate).detect_poison()
    return np.flatnonzero(np.equal(clean, 0)).tolist()
