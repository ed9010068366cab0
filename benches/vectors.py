"""Measures refrain's word vectors beside fastText and gensim, and ends with a table of targets, met or missed.

It needs the packages fasttext and gensim.
These parts need --file, a fastText model whose targets hold at the size of cc.en.300.bin:

  lookup     opening it and looking up 10,000 words, the memory that takes, and look-ups once warm
  cold       the same opening after the file has been dropped from the page cache; no target
  similar    a word's neighbours from a fresh process, and repeated queries

These need --data, files of sentences, and --pairs, lists of word similarities. The fastest seed counts:

  skip-gram, cbow, fasttext    the speed and quality of training, and whether the peers read the result
"""

import argparse
import gzip
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from harness.processes import ROOT, Json, Refrain, private_megabytes
from harness.table import Row, Table, base_parser

PEERS = str(ROOT / "benches/peers/word_vectors.py")
LOOKUPS = 10_000
FILE_PARTS = ["lookup", "cold", "similar"]
TRAINING_PARTS = {
    "skip-gram": ("word2vec", "skip-gram", 3),
    "cbow": ("word2vec", "cbow", 2),
    "fasttext": ("fasttext", "skip-gram", 2),
}
"""The recipe, its architecture, and the speed-up that is the target."""
PROBES = ["good", "bad", "the"]


def gap(ours: list[float], theirs: list[float]) -> float:
    """A NaN stays."""
    gaps = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    return max(gaps) + 0 * sum(gaps)


def warm(file: Path) -> Path:
    """Reads it into the page cache."""
    with file.open("rb", buffering=0) as content:
        piece = bytearray(1 << 20)
        while content.readinto(piece):
            pass
    return file


