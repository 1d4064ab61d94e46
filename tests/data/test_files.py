"""Data as people keep it gives what tidy data gives, or an error that names the cause."""

import struct
import unicodedata
import zipfile
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

import guard
from guard.data import arrays, as_tensors, files, packed, read
from guard.data.readers import lines
from guard.data.stored import Stored
from tests.support import write_images

GREY = np.kron(np.array([[0, 60, 120], [180, 240, 30]], np.uint8), np.ones((8, 8), np.uint8))
COLOUR = Image.fromarray(np.stack([GREY, GREY[::-1], 255 - GREY], 2))


def contents(path, part="train", **options):
    data = read(path, part, **options)
    return sorted((p.name, data.class_names[y], int(y)) for p, y in zip(data.paths, data.labels, strict=True))


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    COLOUR.rotate(90, expand=True).save(path, exif=exif, quality=100, subsampling=0)


FORMS = {
    "capitals.JPG": (COLOUR, lambda path: COLOUR.save(path, "JPEG", quality=100, subsampling=0)),
    "turned.jpg": (COLOUR, rotated),
    "cmyk.jpeg": (COLOUR, lambda path: COLOUR.convert("CMYK").save(path, quality=100, subsampling=0)),
    "alpha.png": (COLOUR, COLOUR.convert("RGBA").save),
    "palette.gif": (COLOUR, COLOUR.quantize(8).save),
    "palette with alpha.png": (COLOUR, COLOUR.convert("RGBA").quantize(8).save),
    "crème brûlée.bmp": (COLOUR, COLOUR.save),
    "lossless.webp": (COLOUR, lambda path: COLOUR.save(path, lossless=True)),
    "from the web.jpg": (
        Image.fromarray(GREY),
        lambda path: Image.fromarray(GREY).save(path, "AVIF", quality=100),
    ),
    "really a png.jpg": (COLOUR, lambda path: COLOUR.save(path, "PNG")),
    "no suffix": (COLOUR, lambda path: COLOUR.save(path, "PNG")),
    "grey.png": (Image.fromarray(GREY), Image.fromarray(GREY).save),
    **{
        f"16-bit.{suffix}": (Image.fromarray(GREY), Image.fromarray(GREY.astype(np.uint16) * 257).save)
        for suffix in ("png", "tif", "pgm")
    },
}


@pytest.mark.parametrize("name", FORMS)
def test_every_kind_of_file_gives_the_pixels_of_a_tidy_one(tmp_path, name):
    tidy, save = FORMS[name]
    for folder in "ab":
        (tmp_path / folder).mkdir()
    tidy.convert("RGB").save(tmp_path / "a" / "tidy.png")
    save(tmp_path / "b" / name)
    images, labels = as_tensors(tmp_path)
    assert images.shape == (2, 3, 16, 24) and labels.tolist() == [0, 1]
    assert (images[0] - images[1]).abs().max() <= 3 / 255


def test_mixed_sizes_are_stretched_so_that_corners_stay(tmp_path):
    for name, size in {"a": (40, 20), "b": (20, 20), "c": (20, 60)}.items():
        (tmp_path / name).mkdir()
        image = Image.new("RGB", size)
        image.paste("white", (0, 0, size[0] // 5, size[1] // 5))
        image.save(tmp_path / name / "x.png")
    images, _ = as_tensors(tmp_path)
    assert (
        images.shape == (3, 3, 20, 20) and images[..., :3, :3].min() == 1 and images[..., 5:, 5:].max() == 0
    )


def test_clutter_is_ignored(tmp_path):
    write_images(tmp_path, "data/train/cat/1.png", "data/train/dog/2.png", "data/train/dog/more/3.png")
    tidy = contents(tmp_path / "data")
    write_images(tmp_path, "data/train/.ipynb_checkpoints/1.png", "data/train/cat/.ipynb_checkpoints/1.png")
    (tmp_path / "__MACOSX" / "data").mkdir(parents=True)
    for folder in ("", "__MACOSX/data", "data", "data/train", "data/train/cat"):
        for name in (
            ".DS_Store",
            "Thumbs.db",
            "._1.png",
            "desktop.ini",
            "notes.txt",
            "1.png:Zone.Identifier",
        ):
            (tmp_path / folder / name).write_bytes(b"\0\5\26\7")
    (tmp_path / "data/train/dog/loop").symlink_to(tmp_path / "data/train/dog")
    assert contents(tmp_path) == tidy == [("1.png", "cat", 0), ("2.png", "dog", 1), ("3.png", "dog", 1)]


def test_a_part_that_lacks_a_class_keeps_the_outputs(tmp_path):
    write_images(tmp_path, "Train/a/1.png", "Train/b/2.png", "Train/c/3.png", "valid/c/4.png", "test/5.png")
    assert contents(tmp_path, "val") == contents(tmp_path, "test") == [("4.png", "c", 2)]
    write_images(tmp_path, "valid/d/6.png")
    with pytest.raises(ValueError, match=r"not among the model's:\s+d"):
        read(tmp_path, "val")


def test_a_class_may_be_called_train(tmp_path):
    write_images(tmp_path, "bus/1.png", "train/2.png")
    assert contents(tmp_path) == [("1.png", "bus", 0), ("2.png", "train", 1)]


@pytest.mark.parametrize(
    ("folders", "outputs"),
    [(["0", "2", "10"], [0, 2, 10]), (["00001", "00014"], [1, 14]), (["900", "50000"], [0, 1])],
)
def test_numbered_folders_are_in_numeric_order(tmp_path, folders, outputs):
    write_images(tmp_path, *(f"{folder}/{i}.png" for i, folder in enumerate(folders)))
    assert [(name, y) for _, name, y in contents(tmp_path)] == [
        (str(int(folder)), y) for folder, y in zip(folders, outputs, strict=True)
    ]


def test_the_class_order_is_saved_and_used_for_other_data(tmp_path):
    for shade, name in enumerate(["ant", "bee", "cat"]):
        write_images(tmp_path, *(f"train/{name}/{i}.png" for i in range(8)), shade=100 * shade)
    write_images(tmp_path, "other/cat/1.png", "other/cat/2.png", shade=200)
    folder = ImageFolder(tmp_path / "other")

    def backbone():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))

    model = guard.Plain(backbone()).fit(tmp_path / "train", epochs=60, validation_data=folder, verbose=0)
    assert model.history.history["val_accuracy"][-1] == 1
    model.save(tmp_path / "m")
    model = guard.load(tmp_path / "m", backbone=backbone())
    assert model.class_names == ["ant", "bee", "cat"]
    assert model.evaluate(tmp_path / "other").per_class[2] == model.evaluate(folder).per_class[2] == 1


