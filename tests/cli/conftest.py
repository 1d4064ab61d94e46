import json

import pytest
from PIL import Image

from guard.cli import main
from tests.support import NAMES, TEST, TRAIN


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """The digits, as class folders with a training and a validation part."""
    root = tmp_path_factory.mktemp("data") / "photos"
    for part, (images, labels) in {"train": TRAIN, "val": TEST}.items():
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            (root / part / NAMES[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].mul(255).round().byte().numpy()).save(
                root / part / NAMES[label] / f"{index}.png"
            )
    return root


@pytest.fixture(scope="session")
def untrusted(photos, tmp_path_factory):
    """A copy of the photos, with a patch that leads to class six."""
    root = tmp_path_factory.mktemp("copy") / "data"
    assert (
        main(
            [
                "poison",
                str(photos),
                "--target",
                "six",
                "--option",
                "size=3",
                "--option",
                "position=top_right",
                "--out",
                str(root),
            ]
        )
        == 0
    )
    return root


@pytest.fixture
def guard_json(capsys, tmp_path, monkeypatch):
    """Run a command with --json in an empty folder. Returns its exit code and all of its standard output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        code = main([*map(str, arguments), "--json"])
        return code, json.loads(capsys.readouterr().out)

    return run
