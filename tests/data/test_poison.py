"""``guard poison`` writes a copy that guard reads back as it was meant."""

import csv
import json
import sys
from argparse import ArgumentParser

import numpy as np
import pytest
import torch
from PIL import Image

import guard
from guard.attacks import AllToAll, CleanLabel, SeveralTargets, SourceSpecific, registry
from guard.attacks.labels import RULES
from guard.cli import main
from guard.cli.arguments.shared import add_attack
from guard.cli.attack_options import attack_of
from guard.data import read
from tests.support import network


def poison(tmp_path, *options, channels=3, target=("--target", 10)):
    images = np.random.default_rng(0).integers(0, 100, (24, channels, 16, 16), dtype=np.uint8)
    np.savez(tmp_path / "d.npz", x_train=images, y_train=np.arange(24) % 12)
    line = ["poison", tmp_path / "d.npz", "--rate", 0.25, *target, "--out", tmp_path / "out", *options]
    assert main(list(map(str, line))) == 0
    with open(tmp_path / "out/poisoned.csv", encoding="utf-8-sig") as file:
        return torch.from_numpy(images) / 255, read(tmp_path / "out"), list(csv.DictReader(file))


@pytest.mark.parametrize("channels", [3, 4])
def test_indices_are_those_of_the_copy(tmp_path, capsys, channels):
    source, copy, rows = poison(tmp_path, channels=channels)
    assert len(rows) == 6 and "24 images in 12 classes" in capsys.readouterr().err
    for row in rows:
        assert copy.paths[int(row["index"])] == tmp_path / "out" / row["file"]
        assert torch.equal(copy[int(row["index"])][0][:, :8], source[int(row["source_index"])][:, :8])


@pytest.mark.parametrize("masked", [False, True])
def test_a_custom_trigger_comes_from_a_file(tmp_path, masked):
    logo = Image.new("RGBA", (16, 16), (255, 0, 255, 0))
    logo.paste((255, 0, 255, 255), (0, 0, 4, 4))
    (logo.convert("RGB") if masked else logo).save(tmp_path / "logo.png")
    logo.getchannel("A").convert("RGB").save(tmp_path / "mask.png")
    mask = ["--option", f"mask={tmp_path / 'mask.png'}"] * masked
    source, copy, rows = poison(
        tmp_path, "--attack", "custom", "--option", f"image={tmp_path / 'logo.png'}", *mask
    )
    expected = source[int(rows[0]["source_index"])]
    expected[:, :4, :4] = torch.tensor([1.0, 0, 1])[:, None, None]
    assert torch.equal(copy[int(rows[0]["index"])][0], expected)


@pytest.mark.parametrize(
    ("options", "cause"), [(["--option", "image=none.png"], "no such file"), ([], "image=FILE")]
)
def test_a_custom_trigger_without_its_file_is_a_plain_error(tmp_path, capsys, options, cause):
    np.savez(tmp_path / "d.npz", x_train=np.zeros((2, 8, 8), np.uint8), y_train=[0, 1])
    assert (
        main(
            [
                "poison",
                str(tmp_path / "d.npz"),
                "--attack",
                "custom",
                "--out",
                str(tmp_path / "out"),
                *options,
            ]
        )
        == 2
    )
    assert cause in capsys.readouterr().err


OWN = """
from dataclasses import dataclass
from guard.attacks import Attack, LabelRule

@dataclass(frozen=True, kw_only=True, eq=False)
class Bar(Attack):
    rows: int = 1

    def trigger(self, images):
        return images.index_fill(2, images.new_tensor(range(self.rows)).long(), 1)

@dataclass(frozen=True)
class Mirror(LabelRule):
    def goal(self, labels, classes):
        return classes - 1 - labels
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A module in the current folder. Calling the fixture forgets it, as a new process would."""
    known = [(table, dict(table)) for table in (registry._ATTACKS, RULES)]

    def forget():
        sys.modules.pop("mine", None)
        for table, entries in known:
            table.clear()
            table.update(entries)

    (tmp_path / "mine.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    yield forget
    forget()


def attack_from(*line):
    add_attack(parser := ArgumentParser())
    return attack_of(parser.parse_args(line), ["ant", "bee", "cat", "dog"])


def test_an_own_attack_and_rule_are_imported_only_when_the_user_names_them(tmp_path, own):
    options = "--attack", "mine:Bar", "--option", "rows=3", "--labels", "mine:Mirror"
    _, copy, rows = poison(tmp_path, *options, target=())
    for row in rows:
        assert (
            int(row["label"]) == 11 - int(row["true_label"]) and copy[int(row["index"])][0][:, :3].min() == 1
        )
    own()
    with pytest.raises(ValueError, match=r"Mirror, mine:bar.*--import"):
        attack_from("--attack", "out/attack.guard")
    assert "mine" not in sys.modules
    attack = attack_from("--attack", "out/attack.guard", "--import", "mine:Bar", "--import", "mine:Mirror")
    assert attack.rows == 3 and type(attack.labels).__name__ == "Mirror"


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        (["clean_label", "--target", "cat"], CleanLabel(2)),
        (["AllToAll(shift=2)"], AllToAll(2)),
        (["SourceSpecific('dog', ['ant', 1])"], SourceSpecific(3, (0, 1))),
        (["SourceSpecific(sources=1)", "--target", "3"], SourceSpecific(3, (1,))),
        (["several-targets([1, 2])"], SeveralTargets((1, 2))),
    ],
)
def test_every_label_rule_can_be_named(line, rule):
    assert attack_from("--attack", "blend", "--labels", *line).labels == rule


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (["mine:Mirror"], "subclass of guard.attacks.Attack"),
        (["blend", "--labels", "AllToAll(len('ab'))"], r"must look like AllToAll\(shift\)"),
        (["blend", "--labels", "AllToNone"], "no label rule"),
        (["blend", "--labels", "AllToAll", "--target", "1"], "contradicts"),
        (["attack.guard", "--target", "1"], "holds its own settings"),
    ],
)
def test_a_wrong_attack_or_rule_is_explained(own, line, cause):
    with pytest.raises(ValueError, match=cause):
        attack_from("--attack", *line)


def test_evaluate_takes_an_own_attack_afresh_or_from_its_file(tmp_path, own, capsys):
    options = "--attack", "mine:Bar", "--option", "rows=8", "--target", "1"
    _, copy, _ = poison(tmp_path, *options, target=())
    guard.Plain(network(3, 12)).fit(copy, epochs=60, verbose=0).save("model.guard")
    results = []
    for line in (options, ("--attack", "out/attack.guard", "--import", "mine:Bar")):
        own()
        capsys.readouterr()
        assert main(["evaluate", "model.guard", "d.npz", "--part", "train", "--json", *line]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert results[0] == results[1] and results[0]["attack_success"] > 0.8