def test_both_gtsrb_layouts(tmp_path):
    official, kaggle = tmp_path / "official", tmp_path / "kaggle"
    training = "GTSRB/Final_Training/Images"
    write_images(
        official, f"{training}/00001/a.ppm", f"{training}/00014/b.ppm", "GTSRB/Final_Test/Images/c.ppm"
    )
    (official / training / "00001/GT-00001.csv").write_text("Filename;Width;ClassId\na.ppm;8;1\n")
    (official / "GTSRB/Final_Test/Images/GT-final_test.test.csv").write_text("Filename;Width\nc.ppm;8\n")
    (official / "GT-final_test.csv").write_text("Filename;Width;ClassId\nc.ppm;8;14\n")
    write_images(kaggle, "Train/1/a.ppm", "Train/14/b.ppm", "Test/c.ppm", "Meta/1.png")
    (kaggle / "Train.csv").write_text("Width,ClassId,Path\n8,1,Train/1/a.ppm\n8,14,Train/14/b.ppm\n")
    (kaggle / "Test.csv").write_text("Width,ClassId,Path\n8,14,Test/c.ppm\n")
    (kaggle / "Meta.csv").write_text("Path,ClassId\nMeta/1.png,1\n")
    for root in (official, official / "GTSRB", kaggle):
        assert contents(root) == [("a.ppm", "1", 1), ("b.ppm", "14", 14)]
        assert contents(root, "test") == [("c.ppm", "14", 14)]


def test_the_tiny_imagenet_layout(tmp_path):
    training = "train/n01/images/a.JPEG", "train/n02/images/b.JPEG"
    write_images(tmp_path, *training, "val/images/c.JPEG", "test/images/d.JPEG")
    (tmp_path / "train/n01/n01_boxes.txt").write_text("a.JPEG\t0\t0\t7\t7\n")
    (tmp_path / "val/val_annotations.txt").write_text("c.JPEG\tn02\t0\t0\t7\t7\r\n\n")
    assert contents(tmp_path) == [("a.JPEG", "n01", 0), ("b.JPEG", "n02", 1)]
    assert contents(tmp_path, "test") == [("c.JPEG", "n02", 1)]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nin/a b.png,cat\nin/é.png,dog\n",
        "\ufeffPath;LABEL\r\nin\\a b.png;cat\r\n;\r\n\r\nin\\é.png;dog\r\n",
        'sep=,\nMy images\n\n"Class ID", File Name ,notes\n cat , "in/a b.png",x\ndog,./in/é.png\n',
        "\tfilename\tclass\t\n0\tin/a b.png\tcat\t\n\tfilename\tclass\t\n1\tin/é.png\tdog\t",
    ],
)
def test_manifests_as_spreadsheets_save_them(tmp_path, text):
    accented = unicodedata.normalize("NFD", "é.png")
    write_images(tmp_path, "in/a b.png", f"in/{accented}")
    (tmp_path / "list.csv").write_bytes(text.encode())
    assert contents(tmp_path / "list.csv") == [("a b.png", "cat", 0), (accented, "dog", 1)]


