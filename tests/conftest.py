import joblib
import pytest
from hypothesis import settings

import guard
from guard.detect.probe import Stage
from guard.detect.search import Effort
from tests.support import TEST, TRAIN, network

settings.register_profile("guard", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("guard")


@pytest.fixture(scope="session")
def attack():
    return guard.attacks.BadNets(target=7, size=3, position="top_right", seed=11)


@pytest.fixture(scope="session")
def poisoned(attack):
    return attack.poison(TRAIN, 0.1)


@pytest.fixture(scope="session")
def plain(poisoned):
    return guard.Plain(network()).fit(poisoned, epochs=10, verbose=0)


@pytest.fixture(scope="session")
def defended(poisoned):
    return guard.Defend(network()).fit(poisoned, epochs=10, verbose=0)


@pytest.fixture(scope="session")
def detector():
    return guard.Detect(shadows=6).fit(TEST, verbose=0)


@pytest.fixture(scope="session")
def plain_onnx(plain, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "plain.onnx"
    plain.export_onnx(path)
    return path


@pytest.fixture
def quick_shadows(monkeypatch):
    """Make a detector's fit take seconds, for tests that need no power. It holds in this process only."""
    stages = Stage({"patch": Effort(100, 1), "scatter": Effort(20, 0)}), Stage(generations=1)
    monkeypatch.setattr(guard.detect.detect, "STAGES", stages)
    monkeypatch.setattr(guard.detect.shadows, "STEPS", 20)
    monkeypatch.setattr(guard.detect.shadows, "TRIES", 1)
    monkeypatch.setattr(guard.detect.forest, "TREES", 50)
    with joblib.parallel_config(n_jobs=1):
        yield
