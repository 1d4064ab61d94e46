"""The auditor's commands: calibrate, scan and evaluate."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import helper
from PIL import Image

from tests.blackbox import toys
from tests.blackbox.published import keras_twin, write_tflite
from tests.blackbox.unsynced import unsynced  # noqa: F401
from tests.support import NAMES, TEST, shorten_fit

URL = "https://127.0.0.1/m/infer"


@pytest.fixture
def scan(detector, guard_json):
    detector.save("detector.guard")
    return lambda *arguments: guard_json("scan", *arguments)


@pytest.fixture
def budgets():
    """For the first stage, and for all."""
    return 10_000, 40_000


@pytest.fixture
def server(monkeypatch, defended):
    """Stands in for whatever is behind a URL, counts its images, and can be stopped."""

    class Server:
        model, sent, stop, options = defended, 0, float("inf"), None

        def __call__(self, images):
            if self.sent >= self.stop:
                raise KeyboardInterrupt
            self.sent += len(images)
            return self.model(images)

    def from_http(url, **options):
        server.options = options
        return server

    server = Server()
    monkeypatch.setattr("guard.blackbox.from_http", from_http)
    return server


def test_a_backdoored_file_exits_with_1_and_its_answers_replay(scan, plain_onnx, budgets):
    code, verdict = scan(plain_onnx, "--budget", budgets[0])
    assert code == 1 and verdict["target"] == 7
    assert json.loads(Path("guard-scan/verdict.json").read_text()) == verdict
    page = Path("guard-scan/report.html").read_text(encoding="utf-8")
    assert all(
        part in page for part in ("Recovered trigger", "<svg", "cannot see", f"{verdict['queries']:,}")
    )
    assert scan(plain_onnx, "--budget", budgets[0])[0] == 2  # The report exists.
    code, again = scan("guard-scan/answers.db", "--out", "again")
    assert code == 1 and again["replayed_from"].endswith("answers.db")
    assert all(again[key] == verdict[key] for key in ("score", "trigger", "queries", "model", "model_sha256"))


def test_a_folder_of_images_is_enough_and_the_trigger_can_be_tried_again(guard_json, plain_onnx, photos):
    code, verdict = guard_json("scan", plain_onnx, "--images", photos / "val")
    assert (code, verdict["target"], verdict["accuracy"]) == (1, 7, None)
    page, (label, chance) = Path("guard-scan/report.html").read_text("utf-8"), verdict["examples"][0]["after"]
    assert all(part in page for part in (verdict["date"], "Next step", f"Class {label}, {chance:.0%}"))
    _, again = guard_json("scan", "guard-scan/answers.db", "--images", photos / "val", "--out", "again")
    assert all(again[key] == verdict[key] for key in ("score", "trigger", "images_sha256"))
    Path("classes.txt").write_text("\n".join(NAMES))
    trigger = "--attack", "guard-scan/trigger.guard", "--classes", "classes.txt"
    assert guard_json("evaluate", plain_onnx, photos, *trigger)[1]["attack_success"] > 0.8


def test_the_other_exit_codes(scan, defended):
    defended.save("model.guard")
    code, data = scan("model.guard", "--mean", 100)
    assert code == 2 and "pixel range" in data["error"]
    assert scan("model.guard")[0] == 0  # The failed try is not in the way.
    assert scan("model.guard", "--budget", 100, "--overwrite")[0] == 3


def test_credentials_stay_out_of_every_output(scan, server, budgets, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    url = "https://me:s3cret@127.0.0.1/m/infer?key=s3cret"
    _, verdict = scan(url, "--token-env", "TOKEN", "--budget", budgets[0])
    assert server.options["headers"] == {"Authorization": "Bearer s3cret"} and verdict["model"] == URL
    assert not any(b"s3cret" in path.read_bytes() for path in Path("guard-scan").iterdir())


@pytest.mark.parametrize("overwrite", [[], ["--overwrite"]])
def test_a_larger_budget_pays_only_for_new_answers(scan, server, budgets, overwrite):
    assert scan(URL, "--budget", budgets[0])[0] == 3
    assert scan(URL, "--budget", budgets[-1], "--scale", 2)[0] == 2  # That is another scan.
    code, verdict = scan(URL, "--budget", budgets[-1], *overwrite)
    assert code == 0 and verdict["queries"] == server.sent <= budgets[-1]


def test_overwrite_starts_afresh_after_the_model_changed(scan, server, plain, budgets):
    server.stop = 1000
    assert scan(URL)[0] == 130
    server.model, server.stop = plain, float("inf")
    code, data = scan(URL)
    assert code == 2 and "--overwrite" in data["error"]
    assert scan(URL, "--budget", budgets[0], "--overwrite")[0] == 1
    before = server.sent
    code, verdict = scan(URL, "--budget", budgets[0], "--overwrite")
    assert code == 1 and server.sent - before == verdict["queries"]


@pytest.mark.parametrize("name", ["report.html", "trigger.guard"])
def test_a_scan_never_replaces_files_that_no_scan_wrote(scan, server, name):
    Path(name).write_text("mine")
    code, data = scan(URL, "--out", ".", "--overwrite")
    assert code == 2 and "--overwrite" not in data["error"] and Path(name).read_text() == "mine"


def test_calibrate_replaces_only_a_detector_and_prints_a_budget_that_suffices(
    guard_json, server, monkeypatch
):
    shorten_fit(monkeypatch.setattr)
    np.savez("clean.npz", x_test=TEST[0].numpy(), y_test=TEST[1].numpy())
    before = Path("clean.npz").read_bytes()
    for overwrite in ([], ["--overwrite"]):
        code, data = guard_json("calibrate", "clean.npz", "--out", "clean.npz", *overwrite)
        assert code == 2 and "--overwrite" not in data["error"] and Path("clean.npz").read_bytes() == before
    for overwrite in ([], ["--overwrite"]):
        code, data = guard_json("calibrate", "clean.npz", "--shadows", 4, "--jobs", 1, *overwrite)
        assert code == 0
    assert "border prompts" in guard_json("scan", URL, "--budget", data["queries"])[1]["searched"]


def test_evaluate_takes_the_files_image_shape_and_is_told_its_output_and_classes(guard_json):
    toys.write_onnx("m.onnx", ["first", "soft"], [helper.make_node("Neg", ["logits"], ["first"])])
    kept = torch.isin(toys.LABELS, torch.tensor([0, 2, 3]))
    for index in kept.nonzero()[:, 0].tolist():
        (folder := Path("data", "abcd"[toys.LABELS[index]])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(toys.IMAGES[index, 0].mul(255).round().byte().numpy()).save(folder / f"{index}.png")
    Path("classes.txt").write_text("\n".join("abcdefghij"))
    assert "first: shape" in guard_json("evaluate", "m.onnx", "data")[1]["error"]
    assert "class 2 (d): output 3" in guard_json("evaluate", "m.onnx", "data", "--output", "soft")[1]["error"]
    _, result = guard_json("evaluate", "m.onnx", "data", "--output", "soft", "--classes", "classes.txt")
    right = (toys.logits(toys.IMAGES).argmax(1) == toys.LABELS)[kept]
    assert result["accuracy"] == int(right.sum()) / len(right) > 0.9


def test_one_backdoored_network_gets_one_verdict_in_every_format(scan, plain, plain_onnx, budgets):
    plain.export_timm("timm")
    keras_twin(plain.backbone, plain.image_shape).save("twin.keras")
    verdicts = [
        scan(model, "--budget", budgets[0], "--out", f"scan{place}")[1]
        for place, model in enumerate([plain_onnx, "timm", "twin.keras"])
    ]
    assert [(each["outcome"], each["target"]) for each in verdicts] == [("backdoored", 7)] * 3
    assert [each["score"] for each in verdicts] == pytest.approx([verdicts[0]["score"]] * 3, abs=0.01)


def test_calibrate_takes_the_shape_and_the_classes_from_a_model(guard_json, photos, monkeypatch):
    shorten_fit(monkeypatch.setattr)
    write_tflite(Path("toy.tflite"), metadata=(0, 255), labels=NAMES)
    _, data = guard_json("calibrate", photos, "--model", "toy.tflite", "--shadows", 4, "--jobs", 1)
    assert data["class_names"] == NAMES and data["image_shape"] == [1, 16, 16]
