"""Training with refrain, and reading what a run leaves behind."""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path

from .processes import Json, Refrain

TINY_SETTINGS = ("model.hidden=16", "model.embedding=8", "model.context=4", "train.batch_size=3", "train.max_steps=4")


@dataclass(frozen=True)
class Run:
    folder: Path
    result: Json
    seconds: float
    """From the start of the process to its end."""

    @classmethod
    def train(cls, refrain: Refrain, recipe: str, folder: Path, *flags: object, tiny: bool) -> "Run":
        settings = [f"--set={setting}" for setting in TINY_SETTINGS if tiny]
        return cls(folder, *refrain.timed("train", recipe, "--out", folder, *flags, *settings))

    @property
    def recipe(self) -> Json:
        return tomllib.loads((self.folder / "recipe.toml").read_text())

    @property
    def tokens(self) -> int:
        return len(json.loads((self.folder / "vocabulary.json").read_text())["tokens"])

    @property
    def epochs(self) -> list[Json]:
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def test_loss(self) -> float:
        return float(self.result["test"]["loss"])
