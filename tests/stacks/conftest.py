import pytest


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """``load_dataset`` would otherwise report each use to the Hub."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
