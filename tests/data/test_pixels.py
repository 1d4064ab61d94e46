"""Pixels keep their shades, bands and sense, however they are stored."""

import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import guard
from guard.data import as_feed, as_tensors, files, in_memory, read, survey
from guard.data.stored import Stored, opened
from guard.data.views import can_show, other_views, view_of
from tests.support import pictures

RAMP = np.linspace(0, 1, 24 * 32).reshape(24, 32)
COLOUR = np.stack([RAMP, RAMP[::-1], 1 - RAMP], 2)
BYTES = (255 * COLOUR).round().astype(np.uint8)


def place(root, name):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    return root / name


def pillow(path, values):
    Image.fromarray(values).save(path)


def png(path, values):
    path.write_bytes(imagecodecs.png_encode(values))


def lzw(path, values):
    tifffile.imwrite(path, values, compression="lzw")


def assert_shows(image, expected, within=1e-6):
    expected = np.moveaxis(np.atleast_3d(expected), 2, 0)
    assert image.shape[1:] == expected.shape[1:] and np.abs(image.numpy() - expected).max() <= within


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize(
    ("suffix", "write", "picture", "kind", "low", "high"),
    [
        ("png", pillow, RAMP, "u2", 0, 1023),
        ("tif", pillow, RAMP, ">u2", 0, 4095),
        ("tif", lzw, RAMP, "i2", -1024, 3071),
        ("png", pillow, RAMP, "u2", 31744, 35839),
        ("tif", pillow, RAMP, "i4", 0, 2**20 - 1),
        ("tif", pillow, RAMP, "f4", 0, 1),
        ("tif", tifffile.imwrite, RAMP, "f8", -2.5, 7.5),
        ("png", png, COLOUR, "u2", 0, 1023),
        ("tif", lzw, COLOUR, "u2", 0, 4095),
    ],
)
def test_wide_pixels_keep_every_shade(tmp_path, monkeypatch, suffix, write, picture, kind, low, high, held):
    values = (low + picture * (high - low)).astype(kind)
    write(place(tmp_path, f"a/1.{suffix}"), values)
    monkeypatch.setattr(files, "MOST_MEMORY", 2**31 * held)
    data = read(tmp_path)
    assert data.pixel_range == [low, high] and data[0][0].shape == (3, 24, 32)
    assert_shows(data[0][0], (values.astype(float) - low) / (high - low))
    assert torch.equal(in_memory(data)[0][0], data[0][0])


def test_all_parts_share_one_scale_and_a_model_keeps_it(tmp_path):
    for name, top in {"set/train/a/1": 1000, "set/val/a/2": 4000, "dim/a/3": 500, "other/a/4": 60000}.items():
        pillow(place(tmp_path, f"{name}.png"), (top * RAMP).astype(np.uint16))
    pillow(place(tmp_path, "set/train/b/narrow.png"), BYTES)
    train, val = read(tmp_path / "set"), read(tmp_path / "set", "val")
    assert train.pixel_range == val.pixel_range == [0, 4095]
    assert train[0][0].max() == pytest.approx(1000 / 4095)
    assert_shows(train[1][0], BYTES / 255)

    def backbone():
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * RAMP.size, 2))

    guard.Plain(backbone()).fit(tmp_path / "set", epochs=1, verbose=0).save(tmp_path / "model")
    model, dim = guard.load(tmp_path / "model", backbone=backbone()), read(tmp_path / "dim")
    for data in (tmp_path / "dim", dim):
        assert opened(data, "test", model)[0][0].max() == pytest.approx(500 / 4095)
    assert model.pixel_range == [0, 4095] and dim.pixel_range == [0, 511]
    with pytest.raises(ValueError, match="from 0 to 4095, but these run from 0 to 60000"):
        model.predict(tmp_path / "other")
    with pytest.raises(ValueError, match=r"pixel_range=model\.pixel_range"):
        model.predict(DataLoader(dim))


