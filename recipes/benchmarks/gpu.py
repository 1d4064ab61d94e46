"""Run every benchmark that needs a GPU. Each resumes, so repeat the command until all are done."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from recipes.benchmarks.harness.bench import arguments
from recipes.benchmarks.harness.joint_runs import READINGS


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--external", type=Path, required=True, help="STL-10, as an .npz file")
    parser.add_argument("--minutes", type=float, default=9.5, help="stop after this long")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that share the GPU")
    options = parser.parse_args()
    jobs = "--jobs", options.jobs
    # The parts take turns, so that nothing disturbs the two that are timed.
    parts = {
        "speed": ("speed",),
        "throughput": ("throughput",),
        "joint": ("joint", *jobs),
        "bprom": ("bprom", "--external", options.external, *jobs),
        "readings": ("joint", "--epochs", 20, "--methods", "plain", "oracle", *READINGS, *jobs),
    }
    deadline = time.monotonic() + 60 * options.minutes
    for name in options.only or parts:
        module, *words = parts[name]
        words += "--data", options.data, "--cache", options.cache
        command = [sys.executable, "-m", f"recipes.benchmarks.{module}", *map(str, words)]
        with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, process_group=0) as process:
            try:
                if process.wait(deadline - time.monotonic()):
                    raise SystemExit(f"{name} failed.")
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                os.killpg(process.pid, signal.SIGTERM)
                raise SystemExit(f"Stopped in {name}. Run the same command again to go on.") from None
    print("All are done.")


if __name__ == "__main__":
    main()
