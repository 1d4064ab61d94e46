import multiprocessing
import os

import joblib
import pytest
import torch
from distributed import Client

import guard
from guard.detect import pool, shadows
from tests.support import PATCHES_ALONE, TEST, pictures, shorten_fit

CLEAN = TEST[0][:120], TEST[1][:120]


@pytest.fixture
def alone(monkeypatch):
    """A very short fit, by one job in this process."""
    shorten_fit(monkeypatch.setattr)
    return guard.Detect(shadows=4).fit(CLEAN, jobs=1)


def same(first, second):
    return (first.meta.refinements, first.meta.accuracy) == (second.meta.refinements, second.meta.accuracy)


def test_an_interrupted_fit_trains_only_the_missing_shadows(alone, tmp_path, monkeypatch):
    trained, train = [], pool.ShadowRecipe.train

    def counting(*arguments):
        trained.append(arguments)
        if len(trained) == 3:
            raise KeyboardInterrupt
        return train(*arguments)

    monkeypatch.setattr(pool.ShadowRecipe, "train", counting)
    with pytest.raises(KeyboardInterrupt):
        guard.Detect(shadows=4).fit(CLEAN, cache=tmp_path)
    assert same(guard.Detect(shadows=4).fit(CLEAN, cache=tmp_path), alone) and len(trained) == 9
    assert not same(guard.Detect(shadows=4).fit((1 - CLEAN[0], CLEAN[1]), cache=tmp_path), alone)


def test_threads_give_the_same_shadows(alone):
    with joblib.parallel_config("threading", n_jobs=2):
        assert same(guard.Detect(shadows=4).fit(CLEAN), alone)


@pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="The workers inherit the patches.")
def test_two_processes_share_the_work_and_give_the_same_shadows(alone, monkeypatch, tmp_path):
    train, both, seen = pool.ShadowRecipe.train, multiprocessing.Barrier(2), set()

    def signed(*arguments):
        if not seen:
            seen.add(os.getpid())
            (tmp_path / str(os.getpid())).touch()
            both.wait(60)  # So that one process cannot take every shadow.
        return train(*arguments)

    monkeypatch.setattr(pool.ShadowRecipe, "train", signed)
    with joblib.parallel_config("multiprocessing"):
        assert same(guard.Detect(shadows=4).fit(CLEAN, jobs=2), alone)
    assert len(list(tmp_path.iterdir())) == 2 and not seen


def test_the_default_backend_makes_them_in_fresh_processes(alone, monkeypatch):
    monkeypatch.setattr(pool.ShadowRecipe, "train", None)  # Only in this process is training broken.
    with joblib.parallel_config("loky", initializer=shorten_fit):
        assert same(guard.Detect(shadows=4).fit(CLEAN, jobs=2), alone)


def test_a_dask_cluster_makes_the_shadows_and_fills_the_cache(alone, tmp_path, monkeypatch):
    monkeypatch.setattr(pool.ShadowRecipe, "train", None)  # Only in this process is training broken.
    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
        client.run(shorten_fit)
        monkeypatch.chdir(tmp_path)
        with joblib.parallel_config("dask"):
            spread = guard.Detect(shadows=4).fit(CLEAN, cache="shadows")
    assert same(guard.Detect(shadows=4).fit(CLEAN, cache=tmp_path / "shadows", jobs=1), spread)
    assert same(spread, alone)


@pytest.mark.parametrize(
    ("classes", "shape", "unbalanced"),
    [(2, (3, 16, 16), False), (5, (1, 16, 16), True), (200, (3, 16, 16), False), (3, (3, 50, 70), False)],
)
def test_any_number_of_classes_and_any_size_work(monkeypatch, classes, shape, unbalanced):
    shorten_fit(monkeypatch.setattr, PATCHES_ALONE)
    images, labels = pictures(400 if unbalanced else max(100, classes), shape, classes)
    kept = (labels == 0) | (torch.arange(400) < 50) if unbalanced else labels >= 0
    detector = guard.Detect(shadows=4).fit((images[kept], labels[kept]), pictures(200, (3, 8, 8), 10))
    known = images.flatten(1)

    def nearest(x):
        distances = torch.cdist(x.flatten(1), known)
        scores = torch.zeros(len(x), classes).scatter_reduce(
            1, labels.expand(len(x), -1), -distances, "amax", include_self=False
        )
        scores[x[:, :, :2, :2].flatten(1).sub(0.5).abs().min(1).values > 0.499, 1] += 100
        return scores

    verdict = detector.scan(nearest)
    assert verdict.queries <= detector.meta.probe.most_queries(PATCHES_ALONE)
    assert verdict.reach["patch"] > 0.9 and verdict.target == 1


def test_a_shadow_is_measured_on_images_that_lack_its_last_classes():
    labels = torch.arange(40) % 4
    images = labels.view(-1, 1, 1, 1).expand(-1, 1, 12, 12) / 10
    shifted = lambda x: torch.eye(6)[(x[:, 0, 0, 0] * 10).round().long() + 2]  # noqa: E731
    assert shadows.measure(shifted, (images, labels), 6).accuracy == 0
