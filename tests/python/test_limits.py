"""Large inputs under a cap on memory."""

import gzip
import os
import re
import resource
import struct

import pytest

CAP = 400 << 20


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))


def test_a_vector_file_may_be_far_larger_than_memory(scratch):
    words, buckets, width = [b"joy", b"tears"], 8_000_000, 300
    with (scratch.path / "large.bin").open("wb") as file:
        file.write(struct.pack("<14id", 793712314, 12, width, 5, 5, 5, 5, 1, 2, 2, buckets, 3, 6, 100, 1e-4))
        file.write(struct.pack("<3i2q", len(words), len(words), 0, 10, -1))
        file.writelines(word + struct.pack("<xqx", 5) for word in words)
        for rows in (len(words) + buckets, len(words)):
            file.write(struct.pack(f"<x2q{width}f", rows, width, *[7.0] * width))
            # The rest is a hole.
            file.truncate(file.seek(4 * width * (rows - 1), os.SEEK_CUR))
    assert (scratch.path / "large.bin").stat().st_size > 9e9
    # The word has six n-grams.
    assert scratch.run("vectors get large.bin joy --threads 2", preexec_fn=capped)[0].split()[1:] == ["1.0"] * width
    scratch.run("train embedding-mlp --data moods.csv --vectors large.bin --threads 2 --device cpu", preexec_fn=capped)


def sparse(path):
    path.write_text("text,label\n" + "a day,glad\n" * 100_000)
    os.truncate(path, 3 << 30)


def packed(piece, times):
    return lambda path: path.write_bytes(gzip.compress(b"text,label\n") + gzip.compress(piece) * times)


@pytest.mark.parametrize(
    ("write", "words", "reason"),
    [
        (sparse, "train naive-bayes --data", "limit"),
        (packed(b"a long and joyful day,glad\n" * 400_000, 200), "train naive-bayes --data", "memory|limit"),
        (packed(b"a long and joyful day,glad\n" * 400_000, 200), "explore", "memory|limit"),
        (packed(b"word " * 2_000_000, 50), "predict run --input", "64"),
        (lambda path: path.write_text(("a," * 2_000_000 + "a\n") * 3), "train naive-bayes --data", "16,?384"),
        (
            lambda path: path.write_text("text,label\n" + "".join(f"t {n},c{n}\n" for n in range(300_000))),
            "train classify --data",
            "100,?000",
        ),
        (sparse, "train", "too large for a recipe"),
    ],
    ids=["file", "gzip", "explore", "row", "columns", "classes", "recipe"],
)
def test_input_past_a_limit_is_refused(scratch, write, words, reason):
    scratch.run("train naive-bayes --data moods.csv --out run")
    write(scratch.path / "large.csv")
    with scratch.start(f"{words} large.csv --threads 2", preexec_fn=capped) as process:
        _, said = process.communicate(timeout=120)
    assert process.returncode in (1, 2) and re.search(f"^error: .*({reason})", said, re.MULTILINE), said
