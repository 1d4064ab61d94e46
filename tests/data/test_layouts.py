"""Each way of laying out parts and labels gives the right classes, or an error that names the cause."""

import json

import pytest
from PIL import Image

from guard.data import read
from guard.data.readers import tree
from guard.data.stored import Stored
from guard.data.summary import summarise

ROWS = {"train": [(1, "cat"), (2, "dog"), (3, "dog")], "val": [(4, "dog"), (5, "cat")]}


def build(root, layout):
    """A key is an image's path, to be filled in for a part's rows, or a table's, with its header and row."""
    for pattern, value in layout.items():
        part, *text = (value,) if isinstance(value, str) else value
        rows = [
            {"i": i, "y": y, "cat": int(y == "cat"), "dog": int(y == "dog"), "p": p, "v": p == "val"}
            for p in part.split()
            for i, y in ROWS[p]
        ]
        for row in rows:
            (path := root / pattern.format(**row)).parent.mkdir(parents=True, exist_ok=True)
            if not text:
                Image.new("L", (4, 4), row["i"]).save(path)
        if text:
            path.write_bytes(
                (text[0] + "".join(text[1].format(**row) + "\n" for row in rows)).encode(*text[2:])
            )
    return root


def rows_of(path, part="train", **options):
    data = read(path, part, **options)
    return sorted((round(255 * float(image.mean())), data.class_names[label]) for image, label in data)


def two_parts(train, val):
    return {f"{train}/{{y}}/{{i}}.png": "train", f"{val}/{{y}}/{{i}}.png": "val"}


def in_each_part(name, header, row):
    return {"{p}/{i}.png": "train val"} | {f"{part}/{name}": (part, header, row) for part in ROWS}


LABELS = "id,label\n", "{i},{y}"
PARTED = {
    "training_set": two_parts("training_set", "test_set") | {"single_prediction/{i}.png": "val"},
    "train_images": two_parts("train_images", "val_images"),
    "camel case": two_parts("wrapper/TrainSet", "wrapper/validationdata"),
    "nested": two_parts("seg_train/seg_train", "seg_test/seg_test") | {"seg_pred/seg_pred/{i}.png": "val"},
    "beside annotations": two_parts("images/train", "images/val") | {"meta/{i}.txt": ("val", "", "{i}")},
    "under images": two_parts("train/images", "val/images"),
    "an unlabelled test": two_parts("train", "val") | {"test/unknown/{i}.png": "train"},
    "a second train": two_parts("train", "val") | {"train_old/{y}/{i}.png": "val"},
    "parts in a part": two_parts("train/train", "train/val"),
    "parts in classes": {"{y}/{p}/{i}.png": "train val"},
    "metadata.csv": in_each_part("metadata.csv", "file_name,label\n", "{i}.png,{y}"),
    "metadata.jsonl": in_each_part("metadata.jsonl", "", '{{"file_name": "{i}.png", "label": "{y}"}}'),
    "_classes.csv": in_each_part(
        "_classes.csv", "filename, cat, dog, Unlabeled\n", "{i}.png, {cat}, {dog}, 0"
    ),
    "labels.csv in each": in_each_part("labels.csv", *LABELS),
    "one metadata.csv": {
        "{p}/{i}.png": "train val",
        "metadata.csv": ("train val", "file_name,label\n", "{p}/{i}.png,{y}"),
    },
    "captions": two_parts("train", "val")
    | {"train/metadata.csv": ("train", "file_name,by\n", "{y}/{i}.png,me")},
    "a split column": {
        "images/{i}.bmp": "train val",
        "train.csv": ("train val", "id,label,split\n", "{i},{y},{p}"),
    },
    "is_valid": {"{i}.png": "train val", "list.csv": ("train val", "id,label,is_valid\n", "{i},{y},{v}")},
    "a table for each": {
        "{p}_images/{i}.png": "train val",
        "train.csv": ("train", *LABELS),
        "val.csv": ("val", *LABELS),
    },
    "trainLabels": {
        "{p}/{i}.png": "train val",
        "trainLabels.csv": ("train", *LABELS),
        "valLabels.csv": ("val", *LABELS),
    },
    "a table of the split": {
        "{y}/{i}.png": "train val",
        "x.csv": ("train val", "path,class,set\n", "{y}/{i}.png,{y},{p}"),
    },
}


@pytest.mark.parametrize("name", PARTED)
def test_parts_never_become_classes(tmp_path, name):
    build(tmp_path, PARTED[name])
    assert read(tmp_path).class_names == ["cat", "dog"]
    assert {part: rows_of(tmp_path, part) for part in ROWS} == ROWS


