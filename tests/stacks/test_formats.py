"""Parquet, saved folders, shards and their objects give what the same files give in a folder."""

import io
import os
import pickle
import sys
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from guard.data import as_dataset, as_tensors, files, packed, read
from guard.data.readers import indexes, tars
from guard.data.stored import Stored
from guard.data.views import other_views, paths_of, view_of
from tests.stacks.formats import as_file, rows, write_parquet, write_shard

LABELS = [0, 0, 0, 1, 1, 1]


def noise(*shape, dtype=np.uint8, top=256):
    return Image.fromarray(np.random.default_rng(shape).integers(0, top, shape, dtype))


def awkward():
    (turned := Image.Exif())[0x112] = 6
    images = noise(9, 14, 4), noise(12, 12, dtype=np.uint16, top=4096), noise(20, 11), noise(16, 16, 3)
    return [*map(as_file, images), as_file(noise(10, 18, 3), "JPEG", exif=turned), as_file(noise(30, 30, 4))]


PLAIN = [as_file(noise(8, 8, 3, top=100 + i)) for i in range(6)]


def pipeline(root, content=PLAIN, **more):
    import webdataset

    write_shard(root / "0.tar", content[:4], LABELS[:4], **more)
    write_shard(root / "1.tgz", content[4:], LABELS[4:], 4, **more)
    return webdataset.WebDataset([str(root / "0.tar"), str(root / "1.tgz")], shardshuffle=2).shuffle(6)


def saved(root, content):
    rows(content, LABELS).save_to_disk(root, num_shards=2)
    return root


def pattern(root, content):
    write_shard(root / "s-08.tar", content[:4], LABELS[:4])
    write_shard(root / "s-09.tar", content[4:], LABELS[4:])
    return f"{root}/s-{{08..09}}.tar"


FORMS = {
    "parquet": lambda root, content: write_parquet(root / "d.parquet", content, LABELS),
    "saved": saved,
    "object": lambda root, content: rows(content, LABELS),
    "stream": lambda root, content: rows(content, LABELS).to_iterable_dataset(2),
    "shards": lambda root, content: pipeline(root, content) and root,
    "pattern": pattern,
    "pipeline": lambda root, content: pipeline(root, content).decode("pil").to_tuple("jpg;png", "cls"),
}


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_images_are_decoded_as_files_are(form, in_memory, tmp_path, monkeypatch):
    for index, (content, label) in enumerate(zip(awkward(), LABELS, strict=True)):
        (folder := tmp_path / f"files/{label}").mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.png").write_bytes(content)
    expected = read(tmp_path / "files")
    monkeypatch.setattr(files, "MOST_MEMORY", 2**31 * in_memory)
    data = as_dataset(FORMS[form](tmp_path / "packed", awkward()))
    assert all(map(torch.equal, as_tensors(data), as_tensors(expected)))
    assert data.pixel_range == [0, 4095] and [path.read_bytes() for path in data.paths] == awkward()
    assert "opaque corners" in other_views(data) and other_views(data) == other_views(expected)
    views = (view_of(each, each.labels, each.shape, "opaque corners") for each in (data, expected))
    assert torch.equal(*(as_tensors(view)[0] for view in views))
    # As a loader's spawned worker gets it.
    assert torch.equal(pickle.loads(pickle.dumps(data))[5][0], expected[5][0])


def test_a_damaged_image_is_named_by_its_row_or_key(tmp_path):
    content = [*PLAIN[:5], b"no image"]
    with pytest.raises(ValueError, match=r"d\.parquet#5: it is damaged"):
        read(write_parquet(tmp_path / "d.parquet", content, LABELS))
    with pytest.raises(ValueError, match=r"d\.tar#k5: it is damaged"):
        read(write_shard(tmp_path / "d.tar", content, LABELS))


def test_class_labels_keep_their_order_and_an_unlabelled_split_is_passed_over(tmp_path):
    write_parquet(tmp_path / "train-0.parquet", PLAIN, LABELS, ["zebra", "ant"])
    write_parquet(tmp_path / "validation-0.parquet", PLAIN[:2], [0, 1], ["ant", "zebra"])
    write_parquet(tmp_path / "test-0.parquet", PLAIN[:2], [-1, -1])
    write_parquet(tmp_path / "unsupervised-0.parquet", PLAIN[:2], [0, 1])
    stored = Stored(tmp_path)
    assert stored.parts == ["train", "val"] and len(stored.reader.notes) == 2
    assert stored.read("train").labels.tolist() == LABELS
    held_out = stored.read("val")
    assert [held_out.class_names[label] for label in held_out.labels] == ["ant", "zebra"]


