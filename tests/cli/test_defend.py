import csv
import shutil
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import guard
from guard.cli import main, output
from tests.support import few, same_weights

HOSTILE = "=1+1<img src=x onerror=alert(1)>[red]"


@pytest.fixture(scope="module")
def untrusted(photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("copy") / "data"
    assert main(["poison", str(photos), "--target", "six", "--option", "size=3", "--out", str(root)]) == 0
    return root


def rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_poisoned_files_are_named_and_names_stay_text(untrusted, tmp_path, guard_json):
    data = shutil.copytree(untrusted / "train", tmp_path / "data")
    (data / "six").rename(data / HOSTILE)
    before = {path: path.read_bytes() for path in data.rglob("*.png")}
    code, summary = guard_json("defend", "data", "--backbone", "convnet6", "--epochs", 2, "--out", "out")
    assert (
        code == 0
        and summary["poisoned"]
        and [summary["class_names"][t] for t in summary["targets"]] == [HOSTILE]
    )
    assert {path: path.read_bytes() for path in data.rglob("*") if path.is_file()} == before
    found, truth = rows("out/suspects.csv"), rows(untrusted / "poisoned.csv")
    named, poison = ({Path(row["file"]).name for row in table} for table in (found, truth))
    assert poison <= named and len(poison) >= 0.85 * len(named)
    assert sorted(int(row["index"]) for row in found) == guard.load("out/model.guard").report.suspects
    assert all(
        (data / row["file"]).exists() and row["file"][0] != "=" and row["label"][0] == "'" for row in found
    )
    assert len(rows("out/history.csv")) == 2 and not Path("out", output.UNFINISHED).exists()

    tags, text, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        text.append,
    )
    page.feed(Path("out/report.html").read_text(encoding="utf-8"))
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) > 20 and all(source.startswith("data:image/png") for source in sources)
    assert (
        HOSTILE in "".join(text)
        and "Estimated trigger" in text
        and [tag for tag, _ in tags].count("svg") == 2
    )


@pytest.fixture
def small(tmp_path):
    x, y = few(200)
    np.savez(tmp_path / "d.npz", x_train=x.mul(255).byte()[:, 0], y_train=y, x_test=x[:50, 0], y_test=y[:50])
    return ["defend", str(tmp_path / "d.npz"), "--backbone", "convnet6", "--epochs", "12", "--out"]


def test_earlier_output_is_replaced_only_when_asked(small, guard_json):
    Path("out").mkdir()
    Path("out/report.html").write_text("mine")
    Path("out/notes").touch()
    code, data = guard_json(*small, "out")
    assert code == 2 and "--overwrite" in data["error"] and Path("out/report.html").read_text() == "mine"
    assert guard_json(*small, "out", "--overwrite", "--epochs", 1)[0] == 0 and Path("out/notes").exists()


def heed_ctrl_c():
    """A shell's background job, as this may be, hands down an order to ignore it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_rerun_after_a_signal_ends_with_the_same_weights(small, guard_json, capsys, stop, code):
    with subprocess.Popen(
        [sys.executable, "-m", "guard", *small, "out"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=heed_ctrl_c,
    ) as run:
        next(line for line in run.stderr if line.startswith("Epoch 3/"))
        run.send_signal(stop)
        assert "Traceback" not in run.stderr.read() and run.wait() == code
    assert "other options" in guard_json(*small, "out", "--seed", 5)[1]["error"]
    assert main([*small, "out"]) == 0 and "Epoch 2/" not in capsys.readouterr().err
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
