"""On a GPU: the images per second of an audit and of a 224-pixel scan, and a profile of defended training."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor

import guard
from guard.data import crop_flip
from guard.data.convert import resize
from guard.training import pick_device
from recipes.benchmarks.harness.bench import Bench, Row, arguments, record
from recipes.benchmarks.harness.settings import ATTACKS, PREPROCESS

SIDE = 224
LARGE_IMAGES = 3000
BUDGET = 16_000  # The first two stages.


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def enlarged(images: Tensor) -> Tensor:
    parts = (resize(part.to(pick_device(None)).float(), (SIDE, SIDE)) for part in images.split(500))
    return torch.cat([part.round().byte().cpu() for part in parts])


def audit(bench: Bench, large: bool) -> Row:
    _, data, _ = bench.poison(ATTACKS["blend"])
    images = enlarged(data.images[:LARGE_IMAGES]) if large else data.images
    report, seconds = timed(lambda: guard.audit((images, data.labels[: len(images)]), verbose=0))
    return {"images": len(images), "seconds": seconds, "outcome": report.outcome, "notes": list(report.notes)}


def scan(bench: Bench) -> Row:
    """Scan a ResNet-18 that trained briefly on enlarged images, and time the share of ``query_fn``."""
    train = enlarged(bench.train.images[:LARGE_IMAGES]), bench.train.labels[:LARGE_IMAGES]
    model = guard.Plain(timm.create_model("resnet18", num_classes=bench.classes), preprocess=PREPROCESS)
    query = guard.blackbox.from_torch(model.fit(train, epochs=5, verbose=0).to(pick_device(None)))
    clean, inside = enlarged(bench.test.images[:128]), []

    def watched(images: Tensor) -> Tensor:
        scores, seconds = timed(lambda: query(images).cpu())
        inside.append(seconds)
        return scores

    verdict, seconds = timed(lambda: guard.Detect().scan(watched, images=clean, budget=BUDGET, verbose=0))
    return {"images": verdict.queries, "seconds": seconds, "inside": sum(inside) / seconds}


def profile(bench: Bench, backbone: str, graphs: bool) -> Row:
    """Time the second epoch of ``Defend.fit``, and the kernels and launches of the third."""
    _, data, _ = bench.poison(ATTACKS["badnets"])
    profiler, ends = torch.profiler.profile(), []

    def on_epoch_end(epoch: int, logs: Any) -> None:
        ends.append(time.perf_counter())
        if epoch:
            profiler.start() if epoch == 1 else profiler.stop()

    model = guard.Defend(bench.backbone(backbone, 0), preprocess=PREPROCESS).compile(cuda_graphs=graphs)
    clock = guard.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)
    model.fit(data, epochs=3, batch_size=64, augment=crop_flip, callbacks=[clock], verbose=0)
    steps, events = -(-len(data) // 64), profiler.key_averages()
    kernels = [event for event in events if event.device_type.name == "CUDA" and "#" not in event.key]
    return {
        "step_ms": 1e3 * (ends[1] - ends[0]) / steps,
        "kernel_ms": sum(event.self_device_time_total for event in kernels) / 1e3 / steps,
        "kernels": sum(event.count for event in kernels) / steps,
        "launches": sum(event.count for event in events if "Launch" in event.key) / steps,
    }


def main() -> None:
    options = arguments(__doc__).parse_args()
    bench = Bench(options.data, options.cache)
    cases = {
        "profile/wrn_16_1": partial(profile, bench, "wrn_16_1", graphs=False),
        "profile/wrn_16_1_graphs": partial(profile, bench, "wrn_16_1", graphs=True),
        "throughput/audit_32": partial(audit, bench, large=False),
        "throughput/audit_224": partial(audit, bench, large=True),
        "throughput/scan_224": partial(scan, bench),
    }
    for name in options.only or cases:
        record(*name.split("/"), bench.remember(name.replace("/", "-"), cases[name]))


if __name__ == "__main__":
    main()
