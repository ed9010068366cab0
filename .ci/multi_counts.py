"""Checks what one steady step costs, from the simulator's reports on runs of 3 and 4 steps on 1, 2, ... GPUs."""

import json
import sys
from pathlib import Path

NAMES = ("graph_launches", "graph_kernel_runs", "allocations", "collectives")


def one_step(shorter: Path, longer: Path) -> dict[str, int]:
    before, after = (json.loads(path.read_text()) for path in (shorter, longer))
    return {name: after[name] - before[name] for name in NAMES}


def main() -> int:
    reports = [Path(path) for path in sys.argv[1:]]
    steps = [one_step(*pair) for pair in zip(reports[::2], reports[1::2], strict=True)]
    is_right = len(steps) > 1
    for devices, step in enumerate(steps, 1):
        print(f"{devices} GPUs: {step}")
        # A smaller slice may need a kernel more or less, but an idle GPU would miss nearly all of its own.
        all_work = step["graph_kernel_runs"] > (devices - 0.5) * steps[0]["graph_kernel_runs"]
        is_right &= all_work and (step["graph_launches"], step["allocations"], step["collectives"]) == (devices, 0, 0)
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
