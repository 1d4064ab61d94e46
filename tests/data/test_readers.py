"""Every registered reader finds its layout, reads it, and copies it without some samples."""

import json
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from guard.data import as_tensors
from guard.data.readers import registered
from guard.data.readers.listed import FileReader
from guard.data.stored import Stored
from tests.stacks.formats import as_file, rows, write_parquet, write_shard

# Sample i is a flat image of shade 10 i. The first four are for training.
LABELS = [0, 0, 1, 1, 0, 1]
TRAIN, HELD_OUT = range(4), range(4, 6)


def put(root, pattern, samples):
    for i in samples:
        path = root / pattern.format(i=i, y=LABELS[i])
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (10 * i,) * 3).save(path)
    return root


def table(path, header, row, samples, encoding="utf-8"):
    path.write_bytes((header + "".join(row.format(i=i, y=LABELS[i]) for i in samples)).encode(encoding))
    return path


def pixels(samples):
    return np.stack([np.full((8, 8), 10 * i, np.uint8) for i in samples])


def class_folders(root):
    return put(root, "{y}/s{i}.png", TRAIN)


def part_folders(root):
    return put(put(root, "train/{y}/s{i}.png", TRAIN), "val/{y}/s{i}.png", HELD_OUT)


def manifest(root):
    put(root, "images/s{i}.png", TRAIN)
    (root / "lists").mkdir()
    row = '../images/s{i}.png;{y};"two\r\nlines"\r\n'
    return table(root / "lists/all.csv", "\ufeffMy list\r\npath;label;note\r\n", row, TRAIN)


def other_tables(root):
    put(root, "s{i}.png", TRAIN)
    return table(root / "labels.csv", "id,label\n", "s{i},{y}\n", TRAIN, "utf-16").parent


def fiftyone(root):
    labels = {"classes": ["a", "b"], "labels": {f"s{i}": LABELS[i] for i in TRAIN}}
    (root / "labels.json").write_text(json.dumps(labels, indent=2))
    return put(root, "data/s{i}.png", TRAIN)


def gtsrb(root):
    put(root, "GTSRB/Final_Training/Images/0000{y}/s{i}.ppm", TRAIN)
    put(root, "GTSRB/Final_Test/Images/s{i}.ppm", HELD_OUT)
    header, row = "Filename;ClassId\n", "s{i}.ppm;{y}\n"
    table(root / "GTSRB/Final_Training/Images/00000/GT-00000.csv", header, row, [0, 1])
    return table(root / "GT-final_test.csv", header, row, HELD_OUT).parent


def tiny_imagenet(root):
    put(put(root, "train/{y}/images/s{i}.png", TRAIN), "val/images/s{i}.png", HELD_OUT)
    table(root / "train/0/0_boxes.txt", "", "s{i}.png\t0\t0\t7\t7\n", [0, 1])
    table(root / "val/val_annotations.txt", "", "s{i}.png\t{y}\t0\t0\t7\t7\n", HELD_OUT)
    return root


def npz(root):
    np.savez(
        root / "d.npz", x_train=pixels(TRAIN), y_train=LABELS[:4], x_test=pixels(HELD_OUT), y_test=LABELS[4:]
    )
    return root / "d.npz"


def torchvision(root):
    (raw := root / "MNIST" / "raw").mkdir(parents=True)
    for part, samples in (("train", TRAIN), ("t10k", HELD_OUT)):
        images = struct.pack(">4I", 2051, len(samples), 8, 8) + pixels(samples).tobytes()
        labels = struct.pack(">2I", 2049, len(samples)) + bytes(LABELS[i] for i in samples)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(labels)
    return f"torchvision:MNIST:{root}"


def parquet(root):
    for split, samples in (("train", TRAIN), ("validation", HELD_OUT)):
        write_parquet(root / f"data/{split}-00000-of-00001.parquet", *encoded(samples))
    return root


def saved_datasets(root):
    import datasets

    splits = {"train": rows(*encoded(TRAIN)), "test": rows(*encoded(HELD_OUT))}
    datasets.DatasetDict(splits).save_to_disk(root, num_shards={"train": 2, "test": 1})
    return root


def webdataset(root):
    for name, samples in (("train-0.tar", TRAIN[:2]), ("train-1.tar.gz", TRAIN[2:]), ("val-0.tar", HELD_OUT)):
        write_shard(root / name, *encoded(samples))
    return root


def encoded(samples):
    return [as_file(Image.fromarray(image)) for image in pixels(samples)], [LABELS[i] for i in samples]


def samples_in(stored):
    images, labels = map(
        torch.cat, zip(*(as_tensors(stored.read(part)) for part in stored.parts), strict=True)
    )
    samples = (images.mean((1, 2, 3)) * 25.5).round().int().tolist()
    assert labels.tolist() == [LABELS[i] for i in samples]
    return samples


def tree(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", registered(), ids=lambda kind: kind.name)
def test_a_reader_finds_reads_and_copies_its_layout(kind, tmp_path):
    (root := tmp_path / "data").mkdir()
    stored = Stored(globals()[kind.name.replace(" ", "_").replace("-", "_")](root))
    before, everything = tree(root), list(range(4 if len(stored.parts) == 1 else 6))
    assert type(stored.reader) is kind and samples_in(stored) == everything

    copy = Stored(stored.copy(tmp_path / "copy", dict(zip(stored.parts, ([1], [0]), strict=False))))
    assert copy.parts == stored.parts and samples_in(copy) == [i for i in everything if i not in (1, 4)]
    assert tree(root) == before
    if issubclass(kind, FileReader):
        after = tree(tmp_path / "copy")
        assert {path.stem for path in before.keys() - after.keys()} <= {"s1", "s4"}
        for path, content in after.items():
            assert (
                content == before[path] if path.stem[0] == "s" else not (b"s1" in content or b"s4" in content)
            )
        stored.copy(tmp_path / "whole", {})
        assert tree(tmp_path / "whole") == before


def test_a_copy_never_lands_among_other_files(tmp_path):
    with pytest.raises(FileExistsError, match="not empty"):
        Stored(class_folders(tmp_path)).copy(tmp_path, {})
