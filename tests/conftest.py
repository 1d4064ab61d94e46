import pytest
from hypothesis import settings

import guard
from tests.support import TRAIN, network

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
