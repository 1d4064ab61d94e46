import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import guard
from guard.detect.classifier import from_fields
from guard.trap import Report
from recipes.benchmarks import attacks, detection
from recipes.benchmarks.fitting import classifier
from recipes.benchmarks.harness import bench, population, settings
from recipes.benchmarks.tables import pages as tables
from recipes.benchmarks.tables import zoo as zoo_tables
from tests.support import pictures, shorten_fit

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture(scope="module")
def npz(tmp_path_factory):
    images, labels = pictures(600, (3, 16, 16), classes=10)
    images = images.mul(255).byte().permute(0, 2, 3, 1)
    path = tmp_path_factory.mktemp("data") / "drawn.npz"
    np.savez(path, x_train=images[:500], y_train=labels[:500], x_test=images[500:], y_test=labels[500:])
    return str(path)


@pytest.fixture(autouse=True)
def short_fit(monkeypatch):
    shorten_fit(monkeypatch.setattr)


@pytest.fixture
def recipe(monkeypatch):
    def load(name, *arguments):
        monkeypatch.syspath_prepend(RECIPES)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(RECIPES / f"{name}.py")

    return load


def test_the_cifar10_recipe_runs_both_halves(npz, recipe, capsys):
    recipe("cifar10", "--data", npz, "--epochs", "5", "--shadows", "4")["main"]()
    output = capsys.readouterr().out
    assert "50 of 50" in output and "Scan's target" in output


@pytest.mark.parametrize("name", ["cifar100", "gtsrb", "imagenet"])
def test_the_other_recipes_run_with_the_papers_schedule(npz, recipe, capsys, monkeypatch, name):
    rates, fit = [], guard.training.Model.fit

    def watched(model, *arguments, **options):
        rates.append(fit(model, *arguments, **options).history.history["learning_rate"])
        return model

    monkeypatch.setattr(guard.training.Model, "fit", watched)
    monkeypatch.setattr(guard.Defend, "_audit", lambda *_: Report(np.zeros(128), np.zeros(128, int)))
    options = (
        "--paper --published --backbone convnet6 --size 16 --images 128 --epochs 4 --shadows 4 --budget 0"
    )
    recipe(name, "--data", npz, "--external", npz, *options.split())["main"]()
    assert rates == [pytest.approx([0.1, 0.01, 0.001, 0.0001])] * 3
    output = capsys.readouterr().out
    assert "Joint" in output and "BProm" in output and output.count("inconclusive") == 6


def test_options_win_over_a_case_and_a_case_over_the_scale(recipe):
    names = recipe("cifar10", "--paper", "--vgg16", "--shadows", "7")
    options = names["parse"]("", names["USUAL"], names["QUICK"], names["PAPER"], vgg16=names["VGG16"])
    assert (options.shadows, options.sgd, options.target, options.backbone) == (7, False, 0, "vgg16.tv_in1k")


def test_the_attack_benchmark_resumes_without_training_again(npz, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "RESULTS", tmp_path)
    monkeypatch.setattr(bench, "EPOCHS", 10)
    monkeypatch.setattr(sys, "argv", ["attacks", "--data", npz, "--cache", str(tmp_path), "--only", "trojan"])
    attacks.main()
    table = tmp_path / "attacks-drawn.json"
    first = json.loads(table.read_text())
    table.unlink()
    monkeypatch.delattr(guard.training.Model, "fit")
    attacks.main()
    assert json.loads(table.read_text()) == first
    # The trigger works on the poisoned model, and not on its twin that never saw it.
    assert first["trojan"]["attack_success"] > 0.8 > 0.2 > first["trojan"]["unpoisoned"]["attack_success"]


def test_every_attack_that_needs_no_picture_has_a_setting():
    assert {*settings.ATTACKS, *guard.attacks.KINDS} == set(guard.attacks.names()) - {"custom", "composed"}


def test_the_docs_show_the_committed_results():
    pages = "".join(page.read_text(encoding="utf-8") for page in tables.PAGES)
    assert tables.refreshed(pages) == pages
    assert all(f"<!-- {path.stem} -->" in pages for path in tables.RESULTS.glob("*.json"))


def test_a_population_is_built_fitted_on_and_tested(npz, tmp_path, monkeypatch):
    monkeypatch.setattr(population, "TASKS", {"drawn": ("drawn", 32, 1)})
    monkeypatch.setattr(population, "SMALL", ("lenet",))
    monkeypatch.setattr(population, "NEW_NETWORK", "mlp")
    monkeypatch.setattr(population, "TUNING", ("badnets", "blend"))
    monkeypatch.setattr(population, "HALF", False)
    monkeypatch.setattr(population, "WORKING", 0)
    for name in ("lenet", "mlp"):
        monkeypatch.setitem(population.NETWORKS, name, (population.NETWORKS[name][0], 6000, 2e-3))
    for module in (classifier, detection, zoo_tables):
        monkeypatch.setattr(module, "ZOO", tmp_path)
    monkeypatch.setattr(classifier, "SHIPPED", tmp_path / "classifier.json")
    options = ["--data", str(Path(npz).parent), "--cache", str(tmp_path), "--models", "2"]
    for command, more in ((classifier, []), (detection, ["--shadows", "4"])):
        monkeypatch.setattr(sys, "argv", ["command", *options, *more])
        command.main()
    fitted = (tmp_path / "classifier.json").read_text()
    assert all(len(each.clean) == 2 for each in from_fields(json.loads(fitted)).values())
    assert all(table().count("\n") > 2 for table in zoo_tables.ZOO_TABLES.values())

    monkeypatch.delattr(guard.Detect, "examine")  # Fitting again costs no query.
    monkeypatch.setattr(sys, "argv", ["command", *options])
    classifier.main()
    assert (tmp_path / "classifier.json").read_text() == fitted
