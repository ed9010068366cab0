"""scikit-learn and PyTorch on the parts that `refrain prepare` wrote. Imports are not timed."""

import gzip
import json
import random
import time
from collections.abc import Callable
from pathlib import Path

import torch
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from harness.processes import Json

TOKENS = {"tokenizer": str.split, "token_pattern": None, "lowercase": False}
SORTED_BATCHES = 32
TRIAL_BATCHES = 12
Batch = list[torch.Tensor]
Bag = tuple[list[int], list[float]]


def read(folder: str, part: str) -> tuple[list[str], list[str]]:
    rows = [json.loads(line) for line in Path(folder, f"{part}.jsonl").read_bytes().splitlines()]
    return [row["text"] for row in rows], [row["label"] for row in rows]


def linear(folder: str, *, characters: bool) -> Json:
    """Tf-idf with an SVM, or also on characters with logistic regression. The validation part picks C and n-grams."""
    pairs = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=2, **TOKENS)
    inside_words = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, min_df=2)
    words = TfidfVectorizer(sublinear_tf=True, **TOKENS)
    (train, valid, test), tried = (read(folder, part) for part in ("train", "valid", "test")), []
    for vectorizer in (
        [make_union(pairs, inside_words)] if characters else [TfidfVectorizer(sublinear_tf=True), words, pairs]
    ):
        features, held_out = vectorizer.fit_transform(train[0]), vectorizer.transform(valid[0])
        logistic = [LogisticRegression(C=cost, max_iter=200) for cost in (1, 4)]
        for model in logistic if characters else [LinearSVC(C=cost) for cost in (0.1, 0.3, 1)]:
            tried.append((model.fit(features, train[1]).score(held_out, valid[1]), vectorizer, model))
    _, vectorizer, model = max(tried, key=lambda trial: float(trial[0]))
    return {"accuracy": model.score(vectorizer.transform(test[0]), test[1])}


def bayes(folder: str, ngrams: list[int], alpha: float) -> Json:
    model = make_pipeline(CountVectorizer(ngram_range=tuple(ngrams), **TOKENS), MultinomialNB(alpha=alpha))
    return {"accuracy": model.fit(*read(folder, "train")).score(*read(folder, "test"))}


def bayes_from_files(folder: str, ngrams: list[int]) -> Json:
    """From a gzip file a class to a score, with scikit-learn's own tokens and one alpha."""
    start = time.perf_counter()
    files = sorted(Path(folder).glob("*.gz"))
    rows = [(line, file.name) for file in files for line in gzip.decompress(file.read_bytes()).decode().splitlines()]
    random.Random(0).shuffle(rows)
    model, tenth = make_pipeline(CountVectorizer(ngram_range=tuple(ngrams)), MultinomialNB()), len(rows) // 10
    model.fit(*zip(*rows[2 * tenth :], strict=True)).score(*zip(*rows[:tenth], strict=True))
    return {"median_ms": 1e3 * (time.perf_counter() - start)}


def build(recipe: Json, rows: int, classes: int, *, sparse: bool) -> nn.ModuleDict:
    """The recipe's layers, less the recurrent dropout that PyTorch lacks."""
    model, words = recipe["model"], recipe.get("words")
    width, hidden = words["embedding"] if words else model["hidden"], model["hidden"]
    table, rnns, norms = nn.EmbeddingBag(rows, width, mode="sum", sparse=sparse), [], []
    for _ in range(model["layers"] if model["cell"] else 0):
        rnns.append(getattr(nn, model["cell"].upper())(width, hidden, bidirectional=model["bidirectional"]))
        width = hidden * (1 + model["bidirectional"])
        norms.append(nn.LayerNorm(width))
    head = [] if rnns else [*([nn.Linear(width, hidden)] if words else []), nn.ReLU(), nn.Dropout(model["dropout"])]
    head.append(nn.Linear(width if rnns else hidden, classes))
    layers = {"rnns": nn.ModuleList(rnns), "norms": nn.ModuleList(norms), "head": nn.Sequential(*head)}
    return nn.ModuleDict({"table": table, **layers})