@pytest.mark.parametrize(
    "table",
    [
        ("id,label\n", "{i},{y}"),
        ("image_id,label,width\n", "{i}.png,{y},4"),
        ("id_code,level,notes\n", "{i}.0,{y},"),
        ("id,cat,dog\n", "{i},{cat}.000e+00,{dog}E+00"),
        (",photo,animal\n", "9{i},{i}.png,{y}"),
        ("lesion_id,image_id,dx,age\n", "L{i},{i},{y},50"),
        ("image_id,cat,dog\n", "{i},{cat},{dog}"),
        ("image,cat,dog,source\n", "{i},{cat}.0,{dog}.0,web"),
        ("", "{i}.png,{y}"),
        ("", "{y};train_images/{i}"),
        ("", "{i}.png {y}"),
        ("Größe,id,label\n", "é,{i},{y}", "cp1252"),
        ("id\tlabel\n", "{i}\t{y}", "utf-16"),
        ("\ufeffid\tlabel\n", "{i}\t{y}", "utf-16-be"),
    ],
)
def test_kaggles_manifests(tmp_path, table):
    root = build(tmp_path / "data", {"train_images/{i}.png": "train", "train.csv": ("train", *table)})
    build(root, {"test.csv": ("val", "id,width\n", "{i},4"), "sample_submission.csv": ("val", *LABELS)})
    (root / "test_images").mkdir()
    for name in "12345":  # The same names as in the training part.
        Image.new("L", (4, 4), 99).save(root / "test_images" / f"{name}.png")
    stored = Stored(root)
    assert stored.parts == ["train"] and "test.csv is not read" in stored.reader.notes[0]
    assert rows_of(root) == rows_of(root / "train.csv") == ROWS["train"]
    assert rows_of(stored.copy(tmp_path / "copy", {"train": [1]})) == [(1, "cat"), (3, "dog")]


@pytest.mark.parametrize(
    "images", ["{i}.png", "train/train/{i}.png", "images/{y}/{i}.png", "images_part_{cat}/{i}.png"]
)
def test_a_table_of_any_name_finds_its_images(tmp_path, images):
    build(
        tmp_path,
        {
            images: "train",
            "ground truth.csv": ("train", *LABELS),
            "log.csv": ("val", "epoch,loss\n", "{i},0.1"),
        },
    )
    assert rows_of(tmp_path) == ROWS["train"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("names", [("£", "€"), ("Größe", "crème brûlée")])
def test_text_keeps_its_letters(tmp_path, names, encoding):
    build(tmp_path, {"{i}.png": "val"})
    (tmp_path / "x.csv").write_bytes("id,label\n4,{}\n5,{}\n".format(*names).encode(encoding))
    assert rows_of(tmp_path / "x.csv") == [(4, names[0]), (5, names[1])]


@pytest.mark.parametrize("one", ["1.0", "01", "１", "1.000000000000000000e+00"])
def test_a_number_has_one_class_however_it_is_written(tmp_path, one):
    build(tmp_path, {"{i}.png": "train"})
    (tmp_path / "x.csv").write_text(f"id,label\n1,0\n2,1\n3,{one}\n", encoding="utf-8")
    assert read(tmp_path / "x.csv").labels.tolist() == [0, 1, 1]


def test_fiftyone_keeps_its_class_order(tmp_path):
    build(tmp_path, {"{p}/data/{i}.png": "train val"})
    labels = {"train": {"1": 1, "2": 0, "3": {"label": "dog"}}, "val": {"4": "dog", "5": "cat"}}
    for part in ROWS:
        (tmp_path / part / "labels.json").write_text(
            json.dumps({"classes": ["dog", "cat"], "labels": labels[part]})
        )
    assert read(tmp_path, "val").class_names == ["dog", "cat"]
    assert {part: rows_of(tmp_path, part) for part in ROWS} == ROWS


@pytest.mark.parametrize(
    "names",
    [
        [".net", "license", "readme"],
        ["5", "5,000", "5.000"],
        ["bus", "freight_train", "test_tube", "truck"],
        ["image", "label"],
    ],
)
def test_classes_of_any_name_stay(tmp_path, names):
    build(tmp_path, {f"{name}/{{i}}.png": "val" for name in [*names, ".git"]})
    (tmp_path / ".idea").mkdir()
    (tmp_path / ".idea" / "workspace").touch()
    assert read(tmp_path).class_names == names and len(read(tmp_path)) == 2 * len(names)


@pytest.mark.parametrize("missing", ["NaN", "nan", "-1", "-1.0", "NA", "#N/A", "#REF!", "None", ""])
def test_a_missing_label_is_no_class(tmp_path, missing):
    build(tmp_path, {"{i}.png": "train"})
    (tmp_path / "x.csv").write_text(f"id,label,split\n1,0,train\n2,1,train\n3,{missing},train\n")
    with pytest.raises(ValueError, match="line 4: the label is empty or missing"):
        read(tmp_path / "x.csv")
    (tmp_path / "x.csv").write_text(f"id,label,split\n1,0,train\n2,1,train\n3,{missing},test\n")
    assert Stored(tmp_path / "x.csv").parts == ["train"] and rows_of(tmp_path / "x.csv") == [
        (1, "0"),
        (2, "1"),
    ]


@pytest.mark.parametrize("names", [("-1", "1"), ("None", "scratch")])
def test_a_label_that_only_looks_missing_is_a_class(tmp_path, names):
    build(tmp_path, {"{i}.png": "val"})
    (tmp_path / "x.csv").write_text("id,label\n4,{}\n5,{}\n".format(*names))
    assert rows_of(tmp_path / "x.csv") == [(4, names[0]), (5, names[1])]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({"{p}/{y}.{i}.png": "train val"}, "look like parts"),
        ({"{p}/data/{i}.png": "train val"}, "look like parts"),
        (two_parts("amazon", "webcam"), "either level may name the classes"),
        (two_parts("train_a", "train_b"), "two folders for one part"),
        ({"1/{i}.png": "train", "01/{i}.png": "val"}, "look like one"),
        ({"x{i}/{i}.png": "train", "x.csv": ("train", *LABELS)}, "different labels"),
        ({"{i}.png": "train", "a.csv": ("train", *LABELS), "b.csv": ("train", *LABELS)}, "Several tables"),
        ({"a/{i}.png": "train", "b/{i}.png": "train", "train.csv": ("train", *LABELS)}, "'1' may mean"),
        (
            {"{i}.png": "train", "train.csv": ("train", "id,kind,size\n", "{i},{y},4")},
            r"call it label:\s+kind\s+size",
        ),
        (
            {"{i}.png": "train", "train.csv": ("train", "id,dog,any\n", "{i},{cat},1")},
            "line 2: it has several",
        ),
        (
            {"{i}.png": "val", "train.csv": ("train val", "", "{i}.png,{y}")},
            r"3 of 5.*\n.*1\.png: there is no such",
        ),
    ],
)
def test_an_ambiguous_layout_is_refused_by_its_cause(tmp_path, layout, cause):
    with pytest.raises(ValueError, match=cause):
        read(build(tmp_path, layout))


