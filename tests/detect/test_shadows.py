import joblib
import pytest
import torch

import guard
from guard.detect import study
from guard.detect.probe import Stage
from guard.detect.search import Effort
from tests.support import TEST, pictures

CLEAN = TEST[0][:120], TEST[1][:120]


def same(first, second):
    return all(
        torch.equal(a.reach, b.reach) for a, b in zip(first.meta.judges, second.meta.judges, strict=True)
    )


def test_an_interrupted_fit_trains_only_the_missing_shadows(quick_shadows, tmp_path, monkeypatch):
    whole, trained, train = guard.Detect(shadows=4).fit(CLEAN), [], study.train_shadow

    def counting(*arguments):
        trained.append(arguments)
        if len(trained) == 3:
            raise KeyboardInterrupt
        return train(*arguments)

    monkeypatch.setattr(study, "train_shadow", counting)
    with pytest.raises(KeyboardInterrupt):
        guard.Detect(shadows=4).fit(CLEAN, cache=tmp_path)
    assert same(guard.Detect(shadows=4).fit(CLEAN, cache=tmp_path), whole) and len(trained) == 5
    assert not same(guard.Detect(shadows=4).fit((1 - CLEAN[0], CLEAN[1]), cache=tmp_path), whole)


def test_threads_give_the_same_shadows(quick_shadows):
    alone = guard.Detect(shadows=4).fit(CLEAN)
    with joblib.parallel_config("threading", n_jobs=2):
        assert same(guard.Detect(shadows=4).fit(CLEAN), alone)


def test_worker_processes_fill_the_cache_for_another_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(guard.detect.detect, "STAGES", (Stage({"patch": Effort(20, 0)}, generations=1),))
    monkeypatch.setattr(guard.detect.forest, "TREES", 50)
    # Only in this process is training broken.
    monkeypatch.setattr(study, "train_shadow", None)
    parallel = guard.Detect(shadows=4).fit(CLEAN, cache=tmp_path, jobs=2)
    assert same(guard.Detect(shadows=4).fit(CLEAN, cache=tmp_path, jobs=1), parallel)


@pytest.mark.parametrize(
    ("classes", "shape", "unbalanced"),
    [(2, (3, 16, 16), False), (5, (1, 16, 16), True), (200, (3, 16, 16), False), (3, (3, 50, 70), False)],
)
def test_any_number_of_classes_and_any_size_work(quick_shadows, classes, shape, unbalanced):
    images, labels = pictures(400, shape, classes)
    kept = (labels == 0) | (torch.arange(400) < 50) if unbalanced else labels >= 0
    detector = guard.Detect(shadows=4).fit((images[kept], labels[kept]), pictures(200, classes=10))
    known = images.flatten(1)

    def nearest(x):
        distances = torch.cdist(x.flatten(1), known)
        scores = torch.zeros(len(x), classes).scatter_reduce(
            1, labels.expand(len(x), -1), -distances, "amax", include_self=False
        )
        scores[x[:, :, :2, :2].flatten(1).sub(0.5).abs().min(1).values > 0.499, 1] += 100
        return scores

    verdict = detector.scan(nearest)
    assert verdict.queries == detector.meta.probe.costs()[-1]
    assert verdict.reach["patch"] > 0.9 and verdict.target == 1
