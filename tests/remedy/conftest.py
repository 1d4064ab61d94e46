import pytest
import torch

from guard.seeding import seeded
from tests.remedy.hurry import hurry_repair


@pytest.fixture
def hasty(monkeypatch):
    hurry_repair(monkeypatch.setattr)


@pytest.fixture
def encoder():
    with seeded(0):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 48))