def forward(layers: nn.ModuleDict, recipe: Json, batch: Batch) -> torch.Tensor:
    (ids, offsets, weights, lengths), model, dropout = batch, recipe["model"], nn.functional.dropout
    x = layers["table"](ids, offsets, dropout(weights, model["feature_dropout"]))
    if words := recipe.get("words"):
        x = dropout(x.view(-1, len(lengths), x.shape[1]), words["dropout"])
        x = x if layers["rnns"] else x.sum(0) / lengths[:, None]
    for rnn, norm in zip(layers["rnns"], layers["norms"], strict=True):
        # A batch of equal lengths needs no packing, and then runs on oneDNN.
        is_ragged = lengths[0] != lengths[-1]
        x = pad_packed_sequence(rnn(pack_padded_sequence(x, lengths))[0])[0] if is_ragged else rnn(x)[0]
        x = dropout(norm(x.amax(0).relu() if rnn is layers["rnns"][-1] else x), model["dropout"])
    return layers["head"](x)


def encode(texts: list[str], recipe: Json) -> tuple[list[list[Bag]], int]:
    """Each text as a bag for each word, or as one bag; and the number of rows in the table."""
    if not (words := recipe.get("words")):
        features = recipe["features"]
        limits = {"min_df": features["min_count"], "max_features": features["most"]}
        ngrams = (features["min_words"], features["max_words"])
        matrix = TfidfVectorizer(ngram_range=ngrams, sublinear_tf=True, **limits, **TOKENS).fit_transform(texts)
        return [[(row.indices.tolist(), row.data.tolist())] for row in matrix], matrix.shape[1]

    def pieces(text: str) -> list[str]:
        lengths, padded = range(words["min_characters"], words["max_characters"] + 1), [f" {w} " for w in text.split()]
        return text.split() + [f"\n{w[at : at + n]}" for w in padded for n in lengths for at in range(len(w) - n + 1)]

    known = CountVectorizer(analyzer=pieces, min_df=words["min_count"], max_features=words["most"]).fit(texts)
    bags: dict[str, Bag] = {}
    for word in {word for text in texts for word in text.split()}:
        ids = [known.vocabulary_[piece] for piece in pieces(word) if piece in known.vocabulary_][:24]
        bags[word] = (ids, [max(1, len(ids)) ** -0.5] * len(ids))
    sequences = [[bags[word] for word in text.split()[: words["max_tokens"]]] or [([], [])] for text in texts]
    return sequences, len(known.vocabulary_)


def collate(rows: list[tuple[list[Bag], int]]) -> Batch:
    bags = [text[step] if step < len(text) else ([], []) for step in range(len(rows[0][0])) for text, _ in rows]
    offsets = torch.tensor([0] + [len(ids) for ids, _ in bags[:-1]]).cumsum(0)
    ids, weights = (torch.tensor([value for bag in bags for value in bag[at]]) for at in (0, 1))
    lengths, targets = torch.tensor([len(text) for text, _ in rows]), torch.tensor([label for _, label in rows])
    return [ids.long(), offsets, weights.float(), lengths, targets]


def epoch(folder: str, recipe: Json, threads: int, *, mixed: bool) -> Json:
    """One epoch on batches that are ready, with sparse or dense gradients for the table, whichever is faster."""
    torch.set_num_threads(threads)
    (texts, labels), size, rng = read(folder, "train"), recipe["train"]["batch_size"], random.Random(0)
    (sequences, table_rows), classes = encode(texts, recipe), sorted(set(labels))
    rows, batches = rng.sample(list(zip(sequences, map(classes.index, labels), strict=True)), len(texts)), []
    for start in range(0, len(rows), SORTED_BATCHES * size):
        some = sorted(rows[start : start + SORTED_BATCHES * size], key=lambda row: -len(row[0]))
        batches += [collate(some[at : at + size]) for at in range(0, len(some), size)]
    rng.shuffle(batches)

    def trainer(*, sparse: bool) -> Callable[[list[Batch]], float]:
        layers, rate = build(recipe, table_rows, len(classes), sparse=sparse), recipe["train"]["learning_rate"]
        table, *others = layers.parameters()
        dense = others if sparse else [table, *others]
        optimizers = [torch.optim.AdamW(dense, rate, fused=True), *[torch.optim.SparseAdam([table], rate)] * sparse]

        def seconds(some: list[Batch]) -> float:
            start = time.perf_counter()
            for *batch, targets in some:
                with torch.autocast("cpu", enabled=mixed):
                    loss = nn.functional.cross_entropy(forward(layers, recipe, batch), targets)
                loss.backward()
                nn.utils.clip_grad_norm_(others, recipe["optimizer"]["clip_norm"])
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            return time.perf_counter() - start

        seconds(batches[:2])
        return seconds

    forms = {"sparse": trainer(sparse=True), "dense": trainer(sparse=False)}
    form = min(forms, key=lambda name: forms[name](batches[:TRIAL_BATCHES]))
    return {"median_ms": 1e3 * forms[form](batches), "form": form}