@pytest.mark.parametrize("name", ["images", "train"])
def test_class_folders_beside_a_folder_with_no_images(tmp_path, name):
    build(tmp_path, {f"{name}/{{y}}/{{i}}.png": "train", "meta/list.txt": ("train", "", "{i}")})
    assert rows_of(tmp_path) == ROWS["train"]


def test_numbered_labels_in_a_part_are_classes(tmp_path):
    build(tmp_path, {"{p}/label_{dog}/{i}.png": "train val"})
    assert rows_of(tmp_path, "val") == [(4, "label_1"), (5, "label_0")]


def test_naming_the_classes_settles_a_doubt(tmp_path):
    build(tmp_path, two_parts("a", "b"))
    assert rows_of(tmp_path, class_names=["a", "b"]) == [(1, "a"), (2, "a"), (3, "a"), (4, "b"), (5, "b")]


@pytest.mark.parametrize("row", ["{}.png,cat\n", "{}.png,-1\n"])
def test_a_long_list_of_faults_is_cut_short(tmp_path, row):
    (tmp_path / "x.csv").write_text("path,label\na.png,dog\n" + "".join(map(row.format, range(1000))))
    with pytest.raises(ValueError, match=r"and 9\d\d more$") as error:
        read(tmp_path / "x.csv")
    assert str(error.value).count("\n") < 60


def test_links_that_fan_out_are_refused(tmp_path):
    build(tmp_path, {"data/{y}/{i}.png": "train"})
    folder = tmp_path / "data" / "cat"
    for level in range(25):  # 2**25 routes to the last.
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (folder / name).symlink_to(tmp_path / str(level))
        folder = tmp_path / str(level)
    with pytest.raises(ValueError, match="limit of 16 routes"):
        read(tmp_path / "data")


@pytest.mark.parametrize("limit", ["MOST_FILES", "MOST_DEPTH"])
def test_a_tree_past_its_limits_is_refused(tmp_path, monkeypatch, limit):
    build(tmp_path, {"{y}/a/b/{i}.png": "train"})
    monkeypatch.setattr(tree, limit, 2)
    with pytest.raises(ValueError, match="limit of 2 "):
        read(tmp_path)


def test_the_summary_counts_classes_and_names_what_is_shared_or_unread(tmp_path):
    build(tmp_path, two_parts("train", "val") | {"test/{i}.png": "val"})
    (tmp_path / "val/dog/copy.png").write_bytes((tmp_path / "train/dog/2.png").read_bytes())
    stored = Stored(tmp_path)
    summary = summarise({part: stored.read(part) for part in stored.parts}, stored.reader.notes)
    assert summary.counts == {"train": {"cat": 1, "dog": 2}, "val": {"cat": 1, "dog": 2}}
    assert summary.in_two_parts == 1 and str(summary).endswith("copy.png")
    assert "3 images in 2 classes: cat (1), dog (2)." in str(summary) and "test is not read" in str(summary)