def test_labels_come_from_plain_columns_and_from_json(tmp_path):
    import pyarrow
    import pyarrow.parquet

    table = pyarrow.table({"photo": PLAIN, "Class Name": ["dog"] * 3 + ["cat"] * 3})
    pyarrow.parquet.write_table(table, tmp_path / "d.parquet")
    assert read(tmp_path / "d.parquet").labels.tolist() == LABELS[::-1]
    shard = write_shard(tmp_path / "d.tar", PLAIN[:2], [None] * 2, json=b'{"label": 1, "width": 8}')
    assert read(shard, class_names=["cat", "dog"]).labels.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("labels", "cause"), [([0, 1, None], r"no label.*\n.*#k2"), ([None] * 3, "holds no labelled images")]
)
def test_missing_labels_are_refused(tmp_path, labels, cause):
    with pytest.raises(ValueError, match=cause):
        read(write_shard(tmp_path / "d.tar", PLAIN[:3], labels))


@pytest.mark.parametrize("name", ["d.parquet", "d.tar", "d.tgz"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    path = (write_parquet if name == "d.parquet" else write_shard)(tmp_path / name, PLAIN, LABELS)
    end = path.stat().st_size // 2
    if name == "d.tar":
        with tarfile.open(path) as tar:
            end = tar.getmembers()[4].offset  # Between two samples, where tarfile sees nothing amiss.
    os.truncate(path, end)
    with pytest.raises(ValueError, match="cut short"):
        read(path)


def test_images_beside_an_archive_are_still_the_data(tmp_path):
    for index, label in enumerate(LABELS):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        (tmp_path / f"{label}/{index}.png").write_bytes(PLAIN[index])
    write_shard(tmp_path / "download.tar", PLAIN[:1], [None])
    assert Stored(tmp_path).reader.name == "class folders"


def test_objects_of_one_size_keep_it_and_their_channels():
    grey = [as_file(noise(230, 240, top=100 + i)) for i in range(2)]
    assert as_tensors(rows(grey, [0, 1]))[0].shape == (2, 1, 230, 240)
    assert as_tensors(rows([*grey, as_file(noise(230, 240, 3))], [0, 1, 1]))[0].shape == (3, 3, 230, 240)


def test_a_users_transforms_are_kept_and_the_samples_are_still_named(tmp_path):
    def halve(image):
        return np.asarray(image, np.float32) / 510

    def prepare(batch):
        return {"pixel_values": list(map(halve, batch["image"])), "label": batch["label"]}

    expected = as_tensors(rows(PLAIN, LABELS))[0] / 2
    mapped = pipeline(tmp_path).decode("pil").to_tuple("png", "cls").map_tuple(halve, int).batched(4)
    for data, name in ((rows(PLAIN, LABELS).with_transform(prepare), "row 5"), (mapped, "1.tgz#k5")):
        images, labels = as_tensors(data)
        assert torch.allclose(images, expected) and labels.tolist() == LABELS
        assert str(paths_of(as_dataset(data))[5]).endswith(name)


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.filterwarnings("ignore:An iterable data set")
def test_no_pickle_or_script_in_the_data_is_run(tmp_path):
    mark, root = tmp_path / "ran", tmp_path / "shards"
    decoded = pipeline(root, pkl=pickle.dumps(Touch(mark))).decode("torchrgb").to_tuple("png", "cls")
    selected = decoded.select(bool)
    write_parquet(tmp_path / "set/train.parquet", PLAIN, LABELS)
    (tmp_path / "set/set.py").write_text(f"import os; os.mkdir({str(mark)!r})")
    for data in (root, decoded, decoded.map(tuple), selected, DataLoader(selected, 2), tmp_path / "set"):
        assert len(as_dataset(data)) == 6 and not mark.exists()
    next(iter(decoded))
    assert mark.exists()  # WebDataset itself does run it.


def test_the_temporary_copy_goes_and_must_fit(tmp_path, monkeypatch):
    data = read(write_parquet(tmp_path / "d.parquet", PLAIN, LABELS))
    assert os.path.exists(spool := data.paths[0].store.path)
    del data
    assert not os.path.exists(spool)
    monkeypatch.setattr(packed, "SPARE_DISK", 2**60)
    with pytest.raises(OSError, match="TMPDIR"):
        read(tmp_path / "d.parquet")


@pytest.mark.parametrize(
    ("form", "module", "extra"),
    [
        ("parquet", "pyarrow.parquet", "datasets"),
        ("saved", "datasets", "datasets"),
        ("shards",) + ("webdataset",) * 2,
    ],
)
def test_a_missing_library_is_named(tmp_path, monkeypatch, form, module, extra):
    path = FORMS[form](tmp_path, PLAIN)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {extra}"):
        read(path)


def test_each_library_opens_its_copy_and_finds_the_same_bytes(tmp_path):
    import datasets
    import webdataset

    def stored_bytes(dataset):
        assert dataset.features["label"].names == ["a", "b"]
        return [cell["bytes"] for cell in dataset.cast_column("image", datasets.Image(decode=False))["image"]]

    def copy(name):
        return str(Stored(tmp_path / name).copy(tmp_path / f"{name}-copy", {"train": [1, 3, 4, 5]}))

    write_parquet(tmp_path / "hub/data/train-0.parquet", PLAIN[:4], LABELS[:4])
    write_parquet(tmp_path / "hub/data/train-1.parquet", PLAIN[4:], LABELS[4:])
    card = "---\ndataset_info:\n  splits:\n  - name: train\n    num_examples: 6\n---\nBy its makers.\n"
    (tmp_path / "hub/README.md").write_text(card)
    saved(tmp_path / "saved", PLAIN)
    pipeline(tmp_path / "shards", txt=b"a caption")
    kept = [PLAIN[0], PLAIN[2]]
    assert stored_bytes(datasets.load_dataset(copy("hub"), split="train", cache_dir=tmp_path / "c")) == kept
    assert "By its makers." in (tmp_path / "hub-copy/README.md").read_text()
    assert stored_bytes(datasets.load_from_disk(copy("saved"))) == kept
    samples = list(webdataset.WebDataset(copy("shards") + "/{0.tar,1.tgz}", shardshuffle=False))
    assert [(each["__key__"], each["png"], each["txt"]) for each in samples] == [
        (key, content, b"a caption") for key, content in zip(("k0", "k2"), kept, strict=True)
    ]


def test_a_damaged_header_is_not_taken_for_the_end_of_a_shard(tmp_path):
    with tarfile.open(path := tmp_path / "d.tar", "w") as tar:
        for name in ("first.cls", "last.cls"):
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    path.write_bytes(path.read_bytes().replace(b"last", b"lost"))  # Its checksum is now wrong.
    with pytest.raises(ValueError, match="no tar file"):
        read(path)


def test_a_pipeline_may_name_shards_that_only_webdataset_can_open(tmp_path):
    import webdataset

    shard = write_shard(tmp_path / "d.tar", PLAIN, LABELS)
    data = as_dataset(webdataset.WebDataset(shard.as_uri(), shardshuffle=False))
    assert [path.read_bytes() for path in data.paths] == PLAIN and data.labels.tolist() == LABELS


def test_a_shard_is_indexed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    pictures = [as_file(Image.new("RGB", (8, 8), (shade,) * 3)) for shade in range(100)]
    shard = write_shard(tmp_path / "train.tar", pictures, [0, 1] * 50)
    first = as_tensors(read(shard))
    assert not cache.exists()  # A file this fresh could change again within the same tick.
    monkeypatch.setattr(indexes, "SETTLED", 0)
    read(shard)
    with monkeypatch.context() as patch:
        patch.setattr(tars, "opened", None)
        assert all(map(torch.equal, as_tensors(read(shard)), first))
    next(cache.rglob("*.json")).write_text("[")
    assert all(map(torch.equal, as_tensors(read(shard)), first))
    before = shard.stat()
    write_shard(shard, pictures, [1, 0] * 50)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shard.stat().st_size == before.st_size and read(shard).labels.tolist() == [1, 0] * 50
