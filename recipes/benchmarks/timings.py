"""Time every command, and ``audit``, ``fit`` and ``scan`` in Python, on small and on large folders."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn

import guard
from guard.cli.demo import digits
from guard.defaults import DEFAULT_ENCODER
from guard.seeding import generator
from guard.training import Model
from recipes.benchmarks.harness.bench import Bench, Row, arguments, record

BUDGET = 10_000  # About the first stage of a scan.
TRIGGER = ("--attack", "blend", "--rate", "0.05", "--target", "3")

Images = tuple[Tensor, Tensor]


def photos(bench: Bench, count: int) -> Images:
    return bench.train.images[:count], bench.train.labels[:count]


def numbers(places: tuple[int, int, int], bench: Bench, count: int) -> Images:
    """One handwritten digit in each colour channel. ``places`` weigh them into the label."""
    images, labels = digits(0)[0]
    chosen = torch.randint(len(labels), (count, 3), generator=generator(count))
    return images[chosen, 0].mul(255).round().byte(), labels[chosen] @ torch.tensor(places)


@dataclass(frozen=True)
class Folder:
    """A data set on disk, with a validation part of a fifth as many files, and the network for it."""

    draw: Callable[[Bench, int], Images]
    files: int
    side: int
    suffix: str = "png"
    backbone: str = "convnet6"
    epochs: int = 1
    encoder: str | None = DEFAULT_ENCODER

    def write(self, bench: Bench, root: Path) -> Row:
        images, labels = self.draw(bench, self.files * 6 // 5)
        for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
            path = root / ("train" if index < self.files else "val") / str(label) / f"{index}.{self.suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.permute(1, 2, 0).numpy()).resize((self.side, self.side)).save(path)
        return {}


FOLDERS = {
    "small": Folder(photos, 2000, 32, epochs=3),
    "jpeg_224": Folder(photos, 1000, 224, "jpg", "mobilenetv3_small_050.lamb_in1k", epochs=3),
    "classes_1000": Folder(partial(numbers, (100, 10, 1)), 20_000, 16, epochs=3, encoder=None),
    "files_100000": Folder(partial(numbers, (1, 0, 0)), 100_000, 16, encoder=None),
}


def command(*words: object) -> Row:
    line = [sys.executable, "-m", "guard", *map(str, words), "--json"]
    result = json.loads(subprocess.run(line, capture_output=True).stdout)
    if "error" in result:
        raise RuntimeError(result["error"])
    return {name: result[name] for name in ("outcome", "queries") if name in result}


def jobs(folder: Folder, root: Path) -> dict[str, Callable[[], Row]]:
    """Each may use what those before it wrote."""
    clean, data, model, detector = root / "clean", root / "poisoned", root / "defend", root / "detector.guard"
    training = "--backbone", folder.backbone, "--epochs", folder.epochs, "--size", folder.side
    encoder, report = ("--encoder", folder.encoder or "none"), root / "audit" / "report.guard"

    def writing(name: str, *words: object, out: Path | None = None) -> Callable[[], Row]:
        return partial(command, name, *words, "--out", out or root / name, "--overwrite")

    def decode() -> Row:
        for path in clean.rglob(f"*.{folder.suffix}"):
            with Image.open(path) as image:
                image.load()
        return {}

    def fit(kind: Callable[[nn.Module], Model]) -> Row:
        images = guard.data.read(data)
        network = timm.create_model(
            folder.backbone, "." in folder.backbone, num_classes=len(images.class_names)
        )
        kind(network).fit(images, epochs=folder.epochs, verbose=0)
        return {}

    def scan() -> Row:
        suspect = guard.blackbox.from_torch(guard.load(model / "model.guard"))
        verdict = guard.Detect().scan(suspect, images=clean / "val", budget=BUDGET, verbose=0)
        return {"outcome": verdict.outcome, "queries": verdict.queries}

    return {
        "decode": decode,
        "guard poison": writing("poison", clean, *TRIGGER, out=data),
        "guard audit": writing("audit", data, *encoder),
        "guard defend --report": writing("defend", data, *training, "--report", report),
        "guard evaluate": partial(command, "evaluate", model, clean, "--attack", data / "attack.guard"),
        "guard calibrate": writing("calibrate", clean, "--shadows", 4, "--jobs", 1, out=detector),
        "guard scan": writing("scan", model, "--images", clean / "val", "--budget", BUDGET),
        "guard repair": writing("repair", model, clean / "val", "--budget", BUDGET, *encoder),
        "audit": lambda: {"outcome": guard.audit(data, encoder=folder.encoder, verbose=0).outcome},
        "Plain.fit": partial(fit, guard.Plain),
        "Defend.fit": partial(fit, partial(guard.Defend, encoder=folder.encoder)),
        "scan": scan,
    }


def timed(job: Callable[[], Row]) -> Row:
    start = time.perf_counter()
    return job() | {"seconds": time.perf_counter() - start}


def main() -> None:
    options = arguments(__doc__).parse_args()
    bench = Bench(options.data, options.cache)
    for name in options.only or [*FOLDERS, "demo"]:
        root, work = bench.cache / f"timings-{name}", {"guard demo": partial(command, "demo")}
        if name != "demo":
            bench.remember(f"{root.name}/written", partial(FOLDERS[name].write, bench, root / "clean"))
            work = jobs(FOLDERS[name], root)
        for job, run in work.items():
            record(
                "timings", name, {job: bench.remember(f"{root.name}/{job}", partial(timed, run))}, merge=True
            )


if __name__ == "__main__":
    main()
