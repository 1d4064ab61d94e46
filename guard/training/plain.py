"""Training with no defence."""

from guard.training.model import Model
from guard.training.plan import Plan, Setting
from guard.training.steps import classification_step


class Plain(Model):
    """Ordinary training with no defence: the baseline to compare ``Defend`` with.

    Args:
        backbone: Any module that maps N×C×H×W images to N×K logits. It is trained in place.
        preprocess: Resizing and normalisation that the model does for itself, and is saved with.
        output: Which of the backbone's outputs holds the logits, by name or position, if that is unclear.
        seed: Fixes shuffling, augmentation and dropout.
        device: Where to train. By default CUDA or MPS, if present. The backbone returns to where it was.
    """

    def _plan(self, setting: Setting) -> Plan:
        return Plan(classification_step(setting.runner, setting.criterion(setting.found.labels)))
