"""Audit folders of 2,000 and 20,000 files, each in a new process, and record the time and the peak memory.

It runs without the encoder, whose time is the same for every image, and would hide the search's own growth.
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from torchvision.transforms.v2.functional import to_pil_image

import guard
from guard.attacks import BadNets
from recipes.benchmarks.audit_cost import SIDE, seconds
from recipes.benchmarks.harness.audits import FOLDER, Sets, poisoned
from recipes.benchmarks.harness.bench import Row, arguments, record
from recipes.benchmarks.harness.contenders import peak_mib


def measure(folder: str) -> Row:
    spent, report = seconds(lambda: guard.audit(folder, encoder=None, device="cpu", verbose=0))
    caught = sum(report.files[index].endswith("-poison.jpg") for index in report.suspects)
    return {"audit": spent, "peak_mib": peak_mib(), "named": len(report.suspects), "caught": caught}


def run(sets: Sets, count: int) -> Row:
    data, poison = poisoned(sets.train("cifar10", count), BadNets(target=3), 0.1)
    with tempfile.TemporaryDirectory() as folder:
        for index, (image, label) in enumerate(zip(data.images, data.labels.tolist(), strict=True)):
            path = Path(folder, str(label), f"{index}{'-poison' * int(poison[index])}.jpg")
            path.parent.mkdir(exist_ok=True)
            to_pil_image(image).resize((SIDE, SIDE)).save(path, quality=90)
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            row = pool.submit(measure, folder).result()
    return row | {"samples": count, "poison": int(poison.sum()), "pixels": count * 3 * SIDE**2}


def main() -> None:
    options = arguments(__doc__, FOLDER).parse_args()
    sets = Sets(options.data, options.cache)
    for count in options.only or ["2000", "20000"]:
        record("audit_scaling", count, sets.remember(f"scaling/{count}", partial(run, sets, int(count))))


if __name__ == "__main__":
    main()
