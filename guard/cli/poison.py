"""``guard poison``: write a poisoned copy of a data set."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from guard.cli import Result, inputs, output
from guard.cli.attack_options import attack_of
from guard.data.classes import order_classes
from guard.data.readers.folders import list_classes
from guard.data.readers.tree import Folder
from guard.data.stored import Stored
from guard.reports import sheet
from guard.storage import write_atomically
from guard.text import name_class
from guard.training.progress import progress_bar

PRODUCTS = ("train", "val", "test", "poisoned.csv", "attack.guard", "classes.txt")
COLUMNS = ["index", "file", "label", "true_label", "source", "source_index"]


def run(options: Namespace) -> Result:
    out, work, stored = options.out, options.out / output.UNFINISHED, Stored(options.data)
    output.require_apart(out, options.data)
    if Path(options.data).resolve().is_relative_to(out.resolve()):
        raise ValueError(f"The data lies inside --out {out}. Choose another folder.")
    output.refuse_to_replace([out / name for name in PRODUCTS], work, options.overwrite)
    if not (out / "attack.guard").exists() and not (work / "claimed").exists():
        # --overwrite replaces a poisoned copy, and never images that guard did not write.
        for path in (out / part for part in PRODUCTS[:3] if (out / part).exists()):
            raise FileExistsError(f"{path} was not written by guard poison. Choose another --out.")
    channels, height, width = stored.shape()
    parts = ["train", *(part for part in ("val", "test") if part in stored.parts)]
    sets = stored.read_all(
        parts, (channels, options.size or height, options.size or width), inputs.class_names(options)
    )
    inputs.announce(stored, dict(zip(parts, sets, strict=True)))
    names = inputs.names_of(sets[0])
    folders = [re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|\.$', "_", name) or "_" for name in names]
    if len({folder.casefold() for folder in folders}) < len(folders):
        raise ValueError("Two classes would share one folder name. Rename one of them.")
    attack = attack_of(options, names)
    poisoned = attack.poison(sets[0], options.rate, cover_rate=options.cover_rate)

    with output.workspace(work, "copy", options.overwrite) as progress:
        fresh = progress / output.settings_of(options, *map(inputs.stamp, sets))
        files = {
            part: _copy(data, fresh, part, folders)
            for part, data in zip(parts, [poisoned, *sets[1:]], strict=True)
        }
        output.claim(work)
        attack.save(out / "attack.guard")
        for part in PRODUCTS[:3]:
            if (out / part).exists():
                (out / part).rename(fresh / f"earlier-{part}-{len(list(fresh.iterdir()))}")
            if part in parts:
                (fresh / part).rename(out / part)
        # A sample's index in the copy, as suspects.csv gives it, is not its index in the source.
        places = {
            entry.path: index for index, entry in enumerate(list_classes(Folder(out / "train")).entries())
        }
        rows: list[list[Any]] = [
            [
                places[out / files["train"][i]],
                files["train"][i],
                names[poisoned.labels[i]],
                names[poisoned.true_labels[i]],
                inputs.file_name(sets[0], i, options.data),
                i,
            ]
            for i in poisoned.indices
        ]
        rows.sort(key=lambda row: row[0])
        write_atomically(out / "poisoned.csv", sheet(COLUMNS, rows))
        write_atomically(out / "classes.txt", "".join(f"{folder}\n" for folder in folders).encode())
    targets = ", ".join(name_class(target, names) for target in attack.labels.targets)
    aim = f"toward class {targets}" if targets else f"under {attack.labels}"
    text = f"Poisoned {len(rows):,} of {len(poisoned):,} images {aim}."
    if order_classes(folders) != folders:
        text += f" To keep its class order, read it with --classes {out / 'classes.txt'}."
    return Result(
        text, {"samples": len(poisoned), "target": attack.target, "poisoned": [row[1] for row in rows]}
    )


def _copy(data: Any, root: Path, part: str, folders: list[str]) -> list[str]:
    """Write every sample as an image named by its index, so that no name gives the poison away."""
    files = []
    with progress_bar(part, len(data), True) as advance:
        for index in range(len(data)):
            image, label = data[index]
            files.append(f"{part}/{folders[label]}/{index:07}.{'png' if len(image) in (1, 3) else 'tif'}")
            (root / files[-1]).parent.mkdir(parents=True, exist_ok=True)
            _save(image.clamp(0, 1).mul(255).round().byte(), root / files[-1])
            advance()
    return files


def _save(pixels: Tensor, path: Path) -> None:
    """A PNG holds grey or RGB. Other bands become the pages of a TIFF."""
    if path.suffix == ".png":
        to_pil_image(pixels).save(path, compress_level=1)  # Half the time, for half as many bytes again.
    else:
        first, *rest = map(to_pil_image, pixels)
        first.save(path, save_all=True, append_images=rest)
