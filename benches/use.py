"""Measures refrain as it is used, and ends with a table of targets, met or missed. It needs no other package.

The parts:

  serve    64 clients beside batch `predict`, the server's memory meanwhile, and how quickly it refuses overload
  start    `predict` on one text, for each classifier; with --file, also for one on that large vector file
  growth   each command's time and memory on a tiny input, a usual one and ten times that
  grid     the table of activations, L2 and dropout, on the Amazon reviews in --amazon
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.processes import Refrain, private_megabytes
from harness.table import Table, base_parser

CLIENTS = 64
CLASSIFIERS = ["classify", "emoji", "naive-bayes", "bow-mlp", "embedding-mlp"]
BARELY = ["--set=train.max_steps=2"]
GRID = ["model.activation=relu,tanh,sigmoid", "optimizer.l2=0,1e-5,1e-3", "model.dropout=0,0.2,0.5"]
ROWS = {"tiny": 200, "usual": 10_000, "large": 100_000}
COMMANDS = [
    *(f"train {recipe} --data {{table}} --set=train.epochs=1" for recipe in CLASSIFIERS if recipe != "naive-bayes"),
    "train naive-bayes --data {table}",
    "train char-lm --data {text} --set=train.epochs=1 --set=model.hidden=64",
    "train word-lm --data {text} --set=train.epochs=1 --set=words.max_size=5000",
    "train word2vec --data {text}",
    "train fasttext --data {text} --set=train.epochs=1 --set=subwords.buckets=200000",
    "tune embedding-mlp --data {table} --set=train.epochs=1 --over model.activation=relu,tanh",
    "explore {table}",
    "prepare classify --data {table}",
    "eval {folder}/train-classify --data {table}",
    "eval {folder}/train-char-lm --data {text}",
    "predict {folder}/train-classify --input {table}",
    "generate {folder}/train-char-lm --length {rows}",
    "generate {folder}/train-word-lm --length {tenth}",
    "export {folder}/train-classify --to onnx --out {folder}/model.onnx",
    "vectors similar {folder}/train-fasttext word",
    "runs {folder}",
]


def invented_rows(count: int, classes: int, words_per_text: int) -> list[tuple[str, int]]:
    """Texts and classes. Words follow Zipf's law, and each class shifts some of them."""
    rng = random.Random(count)
    words = ["".join(rng.choices("etaoinshrdlucmfwyp", k=rng.randint(2, 9))) for _ in range(200_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(2, len(words) + 2)))

    def text(label: int) -> str:
        ranks = rng.choices(range(len(words)), cum_weights=weights, k=rng.randint(1, 2 * words_per_text))
        return " ".join(words[rank - label * (rng.random() < 0.2)] for rank in ranks)

    return [(text(row % classes), row % classes) for row in range(count)]


def write_table(path: Path, rows: list[tuple[str, int]]) -> Path:
    path.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    return path


