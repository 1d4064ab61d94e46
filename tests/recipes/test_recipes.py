import json
import sys
from functools import partial

import numpy as np
import pytest

import guard
from recipes import cifar10
from recipes.benchmarks import attacks, bench, mm_bd, settings, suspects, tables, zoo, zoo_tables
from tests.support import pictures


@pytest.fixture
def npz(tmp_path):
    images, labels = pictures(700, classes=10)
    images = images.mul(255).byte().permute(0, 2, 3, 1)
    path = tmp_path / "drawn.npz"
    np.savez(path, x_train=images[:500], y_train=labels[:500], x_test=images[500:], y_test=labels[500:])
    return str(path)


def test_the_cifar10_recipe_runs_both_halves(npz, quick_shadows, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cifar10.py", "--data", npz, "--epochs", "5", "--shadows", "4"])
    cifar10.main()
    output = capsys.readouterr().out
    assert "50 of 50" in output and "Scan's target" in output


def test_the_attack_benchmark_resumes_without_training_again(npz, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "RESULTS", tmp_path)
    monkeypatch.setattr(bench, "EPOCHS", 1)
    monkeypatch.setattr(sys, "argv", ["attacks", "--data", npz, "--cache", str(tmp_path), "--only", "blend"])
    attacks.main()
    table = tmp_path / "attacks-drawn.json"
    first = json.loads(table.read_text())
    table.unlink()
    monkeypatch.delattr(guard.training.Model, "fit")
    attacks.main()
    assert json.loads(table.read_text()) == first and 0 <= first["blend"]["attack_success"] <= 1


def test_every_attack_that_needs_no_picture_has_a_setting():
    assert set(settings.ATTACKS) == set(guard.attacks.names()) - {"custom"}


def test_the_docs_show_the_committed_results():
    page = tables.PAGE.read_text(encoding="utf-8")
    assert tables.refreshed(page) == page
    assert all(f"<!-- {path.stem} -->" in page for path in tables.RESULTS.glob("*.json"))


def test_the_zoo_is_built_scanned_and_summed_up(npz, tmp_path, quick_shadows, monkeypatch):
    entries = dict(list(suspects.manifest().items())[:2])
    (tmp_path / "manifest.json").write_text(json.dumps(entries))
    for module in (zoo, zoo_tables):
        monkeypatch.setattr(module, "ZOO", tmp_path)
    monkeypatch.setattr(zoo_tables, "IMPLANTED", 0)
    monkeypatch.setattr(mm_bd, "STEPS", 2)
    monkeypatch.setitem(suspects.IMAGES_SEEN, "convnet6", 4000)
    monkeypatch.setattr(guard, "Detect", partial(guard.Detect, shadows=4))
    options = ["--data", npz, "--external", npz, "--cache", str(tmp_path), "--only", *entries]
    monkeypatch.setattr(sys, "argv", ["zoo", *options])
    zoo.main()
    for table in zoo_tables.ZOO_TABLES.values():
        text = table(zoo_tables.joined())
        assert text.count("\n") >= 4 and "not measured" not in text