@pytest.mark.parametrize(("kind", "low", "high"), [("u2", 0, 1023), (">i2", -1000, 1000), ("i8", 0, 255)])
def test_wide_arrays_in_a_file_get_one_scale(tmp_path, kind, low, high):
    values = (low + RAMP * (high - low)).astype(kind)[None]
    np.savez(tmp_path / "d.npz", x_train=values // 2, y_train=[0], x_test=values, y_test=[0])
    data = read(tmp_path / "d.npz")
    assert data.pixel_range == [low, high]
    assert_shows(data[0][0], (values[0] // 2 - low) / (high - low))


@pytest.mark.parametrize(("kind", "top"), [("<u2", 65535), (">u2", 65535), ("i4", 65535), ("f4", 1)])
def test_wide_pillow_images_keep_every_shade(kind, top):
    values = (RAMP * top / 64).astype(kind)
    assert_shows(in_memory([(Image.fromarray(values), 0)])[0][0], values / top)


@pytest.mark.parametrize(("kind", "top"), [("u1", 255), ("u2", 4095), (">u2", 65535), ("f4", 1)])
def test_white_is_zero(tmp_path, kind, top):
    values = (top * RAMP).astype(kind)
    tifffile.imwrite(place(tmp_path, "a/1.tif"), values, photometric="miniswhite")
    assert_shows(read(tmp_path)[0][0], 1 - values / top)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_turned_files_come_upright(tmp_path, orientation):
    grey, exif = Image.fromarray(BYTES[..., 0]), Image.Exif()
    exif[0x0112] = orientation
    grey.save(place(tmp_path, "a/1.png"), exif=exif)
    tag = [(0x0112, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "a/2.tif", BYTES[..., 0], extratags=tag)
    tifffile.imwrite(tmp_path / "a/3.tif", BYTES[..., 0], extratags=tag, compression="lzw")
    tifffile.imwrite(tmp_path / "a/4.tif", BYTES[..., 0] * np.uint16(257), extratags=tag)
    with Image.open(tmp_path / "a/1.png") as stored:
        upright = np.array(ImageOps.exif_transpose(stored))
    for image in as_tensors(tmp_path)[0]:
        assert_shows(image, upright / 255)


def test_a_mistyped_exif_tag_does_no_harm(tmp_path):
    # Orientation 6, and a resolution that is text where a fraction belongs.
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(BYTES).save(place(tmp_path, "a/1.jpg"), exif=exif, quality=100, subsampling=0)
    assert_shows(read(tmp_path)[0][0], np.rot90(BYTES, -1) / 255, 4 / 255)


@pytest.mark.parametrize("kind", ["u1", "u2"])
@pytest.mark.parametrize("bands", [2, 3, 4, 13])
@pytest.mark.parametrize("layout", ["contig", "separate", None])
def test_every_band_or_page_is_a_channel(tmp_path, layout, bands, kind):
    values = np.random.default_rng(0).integers(0, 256, (24, 32, bands)).astype(kind)
    stored = values if layout == "contig" else np.moveaxis(values, 2, 0)
    tifffile.imwrite(place(tmp_path, "a/1.tif"), stored, photometric="minisblack", planarconfig=layout)
    assert_shows(read(tmp_path)[0][0], values / 255)
    assert read(tmp_path, size=8)[0][0].shape == (bands, 8, 8)


def test_a_thumbnail_is_no_band(tmp_path):
    with tifffile.TiffWriter(place(tmp_path, "a/1.tif")) as file:
        file.write(BYTES)
        file.write(BYTES[::2, ::2], subfiletype=1)
    assert_shows(read(tmp_path)[0][0], BYTES / 255)


def test_pixels_that_cannot_be_one_image_are_refused_by_their_cause(tmp_path):
    for name in "123":
        pillow(place(tmp_path, f"a/{name}.png"), BYTES)
    Image.new("L", (8, 8)).save(
        tmp_path / "a/book.tif", save_all=True, append_images=[Image.new("L", (9, 9))]
    )
    tifffile.imwrite(tmp_path / "a/five.tif", np.zeros((5, 8, 8), np.uint8))
    tifffile.imwrite(tmp_path / "a/stack.tif", np.zeros((300, 8, 8), np.uint8))
    pillow(tmp_path / "a/void.tif", np.full((8, 8), np.nan, np.float32))
    with pytest.raises(ValueError, match=r"(?s)2 pages differ.*5 pages or bands, not 3.*limit of 256.*NaN"):
        read(tmp_path)


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_in_the_alpha_channel_is_visible(tmp_path, ink):
    drawing = np.dstack([np.full((24, 32, 3), ink), 255 * (RAMP > 0.5)]).astype(np.uint8)
    pillow(place(tmp_path, "a/1.png"), drawing)
    pillow(tmp_path / "a/2.png", drawing[..., 2:])
    Image.fromarray(drawing).quantize(2).save(tmp_path / "a/3.png")
    narrow = read(tmp_path)
    png(place(tmp_path, "wide/a/4.png"), drawing * np.uint16(257))
    for data in (narrow, read(tmp_path / "wide"), [(Image.fromarray(drawing), 0)]):
        for image in as_tensors(data)[0]:
            assert_shows(image, np.where(RAMP > 0.5, ink, 128) / 255)
        assert other_views(data) == []


@pytest.mark.parametrize("form", ["files", "subset", "PIL images"])
def test_colours_under_transparent_pixels_get_a_view_of_their_own(tmp_path, form):
    images = [
        Image.fromarray(BYTES),
        Image.fromarray(np.dstack([BYTES, 255 * (RAMP > 0.5).astype(np.uint8)])),
    ]
    for index, image in enumerate(images):
        image.save(place(tmp_path, f"a/{index}.png"))
    data = {"files": read(tmp_path), "subset": Subset(read(tmp_path), [0, 1])}.get(
        form, [(i, 0) for i in images]
    )
    view = "opaque"
    assert other_views(data) == [view]
    assert can_show(data, view) and not can_show(in_memory(data), view)
    assert (as_tensors(data)[0][1, :, :8] == 128 / 255).all()
    assert_shows(view_of(data, torch.zeros(2), (3, 24, 32), view)[1][0], BYTES / 255)


def test_the_audit_finds_a_trigger_under_transparent_pixels(tmp_path):
    images, labels = pictures(300, (3, 16, 16), classes=3)
    pixels = (
        torch.cat([images, torch.ones(300, 1, 16, 16)], 1).mul(255).round().byte().permute(0, 2, 3, 1).numpy()
    )
    pixels[:, :4, :, 3] = 0
    pixels[::7, :3, :3, :3], labels[::7] = 255 * (np.indices((3, 3)).sum(0) % 2)[..., None], 0
    for index, (image, label) in enumerate(zip(pixels, labels.tolist(), strict=True)):
        pillow(place(tmp_path, f"{label}/{index}.png"), image)
    data = read(tmp_path)
    report = guard.audit(data, verbose=0)
    assert [screen.file_view for screen in report.screens] == ["opaque"]
    assert len({int(data.paths[index].stem) for index in report.suspects} ^ set(range(0, 300, 7))) <= 3


def test_images_that_are_all_alike_are_an_error():
    images, labels = torch.ones(100, 1, 8, 8), torch.arange(100) % 2
    with pytest.raises(ValueError, match="all alike"):
        survey(as_feed((images, labels))).require_variety()
    images[70, 0, 3, 3] = 0
    survey(as_feed((images, labels))).require_variety()


def test_an_image_folder_that_clips_is_an_error(tmp_path):
    pillow(place(tmp_path, "a/1.png"), (4095 * RAMP).astype(np.uint16))
    folder = ImageFolder(tmp_path, ToTensor())
    for data in (folder, DataLoader(Subset(folder, [0]))):
        with pytest.raises(ValueError, match=r"ImageFolder clips.*1\.png"):
            as_tensors(data)


def test_each_file_is_decoded_once(tmp_path, monkeypatch):
    for name in ("train/a/1", "train/b/2", "val/a/3"):
        pillow(place(tmp_path, f"{name}.png"), (4095 * RAMP).astype(np.uint16))
    decoded, decode = [], files.decode
    monkeypatch.setattr(files, "decode", lambda content: decoded.append(1) or decode(content))
    for data in Stored(tmp_path).read_all(["train", "val"], None, None):
        as_tensors(data), other_views(data)
    assert len(decoded) == 3
