"""Runs a model from `refrain export` in ONNX Runtime or in PyTorch.

    refrain predict RUN --json --tokens "A text" | python use_export.py model.onnx     # a classifier
    echo "It was" | python use_export.py model.safetensors                           # a language model

It prints a line of probabilities for each line that it reads. The text must be cleaned as the model's recipe says.
"""

import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Json = dict[str, Any]
Arrays = dict[str, Any]
Bag = list[tuple[int, float]]

FNV_START, FNV_PRIME, MASK = 0xCBF29CE484222325, 0x100000001B3, 2**64 - 1


def fnv(text: str) -> int:
    value = FNV_START
    for byte in text.encode():
        value = (value ^ byte) * FNV_PRIME & MASK
    return value


class Ngrams:
    """The `table` or `linear` part of a classifier's vocabulary."""

    def __init__(self, stored: Json) -> None:
        self.settings, self.idf = stored["settings"], stored["idf"]
        self.ids = {int(digits, 16): row for row, digits in enumerate(stored["hashes"])}

    def of_words(self, words: Sequence[str]) -> Iterator[int]:
        for start, first in enumerate(words):
            value = fnv(first)
            for length, word in enumerate(words[start : start + self.settings["max_words"]], 1):
                if length > 1:
                    value = (((value << 32 | value >> 32) ^ FNV_START) * FNV_PRIME + fnv(word)) & MASK
                if length >= self.settings["min_words"]:
                    yield value

    def of_characters(self, words: Sequence[str]) -> Iterator[int]:
        for padded in (f" {word} " for word in words):
            for end in range(1, len(padded) + 1):
                for length in range(self.settings["min_characters"], min(self.settings["max_characters"], end) + 1):
                    yield fnv("\n" + padded[end - length : end])

    def bag(self, words: Sequence[str]) -> Bag:
        kinds = 2 if self.settings["max_words"] and self.settings["max_characters"] else 1
        bag: Bag = []
        for hashes in (self.of_words(words), self.of_characters(words)):
            rows = [self.ids[value] for value in hashes if value in self.ids]
            if self.settings["weighting"] == "tf-idf":
                weights = {row: self.idf[row] * (1 + math.log(count)) for row, count in Counter(rows).items()}
                length = math.sqrt(kinds) * math.hypot(*weights.values())
                bag += [(row, weight / length) for row, weight in weights.items()]
            else:
                bag += [(row, 1.0) for row in (set(rows) if self.settings["weighting"] == "binary" else rows)]
        return bag


def padded(bags: Sequence[Bag], *leading_axes: int, prefix: str = "") -> Arrays:
    shape = (len(bags), max([1, *map(len, bags)]))
    ids, weights = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    for row, bag in enumerate(bags):
        ids[row, : len(bag)], weights[row, : len(bag)] = [at for at, _ in bag], [weight for _, weight in bag]
    return {f"{prefix}ids": ids.reshape(*leading_axes, -1), f"{prefix}weights": weights.reshape(*leading_axes, -1)}


def classifier_inputs(card: Json, texts: Sequence[str], vector_of: Callable[[str], Any] | None = None) -> Arrays:
    """For a model on a vector file, `vector_of` gives a word's vector in that file, or zeros."""
    rows, settings = [text.split(" ") if text else [] for text in texts], card["recipe"].get("words")
    table, linear = (card[part] and Ngrams(card[part]) for part in ("table", "linear"))
    inputs = padded([linear.bag(words) for words in rows], len(rows), prefix="linear_") if linear else {}
    if not settings:
        return inputs | (padded([table.bag(words) for words in rows], len(rows)) if table else {})

    rows = [words[: settings["max_tokens"]] for words in rows]
    steps = settings["max_tokens"] if settings["pooling"] == "flatten" else max([1, *map(len, rows)])
    places = [words[step : step + 1] for step in range(steps) for words in rows]
    pieces = [table.bag(word)[: card["most_pieces"]] if table else [] for word in places]
    inputs["lengths"] = np.array([len(words) for words in rows], np.int32)
    if table:
        inputs |= padded([[(row, len(bag) ** -0.5) for row, _ in bag] for bag in pieces], steps, len(rows))
    if width := card["vector_dimensions"]:
        if vector_of is None:
            raise ValueError("this model reads a vector file: pass vector_of")
        vectors = [
            vector_of(word[0]) if word and not bag else [0] * width for word, bag in zip(places, pieces, strict=True)
        ]
        inputs["embedded"] = np.array(vectors, np.float32).reshape(steps, len(rows), width)
    return inputs


def language_inputs(card: Json, tokens: Sequence[str]) -> Arrays:
    """One row of characters or words, from the start of a text."""
    vocabulary, model = card["vocabulary"], card["recipe"]["model"]
    known = {token: number for number, token in enumerate(vocabulary["tokens"])}
    ids = np.array([[vocabulary["start"]], *([known.get(token, 0)] for token in tokens)], np.int64)
    zeros = np.zeros((model["layers"], 1, model["hidden"]), np.float32)
    return {"ids": ids, "h0": zeros} | ({"c0": zeros} if model["cell"] == "lstm" else {})


def read_card(model: Path) -> Json:
    card: Json = json.loads(Path(f"{model}.json").read_bytes())
    return card


def run_onnx(model: Path, inputs: Arrays) -> Any:  # noqa: ANN401
    import onnxruntime

    return onnxruntime.InferenceSession(model).run(["probabilities"], inputs)[0]


def run_torch(model: Path, inputs: Arrays) -> Any:  # noqa: ANN401
    import torch

    from torch_modules import load

    with torch.no_grad():
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        return load(model, read_card(model)["recipe"])(tensors).softmax(-1).numpy()


def main(model: Path) -> None:
    card, run = read_card(model), run_onnx if model.suffix == ".onnx" else run_torch
    lines = sys.stdin.read().splitlines()
    if "labels" in card:
        for row in run(model, classifier_inputs(card, [json.loads(line)["tokens"] for line in lines])):
            print(json.dumps(dict(zip(card["labels"], row.tolist(), strict=True))))
        return
    for line in lines:
        row = run(model, language_inputs(card, line.split() if "words" in card["recipe"] else line))[-1, 0]
        print(json.dumps({card["vocabulary"]["tokens"][at]: float(row[at]) for at in np.argsort(-row)[:5]}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
