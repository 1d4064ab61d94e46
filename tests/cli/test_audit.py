import csv
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import guard
from guard.cli import audit
from guard.trap import Finding, Report
from tests.cli.pages import page_data
from tests.support import few

HOSTILE = "=1+1<img src=x onerror=alert(1)>[red]"


def rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def contents(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in Path(root).rglob("*.png")}


def test_poison_in_every_part_is_named_and_left_out_of_the_copy(untrusted, guard_json):
    data = Path(shutil.copytree(untrusted, "data", ignore=shutil.ignore_patterns("*.*[!g]")))
    poison = [row["file"] for row in rows(untrusted / "poisoned.csv")]
    # Five poisoned images are too few to be found by themselves, and one class cannot be searched at all.
    for part in ("val", "test"):
        (data / part / "six").mkdir(parents=True, exist_ok=True)
        for _ in range(5):
            poison.append(f"{part}/six/moved-{len(poison)}-{Path(poison[0]).name}")
            (data / poison.pop(0)).rename(data / poison[-1])
    for part in ("train", "val", "test"):
        (data / part / "six").rename(data / part / HOSTILE)
    poison, before = {name.replace("six", HOSTILE) for name in poison}, contents(data)

    code, summary = guard_json("audit", "data", "--out", "out", "--copy-to", "clean")
    assert code == 1 and [summary["class_names"][t] for t in summary["targets"]] == [HOSTILE]
    found = rows("out/suspects.csv")
    named = {row["file"] for row in found if row["decision"] == "auto-drop"}
    assert poison <= named and all(HOSTILE in name for name in named)
    honest = Counter(name.partition("/")[0] for name in named - poison)
    assert honest["train"] <= 0.15 * len(poison) and honest["val"] < 61 / 3  # Of the honest sixes.
    assert all(row["file"].startswith(row["split"]) and row["label"][0] == "'" for row in found)
    assert contents(data) == before
    assert contents("clean") == {name: content for name, content in before.items() if name not in named}
    assert sorted(path.name for path in Path("clean").iterdir()) == [
        "train",
        "val",
    ]  # The test part was all poison.
    kept = {Path(row["file"]).relative_to(data.absolute()).as_posix() for row in rows("out/keep.csv")}
    assert kept == set(before) - named
    report = guard.load("out/report.guard")
    assert {report.files[i] for i in report.suspects} == {str(data / n) for n in named if n[:5] == "train"}
    groups = page_data("out")["groups"]
    assert {group["name"] for group in groups} == {f"{HOSTILE} ({part})" for part in ("train", "val", "test")}
    assert sum(len(group["samples"]) for group in groups) == len(found)


@pytest.fixture
def declared(guard_json, monkeypatch):
    """Arrays in d.npz, and a list that holds what the search is to find in them."""
    x, y = few(20)
    np.savez("d.npz", x_train=x, y_train=y)
    findings = []
    monkeypatch.setattr(audit, "audit", lambda data, **_: Report(np.zeros(20), data.labels.numpy(), findings))
    return findings


@pytest.mark.parametrize("kept", [True, False])
def test_doubt_exits_with_3_and_the_copy_follows_the_report(declared, guard_json, kept):
    declared.append(Finding([int(few()[1][4])], np.array([4]), "doubtful", "unconfirmed", kept))
    code, summary = guard_json("audit", "d.npz", "--out", "out", "--copy-to", "clean")
    assert code == 3 and summary["suspects"] == []
    assert [(row["index"], row["decision"]) for row in rows("out/suspects.csv")] == [
        ("4", "auto-keep" if kept else "auto-drop")
    ]
    keep = [int(row["index"]) for row in rows("out/keep.csv")]
    assert (4 in keep) == kept and np.array_equal(np.load(summary["copy"])["x_train"], few(20)[0][keep])


def test_nothing_of_the_users_is_replaced(declared, guard_json):
    assert guard_json("audit", "d.npz", "--out", "out", "--copy-to", "clean")[0] == 0
    Path("out/keep.csv").write_text("path,label\na.png,cat\n")
    for line, cause in {
        "d.npz --out out": "add --overwrite",
        "d.npz --out out --overwrite --copy-to clean": "is not empty",
        "d.npz --out new/out --copy-to new": "inside --copy-to",
        "out/keep.csv --out out --overwrite": "would replace the data",
    }.items():
        code, data = guard_json("audit", *line.split())
        assert code == 2 and cause in data["error"]
    assert guard_json("audit", "d.npz", "--out", "out", "--overwrite")[0] == 0
