import csv
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import guard
from guard.cli import main, output
from guard.training import loop
from guard.trap import Report
from tests.cli.pages import page_data
from tests.support import few, same_weights


def rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_poisoned_files_are_named_beside_the_model(untrusted, guard_json, capsys):
    assert main(["defend", str(untrusted), "--backbone", "convnet6", "--epochs", "1", "--out", "out"]) == 0
    progress = capsys.readouterr().err
    assert progress.index("1,200 images in 10 classes") < progress.index("Epoch 1/1")
    found, truth = rows("out/suspects.csv"), rows(untrusted / "poisoned.csv")
    named, poison = ({row["file"] for row in table} for table in (found, truth))
    assert poison <= named and len(poison) >= 0.85 * len(named)
    assert sorted(int(row["index"]) for row in found) == guard.load("out/model.guard").report.suspects
    assert len(rows("out/history.csv")) == 1 and not Path("out", output.UNFINISHED).exists()
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert len(page_data("out")["groups"][0]["samples"]) == len(found) and page.count("<svg") == 2


@pytest.fixture
def small(tmp_path):
    x, y = few(100)
    np.savez(tmp_path / "d.npz", x_train=x.mul(255).byte()[:, 0], y_train=y, x_test=x[:50, 0], y_test=y[:50])
    return ["defend", str(tmp_path / "d.npz"), "--backbone", "convnet6", "--epochs", "16", "--out"]


def test_earlier_output_is_replaced_only_when_asked(small, guard_json):
    Path("out").mkdir()
    Path("out/report.html").write_text("mine")
    Path("out/notes").touch()
    code, data = guard_json(*small, "out")
    assert code == 2 and "--overwrite" in data["error"] and Path("out/report.html").read_text() == "mine"
    assert guard_json(*small, "out", "--overwrite", "--epochs", 1)[0] == 0 and Path("out/notes").exists()


def test_only_guards_own_onnx_file_is_ever_removed(small, guard_json, monkeypatch):
    monkeypatch.setattr(guard.Defend, "export_onnx", lambda model, path: path.write_text("exported"))
    monkeypatch.setattr(guard.Defend, "_audit", lambda *_: Report(np.zeros(100), few(100)[1].numpy()))
    command, export = [*small, "out", "--overwrite", "--epochs", 1], Path("out/model.onnx")
    assert guard_json(*command, "--onnx")[0] == 0 and export.read_text() == "exported"
    assert guard_json(*command)[0] == 0 and not export.exists()
    export.write_text("mine")
    assert guard_json(*command)[0] == 0 and "Move it away" in guard_json(*command, "--onnx")[1]["error"]
    assert export.read_text() == "mine"


def test_a_rerun_after_a_kill_and_ctrl_c_ends_with_the_same_weights(small, guard_json, capsys, monkeypatch):
    with subprocess.Popen([sys.executable, "-m", "guard", *small, "out"], stderr=subprocess.PIPE) as run:
        next(line for line in run.stderr if line.startswith(b"Epoch 2/"))
        run.kill()
    assert "other options" in guard_json(*small, "out", "--seed", 5)[1]["error"]
    with monkeypatch.context() as patch:
        patch.delattr(guard.Defend, "_audit")  # It must not search again.
        patch.setattr(loop, "say", lambda line: signal.default_int_handler(signal.SIGINT, None))
        assert main([*small, "out"]) == 130 and "Traceback" not in capsys.readouterr().err
    assert main([*small, "out"]) == 0 and "Epoch 1/" not in capsys.readouterr().err
    assert main([*small, "whole"]) == 0
    assert same_weights(guard.load("out/model.guard"), guard.load("whole/model.guard"))


def test_a_run_that_failed_while_writing_is_completed_without_training(
    small, guard_json, monkeypatch, capsys
):
    def full(*arguments):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(output, "write_json", full)
        assert guard_json(*small, "out", "--epochs", 2)[0] == 2
    assert main([*small, "out", "--epochs", "2"]) == 0 and "Epoch" not in capsys.readouterr().err
    assert len(rows("out/history.csv")) == 2 and Path("out/summary.json").exists()


def test_two_runs_cannot_share_a_folder(small, guard_json):
    with output.workspace(Path("out", output.UNFINISHED), "first", False):
        assert "Another run" in guard_json(*small, "out")[1]["error"]
