"""Kills, a full disk and a read-only folder. KILLS says how many kills each kind of run gets."""

import os
import random
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

from conftest import CLASSES, LANGUAGE, PROGRAM, Scratch

KILLS = int(os.environ.get("KILLS", "6"))
NOBODY = 65534
EPOCHS = "--set train.epochs=12 --set train.patience=0"
# The command, the file that must end with the same bits, and a command that uses the run.
KINDS = {
    "char-lm": (f"train char-lm {LANGUAGE} {EPOCHS}", "weights.safetensors", "generate {} --length 3"),
    "classify": (f"train emoji {CLASSES} {EPOCHS} --set balance.method=smote", "weights.safetensors", "predict {} joy"),
    "naive-bayes": ("train naive-bayes --data moods.csv", "features.safetensors", "predict {} joy"),
    "word2vec": ("train word2vec --data text.txt --threads 1 --set train.epochs=60", "vectors.bin", "vectors info {}"),
    "search": (
        f"tune bow-mlp {CLASSES} --set train.epochs=6 --over train.learning_rate=0.03,0.02,0.01,0.0001,0.04",
        "trial-5/weights.safetensors",
        "predict {}/trial-5 joy",
    ),
}


def without_times(runs):
    return [{key: value for key, value in run.items() if key not in ("run", "seconds")} for run in runs]


def assert_ends_as_whole(scratch, kind, run):
    words, file, _ = KINDS[kind]
    scratch.run(f"{words} --out {run} --resume")
    assert (scratch.path / run / file).read_bytes() == (scratch.path / "whole" / file).read_bytes()
    assert without_times(scratch.lines(f"runs {run}")) == without_times(scratch.lines("runs whole"))
    ours, theirs = (
        {path.relative_to(folder) for path in folder.rglob("*")}
        for folder in (scratch.path / run, scratch.path / "whole")
    )
    assert ours == theirs
    for plot in (path for path in ours if path.suffix == ".svg"):
        assert (scratch.path / run / plot).read_text() == (scratch.path / "whole" / plot).read_text(), plot


def assert_opens(scratch, kind, run):
    _, file, use = KINDS[kind]
    if (scratch.path / run).exists():
        assert "damaged" not in scratch.run(f"runs {run}")[1]
    if (scratch.path / run / file).exists():
        scratch.run(use.format(run))


@pytest.mark.parametrize("kind", KINDS)
def test_kills_at_random_moments_change_no_bit(scratch, kind):
    words, rng, began = KINDS[kind][0], random.Random(3), time.monotonic()
    scratch.run(f"{words} --out whole")
    longest, kills = time.monotonic() - began, 0
    while kills < KILLS:
        with scratch.start(
            f"{words} --out run --resume", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(rng.uniform(0, longest))
            process.kill()
        assert process.returncode in (0, -9)
        kills += process.returncode == -9
        assert_opens(scratch, kind, "run")
        if (scratch.path / "run/result.json").exists() or kills == KILLS:
            assert_ends_as_whole(scratch, kind, "run")
            shutil.rmtree(scratch.path / "run")


@pytest.mark.parametrize("kind", KINDS)
def test_a_disk_that_fills_up_at_any_point_loses_nothing(scratch, kind):
    words, disk = KINDS[kind][0], scratch.path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "small", disk], check=False).returncode != 0:
        pytest.skip("this user cannot mount a small disk")
    try:
        scratch.run(f"{words} --out whole")
        kilobytes = 4
        while True:
            with scratch.start(f"{words} --out disk/run --resume") as process:
                _, said = process.communicate(timeout=300)
            if process.returncode == 0:
                break
            assert process.returncode == 1 and "No space left" in said
            assert_opens(scratch, kind, "disk/run")
            kilobytes += max(4, kilobytes // 6)
            subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", disk], check=True)
        assert kilobytes > 16
        assert_ends_as_whole(scratch, kind, "disk/run")
    finally:
        subprocess.run(["umount", disk], check=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_read_only_run_can_be_used_and_says_why_it_cannot_be_trained(kind):
    (words, _, use), user = (
        KINDS[kind],
        {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {},
    )
    with tempfile.TemporaryDirectory() as folder:
        scratch = Scratch(Path(folder))
        as_user = user | {"program": shutil.copy(PROGRAM, folder)}
        scratch.run(f"{words} --out whole")
        shutil.copytree(scratch.path / "whole", scratch.path / "run")
        (scratch.path / "run/result.json").unlink()
        subprocess.run(["chmod", "-R", "a=rX", folder], check=True)
        assert scratch.run(use.format("run"), **as_user)[0] == scratch.run(use.format("whole"))[0]
        for out in ("run --resume", "new"):
            assert "Permission denied" in scratch.run(f"{words} --out {out}", status=1, **as_user)[1]
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)
        assert_ends_as_whole(scratch, kind, "run")
