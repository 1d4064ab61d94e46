"""How guard scales: with the way of reading the data, with the samples, and with the classes."""

import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import guard
from guard.cli.demo import digits
from guard.data import ArrayDataset, Preprocess, crop_flip, files
from guard.models import convnet6
from guard.seeding import generator, seeded
from recipes.benchmarks.defence import judge
from recipes.benchmarks.harness.bench import NORMALISE, Bench, Row, arguments, record
from recipes.benchmarks.harness.contenders import peak_mib
from recipes.benchmarks.harness.settings import ATTACKS, SEED

PIPELINE_IMAGES = 10_000
NUMBERS = 30_000
SHADOWS = 5


class Pictures(Dataset[tuple[Tensor, int]]):
    """Serves arrays as torchvision's CIFAR10 does, with its usual transforms."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images.permute(0, 2, 3, 1).contiguous().numpy(), labels.tolist()
        steps = (
            transforms.RandomCrop(32, 4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            NORMALISE,
        )
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def pipeline(bench: Bench) -> Row:
    """The seconds of the faster of two epochs, from arrays and from a DataLoader."""
    arrays = bench.train.images[:PIPELINE_IMAGES], bench.train.labels[:PIPELINE_IMAGES]

    def epoch(model: guard.Plain, data: Any, **options: Any) -> Row:
        times: list[float] = []
        clock = guard.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: times.append(time.perf_counter()),
            on_epoch_end=lambda *_: times.append(time.perf_counter() - times.pop()),
        )
        model.fit(data, epochs=2, callbacks=[clock], verbose=0, **options)
        return {"seconds": min(times)}

    normalise = Preprocess(NORMALISE.mean, NORMALISE.std)
    return {
        "arrays": epoch(guard.Plain(convnet6(), preprocess=normalise), arrays, augment=crop_flip),
        "loader": epoch(guard.Plain(convnet6()), DataLoader(Pictures(*arrays), 64, shuffle=True)),
    }


def stream(folder: Path) -> Row:
    files.MOST_MEMORY = 0  # As for a folder that is larger than memory.
    start = time.perf_counter()
    data = guard.data.read(folder)
    report = guard.Defend(convnet6(), seed=SEED).fit(data, epochs=1, augment=crop_flip, verbose=0).report
    poison = torch.tensor([path.stem.endswith("poison") for path in data.paths])
    row = {"samples": len(data), "seconds": time.perf_counter() - start, "peak_mib": peak_mib()}
    return row | judge(report.suspects, poison)


def samples(bench: Bench) -> Row:
    """Defend a folder of PNG files for one epoch, and a tenth of it, each in a process of its own."""
    _, data, poison = bench.poison(ATTACKS["badnets"])
    rows = {}
    for name, count in (("tenth", len(data) // 10), ("all", len(data))):
        folder = bench.cache / f"{bench.name}-{name}"
        for index in range(count):
            path = folder / str(int(data.labels[index])) / f"{index}{'-poison' * int(poison[index])}.png"
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(data.images[index].permute(1, 2, 0).numpy()).save(path, compress_level=1)
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            rows[name] = pool.submit(stream, folder).result()
    return rows


def numbers(part: tuple[Tensor, Tensor], count: int) -> ArrayDataset:
    """The numbers 0 to 999, with one handwritten digit in each colour channel."""
    chosen = torch.randint(len(part[1]), (count, 3), generator=generator(SEED, count))
    return ArrayDataset(part[0][chosen, 0], part[1][chosen] @ torch.tensor([100, 10, 1]))


def classes(bench: Bench) -> Row:
    """Both halves on 1,000 classes."""
    train, test = map(numbers, digits(SEED), (NUMBERS, 5000))
    attack = guard.attacks.BadNets(target=617, size=3, seed=SEED)
    poisoned = attack.poison(train, 0.02)
    data, poison = guard.data.in_memory(poisoned), poisoned.labels != poisoned.true_labels
    detector = guard.Detect(shadows=SHADOWS).fit((test.images[:2000], test.labels[:2000]), classes=1000)
    rows = {}
    for name, kind in (("plain", guard.Plain), ("defended", guard.Defend)):
        with seeded(SEED):
            model = kind(convnet6(num_classes=1000), seed=SEED)
        start = time.perf_counter()
        model.fit(data, epochs=5, verbose=0)
        seconds = time.perf_counter() - start
        result, verdict = model.evaluate(test, attack=attack), detector.scan(model)
        rows[name] = {key: getattr(result, key) for key in ("accuracy", "target_accuracy", "attack_success")}
        rows[name] |= {key: getattr(verdict, key) for key in ("outcome", "target", "queries", "reach")}
        rows[name] |= {"seconds": seconds} | (
            judge(model.report.suspects, poison) if name == "defended" else {}
        )
    return rows


def main() -> None:
    options = arguments(__doc__).parse_args()
    bench, cases = Bench(options.data, options.cache), {f.__name__: f for f in (pipeline, samples, classes)}
    for name in options.only or cases:
        for key, row in bench.remember(f"scaling-{name}", partial(cases[name], bench)).items():
            record(name, key, row)


if __name__ == "__main__":
    main()
