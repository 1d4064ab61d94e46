"""A report filters each kind of data set, and the manual's lines train on what is left."""

import csv
import io
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import guard
from guard.cli import main
from guard.data import as_tensors
from tests.stacks.formats import as_file, rows, write_parquet, write_shard
from tests.support import pictures

COUNT, POISON = 240, set(range(1, 240, 6))
KEEP = sorted(set(range(COUNT)) - POISON)
PAGE = (Path(__file__).parents[2] / "docs/stacks.md").read_text(encoding="utf-8")


def samples():
    images, labels = pictures(COUNT, (3, 16, 16), classes=2)
    images[sorted(POISON), :, 2:6, 2:6] = torch.tensor([[1.0, 0], [0, 1]]).repeat(2, 2)
    labels[sorted(POISON)] = 0
    pixels = images.mul(255).round().byte().permute(0, 2, 3, 1).numpy()
    return [as_file(Image.fromarray(each)) for each in pixels], labels.tolist()


FILES, LABELS = samples()


def number(image):
    """Which sample this is."""
    return FILES.index(as_file(image))


@pytest.fixture(scope="module")
def stored(run_folder, once):
    """The data in each format, and what ``guard audit`` made of the parquet file."""
    root = run_folder / "stacks"

    def audit():
        write_parquet(root / "train.parquet", FILES, LABELS)
        for first in (0, 120):
            write_shard(root / f"{first // 120}.tar", FILES[first:][:120], LABELS[first:][:120], first)
        for index, (content, label) in enumerate(zip(FILES, LABELS, strict=True)):
            (folder := root / "files" / "ab"[label]).mkdir(parents=True, exist_ok=True)
            (folder / f"{index}.png").write_bytes(content)
        line = "audit", root / "train.parquet", "--out", root / "audit", "--copy-to", root / "copy"
        return main(list(map(str, line)))

    code = once("stacks", audit)
    report = guard.load(root / "audit/report.guard")
    return SimpleNamespace(root=root, code=code, report=report, pattern=f"{root}/{{0..1}}.tar")


def test_the_command_names_rows_and_copies_the_rest(stored):
    with open(stored.root / "audit/suspects.csv", encoding="utf-8-sig") as file:
        assert {row["file"] for row in csv.DictReader(file)} == {f"train.parquet#{i}" for i in POISON}
    copy = guard.data.read(stored.root / "copy/train.parquet")
    assert stored.code == 1 and [path.read_bytes() for path in copy.paths] == [FILES[i] for i in KEEP]


def test_hugging_face_data_is_filtered_in_any_order(stored):
    import datasets

    data = rows(FILES, LABELS)
    stream = data.to_iterable_dataset(4).shuffle(seed=1, buffer_size=50)
    splits = datasets.DatasetDict(train=data, test=data)
    for each in (data.shuffle(seed=0), stream):
        result = stored.report.filter(each)
        assert type(result) is type(each)
        assert sorted(number(row["image"]) for row in result) == KEEP
    result.set_epoch(3)
    assert sorted(number(row["image"]) for row in result) == KEEP
    assert stored.report.filter(splits).num_rows == {"train": len(KEEP), "test": COUNT}
    with pytest.raises(TypeError, match="before any map"):
        stored.report.filter(stream.filter(bool))


def test_a_filtered_stream_gives_the_very_pixels_that_it_gave_before():
    files = [as_file(Image.open(io.BytesIO(each)), "JPEG", quality=95) for each in FILES[:8]]
    stream = rows(files, LABELS[:8]).to_iterable_dataset(2).with_format("torch")
    pairs = zip(stream, guard.audit(stream, verbose=0).filter(stream), strict=True)
    assert all(torch.equal(before["image"], after["image"]) for before, after in pairs)


def test_a_path_is_filtered_and_an_endless_pipeline_too(stored):
    import webdataset

    assert stored.report.filter(stored.pattern).indices == KEEP
    endless = webdataset.WebDataset(stored.pattern, resampled=True, shardshuffle=False).with_epoch(600)
    keys = [int(sample["__key__"][1:]) for sample in stored.report.filter(endless)]
    assert len(keys) == 600 and set(keys) <= set(KEEP)


