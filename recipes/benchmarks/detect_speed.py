"""Time Detect().fit with its defaults, and the share of a scan that is spent inside the suspect."""

import shutil
import time
from pathlib import Path

import torch
from torch import Tensor

import guard
from recipes.benchmarks.harness.auditor import CLEAN_IMAGES
from recipes.benchmarks.harness.bench import Bench, arguments, record


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--onnx", type=Path, required=True, help="the suspect, a ResNet-20")
    options = parser.parse_args()
    bench, model, inside = Bench(options.data, options.cache), guard.blackbox.from_onnx(options.onnx), []

    def timed(images: Tensor) -> Tensor:
        start = time.perf_counter()
        answer = model(images)
        inside.append(time.perf_counter() - start)
        return answer

    def fit() -> dict[str, float]:
        shutil.rmtree(shadows, ignore_errors=True)
        start = time.perf_counter()
        guard.Detect().fit(clean, cache=shadows)
        return {"fit_seconds": time.perf_counter() - start, "threads": torch.get_num_threads()}

    clean = bench.test.images[:CLEAN_IMAGES], bench.test.labels[:CLEAN_IMAGES]
    shadows = bench.cache / "timed-shadows"
    row = bench.remember("detect-speed", fit)
    detector = guard.Detect().fit(clean, cache=shadows)
    start = time.perf_counter()
    verdict = detector.scan(timed)
    seconds = time.perf_counter() - start
    row |= {"scan_seconds": seconds, "inside": sum(inside) / seconds, "queries": verdict.queries}
    record("detect_speed", bench.name, row)


if __name__ == "__main__":
    main()
