"""Files of earlier releases open whole, and a small file cannot ask for much.

Everything in saved/ that ends in 4 was written by version 0.4.0, and the figures here are what it gave.
"""

import lzma
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

import guard
from guard import storage
from guard.seeding import digest
from guard.storage.kinds import FIELDS
from tests.blackbox.unsynced import unsynced  # noqa: F401
from tests.support import TEST, few

SAVED = Path(__file__).parent / "saved"


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_models_of_every_earlier_format_open(version):
    model = guard.load(SAVED / f"model-{version}.guard")
    report = model.report
    assert (
        report.targets == [7] and digest(report.suspects) == "4f5625cfa67183e9" and len(report.keep) == 1076
    )
    assert len(model.history.history["loss"]) == 10 and model.objective == "guided"
    assert model.evaluate(TEST).accuracy > 0.9


def rewritten(name, kind, path, version=storage.FORMAT_VERSION, **changes):
    fields, tensors = storage.load(SAVED / name, kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage.files, "FORMAT_VERSION", version)
        storage.save(path, kind, fields | changes, tensors)
    return path


def test_an_old_reports_doubts_become_statuses_and_are_saved_again():
    old = {"targets": [1], "clean_label_targets": [1], "doubtful": [2], "class_names": None, "unindexed": ""}
    fields = {"class": "Defend", "objective": "guided", "alpha": 1.0, "report": old}
    scores = {"scores": torch.tensor([0.0, 0.9, 0.4, torch.nan])}
    fields, tensors = storage.migrations.migrate("model", 4, fields, scores)
    report = guard.trap.Report._from_parts(fields["report"], storage.unnest("report", tensors))
    report = guard.trap.Report._from_parts(*report._to_parts())
    assert report.status.tolist() == ["fit", "poisoned", "doubtful", "unread"] and report.keep == [0, 2]
    assert (report.targets, report.clean_label_targets, report.doubtful) == ([1], [1], [2])


def test_a_detector_of_format_4_replays_the_answers_that_it_saved(tmp_path):
    (tmp_path / "answers.db").write_bytes(lzma.decompress((SAVED / "answers-4.db.xz").read_bytes()))
    guard.Detect(SAVED / "detector-4.guard").save(tmp_path / "again")
    verdict = guard.Detect(tmp_path / "again").replay(tmp_path / "answers.db", budget=12_000)
    assert (verdict.outcome, verdict.target) == ("backdoored", 7)
    assert verdict.score == pytest.approx(0.9022, abs=1e-3)
    verdict.trigger.save(tmp_path / "trigger")
    assert torch.equal(guard.load(tmp_path / "trigger").apply(TEST[0]), verdict.trigger.apply(TEST[0]))


def test_a_scan_that_version_0_4_began_goes_on_with_all_of_its_questions(tmp_path):
    (path := tmp_path / "answers.db").write_bytes(lzma.decompress((SAVED / "answers-4.db.xz").read_bytes()))
    with closing(sqlite3.connect(path)) as db:
        db.executescript("DELETE FROM answers; UPDATE spent SET images = 0;")
    detector = guard.Detect(SAVED / "detector-4.guard")
    pixels, labels = (
        detector.meta.probe.images.mul(255).round().double().flatten(1),
        detector.meta.probe.labels,
    )
    means = torch.stack([pixels[labels == label].mean(0).round() for label in range(10)])

    def nearest_mean(x):  # In whole numbers, so that every machine agrees.
        return (
            (2 * x.mul(255).round().double().flatten(1) @ means.T - means.square().sum(1)) // 4096 / 8
        ).float()

    verdict = detector.scan(nearest_mean, answers=path, verbose=0)
    reach = {
        "patch": 0.0781,
        "scatter": 0.024,
        "overlay": 0.0169,
        "bend": 0.0732,
        "stamp": 0.0594,
        "fringe": 0.0671,
    }
    assert {key: verdict.reach[key] for key in reach} == pytest.approx(reach, abs=1e-4)
    assert verdict.outcome == "no backdoor found" and verdict.score == pytest.approx(0.0155, abs=0.005)
    with pytest.raises(ValueError, match="the detector that they were saved with"):
        guard.Detect().replay(path, images=TEST[0])


def test_a_detector_of_format_4_scans_by_todays_method(plain):
    verdict = guard.Detect(SAVED / "detector-4.guard").scan(plain, verbose=0)
    assert (verdict.outcome, verdict.target) == ("backdoored", 7) and verdict.queries < 10_000


def test_an_attack_of_format_4_keeps_what_it_learned():
    attack, (images, labels) = guard.attacks.load(SAVED / "attack-4.guard"), few(64)
    poisoned = attack.poison((images, labels), 0.25)
    assert (attack.name, attack.target, poisoned.indices[:4]) == ("dynamic", 3, [0, 18, 21, 25])
    change = sum(float((poisoned[index][0] - images[index]).abs().sum()) for index in poisoned.indices)
    assert change == pytest.approx(52.15, abs=0.05)


@pytest.mark.parametrize(("version", "changes"), [(1, {}), (3, {}), (4, {"ranked": True})])
def test_an_older_detector_must_be_fitted_again(version, changes, tmp_path):
    with pytest.raises(ValueError, match="Fit it again"):
        guard.Detect(rewritten("detector-4.guard", "detector", tmp_path / "d", version, **changes))


def test_what_is_written_has_exactly_the_declared_fields(defended, tmp_path):
    for kind, saved in {"model": defended, "report": defended.report}.items():
        saved.save(tmp_path / kind)
        assert set(storage.load(tmp_path / kind, kind)[0]) == set(FIELDS[kind])


def convnet(**arguments):
    return {"name": "convnet6", "arguments": {"in_chans": 1, "num_classes": 10} | arguments}


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("model", {"image_shape": [1, 15_000, 15_000]}, "15,000 pixels a side, and the limit is 4,096"),
        ("model", {"preprocess": {"mean": [0], "std": [1], "size": [15_000, 9]}}, "15,000 pixels"),
        ("model", {"preprocess": {"mean": [0], "std": [1], "size": 15_000}}, "15,000 pixels"),
        ("model", {"image_shape": [1000, 4000, 4000]}, "values in an image, and the limit"),
        ("model", {"blueprint": convnet(num_classes=20_000_000)}, "20,000,000 classes, and the limit"),
        ("model", {"blueprint": convnet(in_chans=20_000_000)}, "larger backbone than it has weights for"),
        ("model", {"blueprint": {"name": "test_vit", "arguments": {"depth": 10**9}}}, "larger backbone"),
        ("model", {"blueprint": {"name": "test_vit", "arguments": {"img_size": 15_000}}}, "15,000 pixels"),
        ("model", {"history": None}, "'history' is missing or damaged"),
        ("model", {"class": "Other"}, "'class' is missing or damaged"),
        ("detector", {"classes": 20_000_000}, "20,000,000 classes, and the limit"),
        ("attack", {"sizes": [1, 20_000_000]}, "20,000,000 classes, and the limit"),
    ],
)
def test_a_file_that_declares_too_much_is_refused(kind, changes, cause, tmp_path):
    load = {"model": guard.load, "detector": guard.Detect, "attack": guard.attacks.load}[kind]
    with pytest.raises(ValueError, match=cause):
        load(rewritten(f"{kind}-4.guard", kind, tmp_path / "file", **changes))
