import os

import pytest
import torch

from guard import storage


def test_tied_and_channels_last_tensors_survive(tmp_path):
    weight = torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    storage.save(tmp_path / "f", "backup", {"n": [1, 2]}, {"a": weight, "b": weight})
    fields, tensors = storage.load(tmp_path / "f", "backup")
    assert fields == {"n": [1, 2]}
    assert torch.equal(tensors["a"], weight) and torch.equal(tensors["b"], weight)


def test_a_failed_write_leaves_the_earlier_file(tmp_path, monkeypatch):
    storage.save(tmp_path / "f", "backup", {"n": 1}, {})

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        storage.save(tmp_path / "f", "backup", {"n": 2}, {})
    assert storage.load(tmp_path / "f", "backup")[0] == {"n": 1}
    assert os.listdir(tmp_path) == ["f"]


def test_other_kinds_newer_versions_and_cut_files_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "f"
    storage.save(path, "detector", {}, {"a": torch.ones(100)})
    with pytest.raises(ValueError, match="holds a saved detector"):
        storage.load(path, "model")
    monkeypatch.setattr(storage.files, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="Upgrade"):
        storage.load(path, "detector")
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match="cut short"):
        storage.load(path, "detector")


def test_a_pickle_is_refused_and_does_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(MakesFolder(), tmp_path / "f")
    with pytest.raises(ValueError, match="not a file saved by guard"):
        storage.load(tmp_path / "f", "model")
    assert not (tmp_path / "ran").exists()
