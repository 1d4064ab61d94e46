"""Scan other people's models, given as ONNX files."""

from pathlib import Path

from guard.blackbox import from_onnx
from guard.seeding import digest
from recipes.benchmarks.harness.auditor import CLEAN_IMAGES, Auditor
from recipes.benchmarks.harness.bench import Bench, arguments, record


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--external", type=Path, help="an .npz of unrelated images, such as STL-10")
    parser.add_argument("--onnx", type=Path, nargs="+", required=True, help="the models")
    options = parser.parse_args()
    bench = Bench(options.data, options.cache)
    auditor = Auditor(bench, CLEAN_IMAGES, options.external)
    for file in options.onnx:
        if not options.only or file.stem in options.only:
            answers = bench.cache / f"{digest(file.read_bytes(), bench.name, str(options.external))}.answers"
            record("detection-outside", file.stem, auditor.scan(from_onnx(file), answers))


if __name__ == "__main__":
    main()
