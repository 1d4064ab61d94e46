"""``guard poison`` writes a copy that guard reads back as it was meant."""

import csv

import numpy as np
import pytest
import torch
from PIL import Image

from guard.cli import main
from guard.data import read


def poison(tmp_path, *options, channels=3):
    images = np.random.default_rng(0).integers(0, 100, (24, channels, 16, 16), dtype=np.uint8)
    np.savez(tmp_path / "d.npz", x_train=images, y_train=np.arange(24) % 12)
    line = ["poison", tmp_path / "d.npz", "--rate", 0.25, "--target", 10, "--out", tmp_path / "out", *options]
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
