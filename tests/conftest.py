import os

# The suite runs as single-threaded workers, and so do the processes that its tests start.
os.environ["OMP_NUM_THREADS"] = "1"
# No test downloads weights, or finds any that were downloaded.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=os.path.join(os.path.dirname(__file__), "no_weights"))

import cloudpickle
import joblib
import pytest
import torch
from filelock import FileLock
from hypothesis import settings

import guard
from tests.support import PATCHES_ALONE, TEST, TRAIN, network, shorten_fit

torch.set_num_threads(1)
settings.register_profile("guard", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("guard")


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A folder that all the workers of this run share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def once(run_folder):
    """``once(name, make)`` returns a copy of ``make()``, which only the first worker to ask has to call."""

    def get(name, make):
        path = run_folder / f"{name}.pickle"
        with FileLock(f"{path}.lock"):
            if not path.exists():
                path.write_bytes(cloudpickle.dumps(make()))
        return cloudpickle.loads(path.read_bytes())

    return get


@pytest.fixture(scope="session")
def attack():
    return guard.attacks.BadNets(target=7, size=3, position="top_right", seed=11)


@pytest.fixture(scope="session")
def poisoned(attack):
    return attack.poison(TRAIN, 0.1)


@pytest.fixture(scope="session")
def plain(poisoned, once):
    return once("plain", lambda: guard.Plain(network()).fit(poisoned, epochs=10, verbose=0))


@pytest.fixture(scope="session")
def defended(poisoned, once):
    return once("defended", lambda: guard.Defend(network()).fit(poisoned, epochs=10, verbose=0))


@pytest.fixture(scope="session")
def detector(once):
    """Four shadows of each kind, which were searched for patches alone. Its scans are whole ones."""

    def fit():
        with pytest.MonkeyPatch.context() as patch:
            shorten_fit(patch.setattr, PATCHES_ALONE, steps=120)
            return guard.Detect(shadows=4).fit(TEST, jobs=1, verbose=0)

    return once("detector", fit)


@pytest.fixture(scope="session")
def plain_onnx(plain, run_folder, once):
    path = run_folder / "plain.onnx"
    once("plain-onnx", lambda: plain.export_onnx(path))
    return path


@pytest.fixture
def quick_shadows(monkeypatch):
    """Make a detector's fit take a second, for tests that need little power. In this process only."""
    shorten_fit(monkeypatch.setattr, PATCHES_ALONE, steps=20)
    with joblib.parallel_config(n_jobs=1):
        yield