async def ask(port: int, texts: list[str], seconds: float, clients: int) -> list[tuple[int, float]]:
    """The status and the seconds of each request. Each client sends its next text as soon as it has an answer."""
    deadline, next_text, answers = time.perf_counter() + seconds, itertools.cycle(texts), []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (start := time.perf_counter()) < deadline:
            body = json.dumps({"texts": [next(next_text)]}).encode()
            writer.write(
                b"POST /api/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
            answers.append((status := int(head.split()[1]), time.perf_counter() - start))
            if status == 503:
                await asyncio.sleep(1)
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return answers


@dataclass(frozen=True)
class Use:
    refrain: Refrain
    table: Table
    folder: Path
    args: argparse.Namespace

    @contextmanager
    def serving(self, run: Path) -> Iterator[tuple[int, int]]:
        """The server's port and process id."""
        with subprocess.Popen(
            [self.refrain.path, "serve", run, "--port=0"], stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                assert server.stdout is not None
                yield int(server.stdout.readline().rsplit(":")[-1]), server.pid
            finally:
                server.kill()

    def seconds(self, *arguments: object) -> float:
        start = time.perf_counter()
        self.refrain.text(*arguments)
        return time.perf_counter() - start

    def serve(self) -> None:
        rows = invented_rows(6000, 5, 40)
        data, texts = write_table(self.folder / "served.csv", rows), [text for text, _ in rows]
        for hidden in (256, 64):
            run = self.folder / f"served-{hidden}"
            self.refrain.text("train", "emoji", "--data", data, *BARELY, f"--set=model.hidden={hidden}", "--out", run)
            batch_rates, rates, memory = [], [], []
            answers: list[tuple[int, float]] = []
            with self.serving(run) as (port, process):
                batch_rates.append(len(texts) / self.seconds("predict", run, "--input", data))
                for _ in range(6):
                    start = time.perf_counter()
                    answers += (new := asyncio.run(ask(port, texts, self.args.seconds / 6, CLIENTS)))
                    rates.append(len(new) / (time.perf_counter() - start))
                    memory.append(private_megabytes(process))
                batch_rates.append(len(texts) / self.seconds("predict", run, "--input", data))
                flood = asyncio.run(ask(port, texts, 5, 600))
            rate, batch_rate = statistics.mean(rates), max(batch_rates)
            name = f"share of batch predict, at {1e3 / batch_rate:.2f} ms a text"
            wait = statistics.median(seconds for _, seconds in answers)
            detail = f"{rate:.0f} against {batch_rate:.0f} a second; a median of {1e3 * wait:.0f} ms"
            if batch_rate <= 1000:
                self.table.at_least(name, rate / batch_rate, 0.7, detail)
            else:
                self.table.note(name, rate / batch_rate, detail)
            self.table.at_most("  errors", sum(status != 200 for status, _ in answers), 0, f"of {len(answers)}")
            # The pool keeps a block for each size of batch that it has met, and there are only so many.
            self.table.at_most("  growth of memory", memory[-1] / memory[0], 1.2, [round(each) for each in memory])
            refusals = [seconds for status, seconds in flood if status == 503]
            self.table.at_most(
                "  median ms to refuse, with 600 clients",
                1e3 * statistics.median(refusals),
                100,
                dict(Counter(s for s, _ in flood)),
            )

    def start(self) -> None:
        data = write_table(self.folder / "topics.csv", invented_rows(10_000, 20, 50))
        cases: list[tuple[str, list[object], int]] = [(recipe, [], 50) for recipe in CLASSIFIERS]
        cases += [("emoji", ["--vectors", self.args.file], 400)] * bool(self.args.file)
        for number, (recipe, flags, target) in enumerate(cases):
            run = self.folder / f"start-{number}"
            self.refrain.text(
                "train", recipe, "--data", data, *BARELY * (recipe != "naive-bayes"), *flags, "--out", run
            )
            seconds = statistics.median(self.seconds("predict", run, "An unheard-of text!") for _ in range(11))
            size = sum(
                (run / name).stat().st_size
                for name in ("weights.safetensors", "features.safetensors")
                if (run / name).exists()
            )
            self.table.at_most(
                f"ms to predict one text with {recipe}{' on --file' * bool(flags)}",
                1e3 * seconds,
                target,
                f"{size / 1e6:.0f} MB",
            )

    def growth(self) -> None:
        places = []
        for size, count in ROWS.items():
            (folder := self.folder / size).mkdir()
            rows = invented_rows(count, 4, 12)
            (folder / "text.txt").write_text("".join(f"{text}\n" for text, _ in rows))
            files = {"table": write_table(folder / "table.csv", rows), "text": folder / "text.txt"}
            places.append({"folder": folder, "rows": count, "tenth": count // 10, **files})
        for command in COMMANDS:
            (verb, subject, *_), seconds, megabytes = command.split(), [], []
            for place in places:
                out = [f"--out={place['folder']}/{verb}-{subject}"] * (verb in ("train", "tune", "prepare"))
                took, peak = self.refrain.measured(*[word.format(**place) for word in command.split()], *out)
                seconds.append(took)
                megabytes.append(peak / 1e6)
            name = f"{verb} {subject.replace('{folder}/train-', '').split('{')[0]}"
            detail = (
                f"{', '.join(f'{each:.2f}' for each in seconds)} s; {', '.join(f'{each:.0f}' for each in megabytes)} MB"
            )
            # More rows also bring more words, whose tables outgrow the caches.
            self.table.at_most(f"{name}: growth", max(seconds[2] / seconds[1], megabytes[2] / megabytes[1]), 15, detail)

    def grid(self) -> None:
        command = ["tune", "embedding-mlp", "--data", self.args.amazon, "--over", *GRID, "--finish-all"]
        result, seconds = self.refrain.timed(*command, "--out", self.folder / "grid")
        for trial in result["trials"]:
            name = " ".join(f"{key}={trial['settings'][key]}" for key in (axis.split("=")[0] for axis in GRID))
            self.table.note(name, trial["valid"]["accuracy"], f"loss {trial['valid']['loss']:.4f}")
        self.table.at_least("test accuracy of the winner", result["test"]["accuracy"], 0.76, f"{seconds:.0f} s in all")


PARTS: dict[str, Callable[[Use], None]] = {part.__name__: part for part in (Use.serve, Use.start, Use.growth, Use.grid)}


def main() -> int:
    flags, table = base_parser(__doc__, PARTS), Table()
    flags.add_argument("--amazon", type=lambda text: Path(text).resolve(), help="a folder with pos.txt and neg.txt")
    flags.add_argument("--file", type=lambda text: Path(text).resolve(), help="vectors shaped like cc.en.300.bin")
    flags.add_argument("--seconds", type=float, default=60, help="of load on each server (default: %(default)s)")
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in [part for part in args.parts if part != "grid" or args.amazon]:
            with table.attempt(part):
                PARTS[part](Use(Refrain(args.refrain), table, Path(folder), args))
    return table.finish("refrain in use", args.json, rehearsal=False)


if __name__ == "__main__":
    sys.exit(main())
