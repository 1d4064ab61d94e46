"""Run the commands of the two walk-throughs, in order, with less work than their defaults."""

import re
import shlex
from pathlib import Path

import torch

import guard
from tests.support import NAMES

DOCS = Path(__file__).parents[2] / "docs"
LESS_WORK = {"defend": ["--backbone", "convnet6", "--epochs", "8"], "calibrate": ["--shadows", "4"]}


def run_page(name, guard_json):
    blocks = re.findall(r"```sh\n(.*?)```", (DOCS / name).read_text(encoding="utf-8"), re.DOTALL)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    return [guard_json(*words[1:], *LESS_WORK.get(words[1], [])) for words in lines if words[0] == "guard"]


def test_the_engineers(photos, guard_json):
    Path("photos").symlink_to(photos)
    results = run_page("engineer.md", guard_json)
    assert [code for code, _ in results] == [0] * 5
    real, measured, poison, drill, attacked = (data for _, data in results)
    assert real["outcome"] == "no backdoor found" and measured["accuracy"] > 0.9
    assert len({row["file"] for row in drill["suspects"]} ^ set(poison["poisoned"])) <= 6
    assert attacked["attack_success"] < 0.05 and attacked["target_accuracy"] > 0.8


def test_the_auditors(photos, guard_json, quick_shadows, plain):
    class Vendor(torch.nn.Module):
        """Takes ImageNet's normalisation, and sorts its classes by name."""

        def forward(self, x):
            return plain(x[:, :1] * 0.229 + 0.485)[:, [NAMES.index(name) for name in sorted(NAMES)]]

    Path("clean").symlink_to(photos / "val")
    vendor = guard.Plain(Vendor())
    vendor.backbone.plain, vendor.image_shape = plain, [3, 16, 16]
    vendor.export_onnx("vendor.onnx")
    (fitted, _), (found, verdict), (replayed, again) = run_page("auditor.md", guard_json)
    assert fitted == 0 and found == replayed and verdict["accuracy"] > 0.9
    assert again["score"] == verdict["score"] and verdict["class_names"] == sorted(NAMES)