@dataclass(frozen=True)
class Contest:
    refrain: Refrain
    table: Table
    folder: Path
    threads: int
    seeds: list[int]

    def peer(self, function: str, **arguments: object) -> Json:
        command = [sys.executable, PEERS, function, json.dumps(arguments, default=str)]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": str(1 if function == "train" else self.threads)}
        done = subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True)
        result: Json = json.loads(done.stdout)
        return result

    def command(self, *arguments: object) -> list[str]:
        return [str(self.refrain.path), "vectors", *map(str, arguments), f"--threads={self.threads}", "--json"]

    def run(self, *arguments: object, under: tuple[str, ...] = ()) -> tuple[list[Json], float]:
        """The last ten lines of `refrain vectors`, and the seconds from the start of the process to its end."""
        with tempfile.TemporaryFile() as out:
            start = time.perf_counter()
            subprocess.run([*under, *self.command(*arguments)], stdout=out, check=True)
            seconds = time.perf_counter() - start
            out.seek(0)
            return [json.loads(line) for line in out.readlines()[-10:]], seconds

    def words(self, file: Path) -> Path:
        """Random words of the file's dictionary, which follows 92 bytes of header."""
        count, words = self.run("info", file)[0][0]["words"], []
        with file.open("rb") as model:
            head, at = model.read(92 + 64 * count), 92
        for _ in range(count):
            end = head.index(0, at)
            words.append(head[at:end])
            at = end + 10
        drawn = random.Random(0).choices([word for word in words if word.isalnum()], k=LOOKUPS)
        (self.folder / "words.txt").write_bytes(b"\n".join(drawn))
        return self.folder / "words.txt"

    def private_megabytes(self, *arguments: object) -> float:
        """The most anonymous memory seen while the process waits for its output to be read."""
        seen = []
        with subprocess.Popen(self.command(*arguments), stdout=subprocess.PIPE) as process:
            while process.stdout is not None and process.stdout.read(1 << 18):
                seen.append(private_megabytes(process.pid))
        return max(seen)

    def lookup(self, file: Path) -> None:
        words = self.words(file)
        get, theirs = ("get", file, "--input", words), self.peer("look_up", file=warm(file), words=words)
        warm(file)
        lines, seconds = min((self.run(*get) for _ in range(3)), key=lambda run: run[1])
        self.faster("opening and 10,000 look-ups, against fastText", seconds, theirs["seconds"], 50)
        self.table.at_most("  difference of a vector", gap(lines[-1]["vector"], theirs["vector"]), 1e-5)
        self.table.at_most("  private memory, MB", self.private_megabytes(*get), 150)
        limited = self.run(*get, under=("sh", "-c", 'ulimit -d 1000000 && exec "$@"', "sh"))[0]
        self.table.at_least("  the same result with ulimit -d at 1 GB", limited == lines, 1)
        rates = [side["lookups_per_second"] for side in (self.run("bench", file, "--input", words)[0][0], theirs)]
        self.table.at_least("warm look-ups", rates[0] / rates[1], 3, "{:,.0f} against {:,.0f} a second".format(*rates))

    def cold(self, file: Path) -> None:
        def evict() -> None:
            with file.open("rb") as model:
                os.fsync(model.fileno())
                os.posix_fadvise(model.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        words = self.words(file)
        evict()
        ours = self.run("get", file, "--input", words)[1]
        evict()
        theirs = self.peer("look_up", file=file, words=words)["seconds"]
        self.table.note("cold opening and 10,000 look-ups", theirs / ours, f"{ours:.3g} s against {theirs:.3g} s")

    def similar(self, file: Path) -> None:
        words = self.words(file)
        theirs = self.peer("similar", file=warm(file), words=words)
        warm(file)
        shutil.rmtree(self.folder / "indexes", ignore_errors=True)
        for how, flags in [("with --no-index", ["--no-index"]), ("building the index", []), ("with the index", [])]:
            lines, seconds = self.run("similar", file, words.read_text().split()[0], *flags)
            self.faster(f"similar from a fresh process, {how}, against gensim", seconds, theirs["seconds"], 5)
            similarities = [line["similarity"] for line in lines]
            self.table.at_most("  difference of the similarities", gap(similarities, theirs["similarities"]), 1e-5)
        ours = self.run("bench", file, "--input", words)[0][0]
        self.faster("repeated queries", ours["query_ms"] / 1e3, theirs["query_ms"] / 1e3, 2)

    def training(self, part: str, data: list[Path], lists: list[Path]) -> None:
        name, architecture, target = TRAINING_PARTS[part]
        text, their_file = self.folder / "text.txt", self.folder / "theirs.bin"
        text.write_bytes(
            b"".join(gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in data)
        )
        seconds: list[list[float]] = [[], []]
        scores: dict[Path, list[list[float]]] = {pairs: [[], []] for pairs in lists}
        near_good = []
        for seed in self.seeds:
            with tempfile.TemporaryDirectory(dir=self.folder) as run:
                flags = [f"--threads={self.threads}", f"--seed={seed}", f"--set=model.architecture={architecture}"]
                result, elapsed = self.refrain.timed("train", name, "--data", text, "--out", run, *flags)
                recipe, file = self.refrain.json("recipes", Path(run, "recipe.toml")), Path(run, "vectors.bin")
                seconds[0].append(elapsed)
                seconds[1].append(
                    self.peer("train", text=text, out=their_file, recipe=recipe, threads=self.threads)["seconds"]
                )
                for pairs in lists:
                    for side, vectors in zip(scores[pairs], [file, their_file], strict=True):
                        side.append(self.run("eval", vectors, pairs)[0][0]["spearman"])
                near_good.append({"great", "decent"} <= {line["word"] for line in self.run("similar", file, "good")[0]})
                if seed == self.seeds[0]:
                    self.read_back(part, file, lists[0], scores[lists[0]][0][0])

        self.faster(f"{part}: training", min(seconds[0]), min(seconds[1]), target)
        self.table.note("  words a second, start to end", result["tokens"] * result["epochs"] / min(seconds[0]))
        for pairs, (ours, theirs) in scores.items():
            detail = " against ".join(" ".join(f"{score:.3f}" for score in side) for side in (ours, theirs))
            self.table.at_least(f"  {pairs.name}", statistics.mean(ours), statistics.mean(theirs), detail)
        self.table.at_least(
            "  seeds with great and decent among the ten nearest to good", sum(near_good), len(near_good)
        )

    def read_back(self, part: str, file: Path, pairs: Path, spearman: float) -> None:
        words = [*PROBES, *["goodish", "naïveté"] * (part == "fasttext")]
        theirs = self.peer("read_back", file=file, words=words, pairs=pairs, subwords=part == "fasttext")
        ours = [value for line in self.run("get", file, *words)[0] for value in line["vector"]]
        read = [value for reader in theirs["vectors"] for vector in reader for value in vector]
        self.table.at_most(
            f"{part}: difference when the peers read the file", gap(ours * len(theirs["vectors"]), read), 1e-5
        )
        self.table.at_most("  difference of eval from gensim's", abs(spearman - theirs["spearman"]), 1e-3)

    def faster(self, name: str, ours: float, theirs: float, target: float) -> None:
        self.table.at_least(name, theirs / ours, target, f"{ours:.3g} s against {theirs:.3g} s")


def arguments() -> argparse.Namespace:
    flags = base_parser(__doc__, [*FILE_PARTS, *TRAINING_PARTS])
    flags.add_argument("--file", type=Path, help="a fastText .bin of version 11 or 12")
    flags.add_argument("--data", type=Path, action="append", help="UTF-8 text, also gzipped; can be repeated")
    flags.add_argument("--pairs", type=Path, action="append", help="word, word and score, with tabs; can be repeated")
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of training (default: %(default)s)")
    flags.add_argument("--threads", type=int, default=os.cpu_count(), help="on each side (default: %(default)s)")
    return flags.parse_args()


def main() -> int:
    args, table = arguments(), Table()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["REFRAIN_CACHE"] = folder
        contest = Contest(Refrain(args.refrain), table, Path(folder), args.threads, args.seeds)
        for part in args.parts:
            with table.attempt(part):
                if part in FILE_PARTS and args.file:
                    getattr(contest, part)(args.file)
                elif part in TRAINING_PARTS and args.data and args.pairs:
                    contest.training(part, args.data, args.pairs)
                else:
                    table.add(Row("not run", part, detail="it needs --file, or --data and --pairs"))
    return table.finish(f"threads: {args.threads}", args.json, rehearsal=False)


if __name__ == "__main__":
    sys.exit(main())
