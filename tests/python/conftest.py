"""The program beside the real MLflow, TensorBoard, ONNX Runtime, PyTorch and Chromium, and under real faults.

REFRAIN names the program; by default it is target/debug/refrain.
"""

import json
import os
import random
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = Path(os.environ.get("REFRAIN", ROOT / "target/debug/refrain")).resolve()
MARKUP = "<script>window.hacked=1</script><img/src=x/onerror=window.hacked=1>"
CPU = "--device cpu --precision f32 --threads 1"
SIZES = "--set model.hidden=16 --set model.embedding=8 --set model.context=12 --set train.batch_size=4"
LANGUAGE = f"--data text.txt {CPU} {SIZES}"
CLASSES = f"--data moods.csv {CPU} --set model.hidden=8 --set train.batch_size=16 --set train.learning_rate=0.02"

sys.path.insert(0, str(ROOT / "examples"))
for name in [name for name in os.environ if name.startswith("MLFLOW_") or name.lower().endswith("_proxy")]:
    del os.environ[name]
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


class Scratch:
    """A folder with text.txt and moods.csv, in which to run the program."""

    def __init__(self, path):
        self.path, self.environment = path, {"REFRAIN_CACHE": str(path / ".cache")}
        rng, words = random.Random(1), ["crème", "brûlée", "fox", "jumps", "北京", "quick", "lazy", "extraordinarily"]
        (path / "text.txt").write_text("".join(" ".join(rng.choices(words, k=4)) + "\n" for _ in range(300)))
        cues = [("joy", "glad"), ("tears", "sad"), ("fury", MARKUP)] * 70
        rows = [f"{' '.join(rng.sample([cue, *rng.choices(words, k=5)], 6))},{label}\n" for cue, label in cues]
        (path / "moods.csv").write_text("text,label\n" + "".join(rows))

    def start(self, words, program=PROGRAM, under=(), **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return subprocess.Popen(
            [*under, program, *shlex.split(words)], cwd=self.path, env=os.environ | self.environment, **pipes
        )

    def run(self, words, status=0, **options):
        with self.start(words, **options) as process:
            out, err = process.communicate(timeout=300)
        assert process.returncode == status, f"refrain {words}\n{err}"
        return out, err

    def lines(self, words):
        return [json.loads(line) for line in self.run(f"{words} --json")[0].splitlines()]

    def json(self, words):
        (only,) = self.lines(words)
        return only

    def epochs(self, run):
        return [json.loads(line) for line in (self.path / run / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def scratch(tmp_path):
    return Scratch(tmp_path)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value
