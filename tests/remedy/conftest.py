import pytest
import torch

from guard.remedy import repair, search
from guard.seeding import seeded


@pytest.fixture
def hasty(monkeypatch):
    """Repairs that only go through the motions."""
    monkeypatch.setattr(repair, "EPOCH_LENGTH", 64)
    monkeypatch.setattr(repair, "SUSPECT_LENGTH", 8)
    monkeypatch.setattr(search, "FAMILIES", {k: search.FAMILIES[k] for k in ("patch", "wave", "turn")})
    monkeypatch.setattr(search, "IMAGES_PER_STEP", 1)


@pytest.fixture
def encoder():
    with seeded(0):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 48))
