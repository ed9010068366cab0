"""Training on several devices against one."""

import json
import random
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from .race import Arena
from .runs import Run
from .table import Row, Table

GPU_MODELS = {"2 x 128": (128, 512, 250), "2 x 1024": (1024, 256, 100)}
"""Hidden units, rows a GPU, and steps."""
MPIRUN = ("mpirun", "--allow-run-as-root", "-n", "2")
HELD_OUT = 200


@dataclass
class Scaling:
    arena: Arena
    table: Table
    folder: Path

    def tokens_per_second(self, tokens: int, *flags: str, launcher: tuple[str, ...] = ()) -> float:
        """In the faster of two epochs over a random text, after one that warms up."""
        run = self.folder / "scaling"
        shutil.rmtree(run, ignore_errors=True)
        letters = bytes(ord("!") + value % 90 for value in range(256))
        for name, size in (("long.txt", 200 if self.arena.tiny else tokens), ("short.txt", HELD_OUT)):
            (self.folder / name).write_bytes(random.Random(0).randbytes(size).translate(letters))
        parts = [f"--data={self.folder}/long.txt", *(f"--{part}={self.folder}/short.txt" for part in ("valid", "test"))]
        refrain = replace(self.arena.refrain, launcher=launcher)
        trained = Run.train(refrain, "char-lm", run, *parts, "--set=train.epochs=3", *flags, tiny=self.arena.tiny)
        return max(float(epoch["tokens_per_second"]) for epoch in trained.epochs[-2:])

    def gpus(self) -> None:
        listed = [json.loads(line)["device"] for line in self.arena.refrain.text("devices", "--json").splitlines()]
        cards = [name.removeprefix("cuda:") for name in listed if name != "cpu"]
        if len(cards) < 2:
            self.table.add(Row("not run", "efficiency on several GPUs", detail="it needs two or more"))
            return
        counts = sorted({1, len(cards)} | {count for count in (2, 8) if count < len(cards)})
        for model, (hidden, rows, steps) in GPU_MODELS.items():
            sizes = {"model.hidden": hidden, "model.context": steps, "train.batch_per_device": rows}
            sizes |= {"train.batch_per_device": 2} if self.arena.tiny else {}
            flags = [f"--set={key}={value}" for key, value in sizes.items()]
            speeds = {}
            for count in counts:
                device = f"--device=cuda:{','.join(cards[:count])}"
                speeds[count] = self.tokens_per_second(50 * count * rows * steps, device, *flags)
                if count > 1:
                    name = f"efficiency on {count} GPUs: {model}, {rows} x {steps} each"
                    detail = f"{speeds[count]:.4g} tokens/s against {speeds[1]:.4g} on one"
                    self.table.at_least(name, speeds[count] / speeds[1] / count, 0.9, detail)

    def cpu_ranks(self) -> None:
        name, flags = "char-lm: two MPI ranks of one thread x one", ("--device=cpu", "--threads=1")
        if shutil.which(MPIRUN[0]) is None or b"libmpi" not in self.arena.refrain.path.read_bytes():
            self.table.add(Row("not run", name, detail="it needs mpirun, and a build with --features mpi"))
            return
        one = two = 0.0
        for _ in range(self.arena.rounds):
            one = max(one, self.tokens_per_second(200_000, *flags))
            two = max(two, self.tokens_per_second(200_000, *flags, launcher=MPIRUN))
        self.table.at_least(name, two / one, 1.7, f"{two:.0f} tokens/s against {one:.0f}")