def test_a_manifest_with_parts_and_images_in_a_folder_of_its_name(tmp_path):
    write_images(tmp_path, "list/a.png", "list/b.png", "list/c.png")
    (tmp_path / "list.csv").write_text(
        "file,label,split\na.png,2.0,Train\nb.png,10,train\nc.png,10,validation\n"
    )
    assert contents(tmp_path / "list.csv") == [("a.png", "2", 2), ("b.png", "10", 10)]
    assert contents(tmp_path / "list.csv", "val") == [("c.png", "10", 10)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"c.png,cat\n", "no header"),
        (b"path,label\n", "no images"),
        (b"path,label\na.png,\n", "line 2: the label is empty"),
        (b"path,label\na.png,cat\na.png,dog\n", "line 3.*'dog', but 'cat' on line 2"),
        (b"path,label\na.png,cat,tabby\n", "line 2 has more cells"),
        (b"path,label\na.png,cat\nb.png,Cat\n", "look like one"),
        (b"path,label\na.png,cat\nb.png,cat\xe2\x80\x8b\n", "look like one"),
        (b"path,cat,dog\n" + 4 * b"a.png,1,0\n" + b"b.png,x,0\n", "line 6: its cell under 'cat' is neither"),
        (b"path,label,category\na.png,1,cat\nb.png,1,dog\n", "two columns"),
        (b"path,label,split\na.png,cat,fold1\n", "'fold1' is none of"),
        (b'path,label\na.png,"cat\nb.png,dog\n', "unclosed quote"),
        (b"path,label\n\x81.png,cat\n", "UTF-8"),
    ],
)
def test_an_ambiguous_manifest_is_refused(tmp_path, text, cause):
    write_images(tmp_path, "a.png", "b.png")
    (tmp_path / "list.csv").write_bytes(text)
    with pytest.raises(ValueError, match=cause):
        read(tmp_path / "list.csv")


def test_every_unreadable_image_of_every_part_is_named(tmp_path):
    write_images(tmp_path, "train/a/good.png", "train/b/good.png", "val/a/good.png")
    COLOUR.save(tmp_path / "whole.txt", "JPEG")
    bad = {f"train/a/empty{i}.png": b"" for i in range(15)} | {
        "train/a/cut.jpg": (tmp_path / "whole.txt").read_bytes()[:-40],
        "train/b/phone.heic": b"\0\0\0\x18ftypheic",
        "val/a/script.png": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n",
    }
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError) as error:
        Stored(tmp_path).read_all(["train", "val"], (3, 8, 8), None)
    assert all(name in str(error.value) for name in bad) and "good" not in str(error.value)


def test_an_image_outside_the_class_folders_is_not_dropped(tmp_path):
    write_images(tmp_path, "a/1.png", "b/2.png", "stray.png")
    with pytest.raises(ValueError, match=r"(?s)no label.*stray\.png"):
        read(tmp_path)


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    write_images(tmp_path, "a/huge.png", "b/2.png")
    content = (tmp_path / "a/huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    (tmp_path / "a/huge.png").write_bytes(
        content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    )
    with pytest.raises(ValueError, match=r"huge\.png.*limit of 150,000,000 pixels"):
        read(tmp_path)


def test_files_past_the_size_limits_are_refused(tmp_path, monkeypatch):
    write_images(tmp_path, "a/1.png", "b/2.png")
    for name, size in (("a/1.png", packed.LARGEST_FILE), ("list.csv", lines.LARGEST_MANIFEST)):
        with open(tmp_path / name, "ab") as file:
            file.truncate(size + 1)
    np.savez_compressed(tmp_path / "d.npz", x_train=np.zeros(2000))
    monkeypatch.setattr(arrays, "LARGEST_NPZ", 1000)
    for path in (tmp_path / "list.csv", tmp_path / "d.npz", tmp_path):
        with pytest.raises(ValueError, match="limit of"):
            read(path)


def test_a_folder_too_large_for_memory_gives_the_same_samples(tmp_path, monkeypatch):
    write_images(tmp_path, "a/1.png", "b/2.png", shade=77)
    held = as_tensors(tmp_path)
    monkeypatch.setattr(files, "MOST_MEMORY", 0)
    assert read(tmp_path)._pixels is None and all(map(torch.equal, as_tensors(tmp_path), held))


def test_an_npz_with_objects_or_damage_is_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", x_train=np.array([{}]), y_train=[0])
    with pytest.raises(ValueError, match="Python objects"):
        read(tmp_path / "objects.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "objects.npz").read_bytes()[:100])
    assert not zipfile.is_zipfile(tmp_path / "cut.npz")
    with pytest.raises(ValueError, match="cut short"):
        read(tmp_path / "cut.npz")


def test_a_torchvision_data_set_by_name(tmp_path):
    raw, pixels = tmp_path / "MNIST" / "raw", np.arange(3 * 16, dtype=np.uint8)
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 3, 4, 4) + pixels.tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 3) + bytes([7, 0, 9]))
    images, labels = as_tensors(f"torchvision:MNIST:{tmp_path}")
    assert labels.tolist() == [7, 0, 9] and torch.equal(images.flatten(), torch.from_numpy(pixels) / 255)
