"""The CPU's targets for whole language models."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

from .processes import Json
from .race import Arena, Duel, best_form, race
from .runs import Run
from .table import Table
from .word_models import Words

SEEDS = (0, 1, 2)


@dataclass
class Models:
    arena: Arena
    table: Table
    threads: int
    data: Path | None
    folder: Path
    runs: dict[tuple[str, ...], Run] = field(default_factory=dict)

    def run(self, recipe: str, *flags: str) -> Run:
        """Parts that need the same run share it."""
        if (key := (recipe, *flags)) not in self.runs:
            common = [*self.arena.flags, f"--threads={self.threads}", *([f"--data={self.data}"] if self.data else [])]
            folder = self.folder / str(len(list(self.folder.iterdir())))
            self.runs[key] = Run.train(self.arena.refrain, recipe, folder, *common, *flags, tiny=self.arena.tiny)
        return self.runs[key]

    def quality(self) -> None:
        run = self.run("char-lm")
        self.table.at_most("char-lm: test loss", run.test_loss, 1.32, f"in {run.seconds:.0f} s")
        self.table.at_least("char-lm: test accuracy", run.result["test"]["accuracy"], 0.595)

    def training(self) -> None:
        """We run before and after PyTorch, and the mean counts. Only our time includes start-up and checkpoints."""
        before = self.run("char-lm")
        recipe, steps = before.recipe, before.epochs[-1]["step"]
        forms = [{"peer": "char_lm.step", "dtype": dtype, "threads": self.threads} for dtype in ("f32", "bf16")]
        step = best_form(forms, lambda form: self.arena.measure(form, recipe=recipe, tokens=before.tokens))
        dtype = race(self.arena.rounds, step)[0]["form"]["dtype"]
        arguments = {"recipe": recipe, "data": str(self.data), "steps": steps, "dtype": dtype, "threads": self.threads}
        theirs = self.arena.peer.call("char_lm.train", **arguments)
        seconds = mean([before.seconds, self.run("char-lm", "--seed=1").seconds])
        detail = f"{seconds:.1f} s against {theirs['seconds']:.1f} s in {dtype}, to test loss {theirs['test_loss']:.3f}"
        self.table.at_least("char-lm: whole training x PyTorch", theirs["seconds"] / seconds, 2.5, detail)

    def precision(self) -> None:
        def losses(precision: str) -> list[float]:
            return [self.run("char-lm", f"--precision={precision}", f"--seed={seed}").test_loss for seed in SEEDS]

        mixed, exact = losses("mixed"), losses("f32")
        detail = " against ".join(", ".join(f"{loss:.4f}" for loss in side) for side in (mixed, exact))
        self.table.at_most("char-lm: mean test loss, mixed from f32", abs(mean(mixed) - mean(exact)), 0.01, detail)

    def generation(self) -> None:
        """Our time per character includes starting the program and loading the model."""
        run, length = self.run("char-lm", "--set=train.max_steps=4"), 100 if self.arena.tiny else 100_000
        flags = [*self.arena.flags, f"--threads={self.threads}", f"--length={length}", "--temperature=0.7"]

        def ours() -> Json:
            return {"median_ms": 1e3 * self.arena.refrain.timed("generate", run.folder, *flags)[1] / length}

        def theirs(form: Json) -> Json:
            return self.arena.measure(form, recipe=run.recipe, tokens=run.tokens)

        threads = sorted({1, self.threads})
        ways = [False] if self.arena.tiny else [False, True]
        pytorch = [{"peer": "sampling.pytorch", "compiled": how, "threads": count} for how in ways for count in threads]
        onnx = [{"peer": "onnx_runtime.generate", "threads": count} for count in threads]
        best, *peers = race(self.arena.rounds, ours, best_form(pytorch, theirs), best_form(onnx, theirs))
        for name, bound, peer in zip(("PyTorch", "ONNX Runtime"), (10, 2), peers, strict=True):
            duel = Duel(best, peer)
            self.table.at_least(f"generation x {name}", duel.speedup, bound, duel)

    def large(self) -> None:
        run = self.run("char-lm-large")
        self.table.at_most("char-lm-large: test loss", run.test_loss, 1.25)
        self.table.at_most("char-lm-large: minutes", run.seconds / 60, 11, "about 10 on two cores")

    def corpus(self) -> None:
        assert self.data is not None
        Words(self.arena, self.table, self.folder).corpus(self.data, self.threads)
