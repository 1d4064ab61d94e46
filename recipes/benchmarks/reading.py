"""Time ``guard.data.read`` on the same image files in a folder, in parquet and in tar shards."""

import gc
import os
import shutil
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import guard
from guard.data import read_npz
from recipes.benchmarks.harness.bench import arguments, record
from recipes.benchmarks.harness.formats import WRITERS, Samples, encoded

COUNT = 2000
ROUNDS = 7


def samples_of(data: Path) -> tuple[Samples, str]:
    """Return a folder's own files, repeated if they are too few, or the arrays as PNG files."""
    if data.is_dir():
        files = guard.data.read(data)
        pairs = zip(files.paths, files.labels.tolist(), strict=True)
        return list(islice(cycle((path.read_bytes(), label) for path, label in pairs), COUNT)), "jpg"
    arrays = read_npz(data)
    return [(encoded(arrays.images[i], "PNG"), int(arrays.labels[i])) for i in range(COUNT)], "png"


def evict(root: Path) -> None:
    """Drop the files' contents from the operating system's cache. Their names stay in it."""
    for path in filter(Path.is_file, root.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds(root: Path, cached: bool) -> float:
    """Cached files need no waiting, so they are timed by the processor, which other programs do not upset."""
    if not cached:
        evict(root)
    gc.collect()
    clock = time.process_time if cached else time.perf_counter
    start = clock()
    guard.data.read(root)
    return clock() - start


def one_round(roots: dict[str, Path], cache: Path, cached: bool) -> dict[str, float]:
    """Time each format, and the shards a second time, when guard has their index."""
    shutil.rmtree(cache, ignore_errors=True)
    times = {name: seconds(root, cached) for name, root in roots.items()}
    if not cached:
        evict(cache)
    return times | {"shards_again": seconds(roots["shards"], cached)}


def main() -> None:
    options = arguments(__doc__).parse_args()
    samples, suffix = samples_of(options.data)
    options.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.cache) as work:
        roots = {name: Path(work, name) for name in WRITERS}
        for name, write in WRITERS.items():
            write(roots[name], "train", samples, suffix)
        os.sync()
        time.sleep(3)  # guard keeps no index of a file that has only just changed.
        os.environ["XDG_CACHE_HOME"] = str(cache := Path(work, "cache"))
        for cached in (True, False):
            rounds = [one_round(roots, cache, cached) for _ in range(ROUNDS)]
            names = ("parquet", "shards", "shards_again")
            row = {name: median(each[name] / each["folder"] for each in rounds) for name in names}
            row["folder_ms"] = 1000 * median(each["folder"] for each in rounds) / COUNT
            record("reading", f"{options.data.stem}/{'cached' if cached else 'disk'}", row)


if __name__ == "__main__":
    main()