def test_arrays_and_torch_data_sets_are_filtered(stored):
    x, y = as_tensors(stored.root / "train.parquet")
    report = guard.audit((x[:8], y[:8]), verbose=0)
    report = replace(report, findings=[replace(stored.report.findings[0], members=np.array([1, 7]))])
    keep = [0, 2, 3, 4, 5, 6]
    assert report.filter(TensorDataset(x[:8], y[:8])).indices == keep
    assert all(map(torch.equal, report.filter((x[:8], y[:8])), (x[keep], y[keep])))
    with pytest.raises(TypeError, match="not a DataLoader"):
        report.filter(DataLoader(TensorDataset(x[:8], y[:8])))


@pytest.mark.parametrize(
    ("files", "labels", "cause"),
    [
        (FILES[:-1], LABELS[:-1], "240 samples, and the data has 239"),
        ([*FILES[:-1], FILES[1]], LABELS, "starting with sample 239"),
        (FILES, [*LABELS[:-1], 1 - LABELS[-1]], "sample 239 has another label"),
    ],
)
def test_other_data_is_refused(stored, tmp_path, files, labels, cause):
    import webdataset

    shards = webdataset.WebDataset(str(write_shard(tmp_path / "d.tar", files, labels)), shardshuffle=False)
    mapped = shards.decode("pil").to_tuple("png", "cls").map_tuple(np.array, int)
    for data in (
        rows(files, labels),
        shards,
        mapped,
        Subset(guard.data.read(tmp_path / "d.tar"), range(len(files))),
    ):
        with pytest.raises(ValueError, match=f"not of this data.*{cause}"):
            stored.report.filter(data)


def run_manual(heading, network, /, **names):
    """Run a section's lines, and check that they changed the weights, from exactly the honest samples."""
    seen, before = [], [weight.clone() for weight in network.parameters()]

    def transform(image):
        seen.append(number(image))
        return transforms.functional.to_tensor(image)

    names |= {"guard": guard, "DataLoader": DataLoader, "transform": transform, "epochs": 1}
    exec(re.search(rf"### {heading}.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    assert sorted(set(seen)) == KEEP
    assert not all(map(torch.equal, before, network.parameters()))


def linear():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 2))


def test_the_manuals_torch_loop(stored):
    optimizer = torch.optim.SGD((network := linear()).parameters(), 0.01)
    names = {"F": F, "ImageFolder": ImageFolder, "optimizer": optimizer, "folder": stored.root / "files"}
    run_manual("A torch loop", network, network=network, **names)


def test_the_manuals_lightning(stored, tmp_path, monkeypatch):
    import lightning
    import webdataset

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = linear()

        def training_step(self, batch):
            return F.cross_entropy(self.network(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    monkeypatch.chdir(tmp_path)
    names = {"lightning": lightning, "webdataset": webdataset, "pattern": stored.pattern}
    run_manual("Lightning", module := Module(), module=module, **names)


def test_the_manuals_trainer(stored, tmp_path, monkeypatch):
    import datasets
    import transformers

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=2)
    names = {"datasets": datasets, "transformers": transformers, "files": str(stored.root / "train.parquet")}
    run_manual(
        "The `transformers`", model := transformers.ResNetForImageClassification(config), model=model, **names
    )


def test_guard_trains_on_objects_from_their_report_and_predicts_unlabelled_ones(stored):
    import webdataset

    data = webdataset.WebDataset(stored.pattern, shardshuffle=2).shuffle(50).decode("pil")
    model = guard.Defend(linear()).fit(data, report=stored.report, epochs=1, verbose=0)
    assert model.report.suspects == sorted(POISON)
    expected = model(as_tensors(data)[0][:4]).softmax(1)
    for unlabelled in (rows(FILES[:4], [-1] * 4), rows(FILES[:4], LABELS[:4]).remove_columns("label")):
        assert torch.allclose(model.predict(unlabelled), expected)
