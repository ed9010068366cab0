"""Measures refrain's classifiers beside scikit-learn and PyTorch, and ends with a table of targets, met or missed.

--data is a folder with emoji/dataset.csv, amazon/, imdb/{train,test}.csv.gz and 20news.tar.gz, as docs/classify.md
describes them. The parts:

  emoji, copies, amazon, imdb, news    test accuracy over the seeds, beside a tf-idf linear model on the same splits
  bayes      naive Bayes by stop words and n-grams, beside scikit-learn on the same tokens
  balance    macro-F1 of emoji for each way to balance the classes, on the first seed
  frozen     frozen fastText vectors against frozen random ones, on the first seed
  speed      naive Bayes against scikit-learn, an epoch of each network against PyTorch, and cleaning
  memory     private memory of emoji with SMOTE on the large vector file in --file
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.processes import Json, MeasurementError, Peer, Refrain, private_megabytes
from harness.race import race
from harness.table import Table, base_parser

ACCURACY_TARGETS = {
    "emoji": {"emoji": 0.585},
    "copies": {"emoji": 0.67},
    "amazon": {"embedding-mlp": 0.76, "classify": 0.83},
    "imdb": {"bow-mlp": 0.87, "classify": 0.87},
    "news": {"bow-mlp": 0.75, "classify": 0.75},
}
EPOCH_TARGETS = [("emoji", "emoji", 3), ("embedding-mlp", "amazon", 2), ("bow-mlp", "imdb", 2)]
TOPIC_FLAGS = ["--set=features.max_words=1", "--set=model.dropout=0.5", "--set=train.learning_rate=0.01"]
NETWORK_ALONE = "--set=model.linear=false"


@dataclass(frozen=True)
class Contest:
    refrain: Refrain
    peer: Peer
    table: Table
    folder: Path
    args: argparse.Namespace

    def data(self, name: str) -> list[object]:
        data = self.args.data
        if name == "news" and not (self.folder / "20news").exists():
            shutil.unpack_archive(data / "20news.tar.gz", self.folder, filter="data")
        flags: dict[str, list[object]] = {
            "emoji": [data / "emoji/dataset.csv"],
            "copies": [data / "emoji/dataset.csv", "--set=data.duplicates=split"],
            "amazon": [data / "amazon"],
            "imdb": [data / "imdb/train.csv.gz", "--test", data / "imdb/test.csv.gz"],
            "news": [self.folder / "20news"],
        }
        return ["--data", *flags[name]]

    def command(self, verb: str, recipe: str, name: str, *flags: object, seed: int | None = None) -> list[object]:
        """It writes to a folder named after the verb."""
        shutil.rmtree(self.folder / verb, ignore_errors=True)
        data = [*self.data(name), f"--seed={self.args.seeds[0] if seed is None else seed}"]
        device = ["--device=cpu", f"--threads={self.args.threads}"] if verb == "train" else []
        return [verb, recipe, *data, *device, *flags, "--out", self.folder / verb]

    def train(self, recipe: str, name: str, *flags: object, seed: int | None = None) -> Json:
        result, seconds = self.refrain.timed(*self.command("train", recipe, name, *flags, seed=seed))
        return result | {"median_ms": 1e3 * seconds}

    def prepare(self, recipe: str, name: str, *flags: object, seed: int | None = None) -> str:
        self.refrain.text(*self.command("prepare", recipe, name, *flags, seed=seed))
        return str(self.folder / "prepare")

    def accuracy(self, name: str) -> None:
        seeds, is_tweets = self.args.seeds, "emoji" in ACCURACY_TARGETS[name]
        prepare = partial(self.prepare, "emoji" if is_tweets else "classify", name)
        peer = [self.peer.call("classifiers.linear", folder=prepare(seed=s), characters=is_tweets) for s in seeds]
        linear = statistics.mean(scores["accuracy"] for scores in peer)
        self.table.note(f"{name}: tf-idf linear", linear)
        for recipe, target in ACCURACY_TARGETS[name].items():
            flags = TOPIC_FLAGS if (name, recipe) == ("news", "bow-mlp") else []
            runs = [self.train(recipe, name, *flags, seed=seed) for seed in seeds]
            accuracy, loss = (statistics.mean(run["test"][key] for run in runs) for key in ("accuracy", "loss"))
            each = ", ".join(f"{run['test']['accuracy']:.4f} in {run['median_ms'] / 1e3:.0f} s" for run in runs)
            self.table.at_least(f"{name}: {recipe}", accuracy, target, f"{each}; loss {loss:.3f}")
            if name == "copies":
                self.table.at_most("  loss", loss, 0.95)
            if recipe == "classify":
                self.table.at_least("  its lead over tf-idf linear", accuracy - linear, 0)

    def bayes(self) -> None:
        for stop_words in ("false", "true"):
            cleaning = f"--set=text.drop_stop_words={stop_words}"
            for low, high in [(1, 1), (2, 2), (1, 2)]:
                flags = [cleaning, f"--set=features.min_words={low}", f"--set=features.max_words={high}"]
                runs = [self.train("naive-bayes", "amazon", *flags, seed=seed) for seed in self.args.seeds]
                name = f"naive Bayes, {low} to {high} words, drop_stop_words={stop_words}"
                self.table.note(name, statistics.mean(run["test"]["accuracy"] for run in runs))
                same = {"folder": self.prepare("naive-bayes", "amazon", cleaning), "alpha": runs[0]["alpha"]}
                theirs = self.peer.call("classifiers.bayes", ngrams=[low, high], **same)["accuracy"]
                gap = abs(runs[0]["test"]["accuracy"] - theirs)
                self.table.at_most("  difference from scikit-learn on the first seed", gap, 1e-4)

    def balance(self) -> None:
        for method in ("none", "weights", "oversample", "undersample", "smote"):
            test = self.train("emoji", "emoji", f"--set=balance.method={method}")["test"]
            self.table.note(f"macro-F1 with {method}", test["macro_f1"], f"accuracy {test['accuracy']:.4f}")

    def frozen(self) -> None:
        rows = Path(self.prepare("emoji", "emoji"), "train.jsonl").read_bytes().splitlines()
        texts, rng = [json.loads(row)["text"] for row in rows], random.Random(0)
        tweets, trained, noise = (self.folder / name for name in ("tweets.txt", "fasttext", "random.txt"))
        tweets.write_text("\n".join(texts))
        sizes = ["--set=subwords.buckets=200000", "--set=train.epochs=15"]
        self.refrain.text("train", "fasttext", "--data", tweets, *sizes, "--out", trained)
        words = sorted({word for text in texts for word in text.split()})
        noise.write_text("".join(f"{w} {' '.join(f'{rng.gauss(0, 0.3):.3f}' for _ in range(100))}\n" for w in words))
        ours, other = (self.train("emoji", "emoji", NETWORK_ALONE, "--vectors", f)["test"] for f in (trained, noise))
        self.table.at_least("frozen fastText vectors against random ones", ours["accuracy"], other["accuracy"])

    def speed(self) -> None:
        theirs = partial(self.peer.call, "classifiers.bayes_from_files", folder=str(self.args.data / "amazon"))
        for high in (2, 1):
            ours = partial(self.train, "naive-bayes", "amazon", f"--set=features.max_words={high}")
            self.faster(f"naive Bayes, 1 to {high} words", 10, *race(2, ours, partial(theirs, ngrams=[1, high])))
        for recipe, name, target in EPOCH_TARGETS:
            flags = ["--set=train.epochs=2", *[NETWORK_ALONE] * (recipe == "emoji")]
            is_mixed = self.train(recipe, name, *flags)["precision"] == "mixed"
            epochs = [json.loads(line) for line in (self.folder / "train/metrics.jsonl").read_text().splitlines()]
            own = {"median_ms": 1e3 * statistics.mean(epoch["seconds"] for epoch in epochs)}
            same = {"folder": self.prepare(recipe, name), "recipe": self.refrain.json("recipes", recipe)}
            peer = self.peer.call("classifiers.epoch", threads=self.args.threads, mixed=is_mixed, **same)
            self.faster(f"an epoch of {recipe} on {name}", target, own, peer)
        rates = self.refrain.json("bench", "clean", "--data", self.args.data / "emoji/dataset.csv")
        for steps in ("default", "every_step"):
            self.table.at_least(f"tweets cleaned a second a core, {steps}", rates[steps]["texts_per_second"], 200_000)

    def faster(self, name: str, target: float, ours: Json, theirs: Json) -> None:
        detail = f"{ours['median_ms'] / 1e3:.3g} s against {theirs['median_ms'] / 1e3:.3g} s {theirs.get('form', '')}"
        self.table.at_least(name, theirs["median_ms"] / ours["median_ms"], target, detail)

    def memory(self) -> None:
        for tune in ("false", "true"):
            flags = ["--set=balance.method=smote", f"--set=vectors.tune={tune}", "--set=train.epochs=2"]
            command, most = self.command("train", "emoji", "emoji", *flags, "--vectors", self.args.file), 0.0
            with subprocess.Popen([self.refrain.path, *map(str, command)], stdout=subprocess.DEVNULL) as process:
                while process.poll() is None:
                    most = max(most, private_megabytes(process.pid))
                    time.sleep(0.005)
            if process.returncode != 0:
                raise MeasurementError(f"exit status {process.returncode}")
            self.table.at_most(f"private MB of emoji with SMOTE, vectors.tune={tune}", most, 1000)


PARTS: dict[str, Callable[[Contest], None]] = {
    **{name: partial(Contest.accuracy, name=name) for name in ACCURACY_TARGETS},
    **{part.__name__: part for part in (Contest.bayes, Contest.balance, Contest.frozen, Contest.speed, Contest.memory)},
}


def main() -> int:
    flags, table = base_parser(__doc__, PARTS), Table()
    flags.add_argument("--data", type=lambda text: Path(text).resolve(), required=True, help="the data sets' folder")
    flags.add_argument("--file", type=lambda text: Path(text).resolve(), help="vectors shaped like cc.en.300.bin")
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="default: %(default)s")
    flags.add_argument("--threads", type=int, default=os.cpu_count(), help="on each side (default: %(default)s)")
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as folder, Peer({"OMP_NUM_THREADS": str(args.threads)}) as peer:
        contest = Contest(Refrain(args.refrain), peer, table, Path(folder), args)
        for part in [part for part in args.parts if part != "memory" or args.file]:
            with table.attempt(part):
                PARTS[part](contest)
    return table.finish(f"threads: {args.threads}", args.json, rehearsal=False)


if __name__ == "__main__":
    sys.exit(main())
