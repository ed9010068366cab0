"""gensim and fastText at one task, in a process of its own: FUNCTION ARGUMENTS-AS-JSON. Imports are not timed."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import fasttext
import numpy
from gensim.models import KeyedVectors, Word2Vec
from gensim.models.fasttext import load_facebook_vectors

Json = dict[str, Any]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def look_up(file: str, words: str) -> Json:
    asked, start = Path(words).read_text().split(), time.perf_counter()
    model = fasttext.load_model(file)

    def one_pass() -> None:
        for word in asked:
            model.get_word_vector(word)

    one_pass()
    first = time.perf_counter() - start
    rate = len(asked) / statistics.median(seconds(one_pass) for _ in range(20))
    return {"seconds": first, "lookups_per_second": rate, "vector": model.get_word_vector(asked[-1]).tolist()}


def similar(file: str, words: str) -> Json:
    asked, start = Path(words).read_text().split(), time.perf_counter()
    vectors = load_facebook_vectors(file)
    nearest = vectors.most_similar(asked[0])
    first, queries = time.perf_counter() - start, iter(asked)
    query = statistics.median(seconds(lambda: vectors.most_similar(next(queries))) for _ in range(20))
    return {"seconds": first, "query_ms": 1e3 * query, "similarities": [similarity for _, similarity in nearest]}


def train(text: str, out: str, recipe: Json, threads: int) -> Json:
    """Trains with the settings of a refrain recipe. Writing the file is timed too, as it is for refrain."""
    model, training, start = recipe["model"], recipe["train"], time.perf_counter()
    skip_gram = model["architecture"] == "skip-gram"
    if subwords := recipe.get("subwords"):
        fasttext.train_unsupervised(
            text,
            model="skipgram" if skip_gram else "cbow",
            dim=model["dimensions"],
            ws=model["window"],
            neg=model["negatives"],
            minCount=model["min_count"],
            t=model["subsample"],
            minn=subwords["shortest"],
            maxn=subwords["longest"],
            bucket=subwords["buckets"],
            epoch=training["epochs"],
            lr=training["learning_rate"],
            thread=threads,
            verbose=0,
        ).save_model(out)
    else:
        Word2Vec(
            corpus_file=text,
            sg=int(skip_gram),
            vector_size=model["dimensions"],
            window=model["window"],
            negative=model["negatives"],
            ns_exponent=model["noise_power"],
            min_count=model["min_count"],
            sample=model["subsample"],
            epochs=training["epochs"],
            alpha=training["learning_rate"],
            seed=training["seed"],
            workers=threads,
        ).wv.save_word2vec_format(out, binary=True)
    return {"seconds": time.perf_counter() - start}


def read_back(file: str, words: Iterable[str], pairs: str, *, subwords: bool) -> Json:
    """What the peers make of a file that refrain wrote."""
    vectors = load_facebook_vectors(file) if subwords else KeyedVectors.load_word2vec_format(file, binary=True)
    readers = [vectors.get_vector, *([fasttext.load_model(file).get_word_vector] if subwords else [])]
    read = numpy.array([[reader(word) for word in words] for reader in readers])
    return {"vectors": read.tolist(), "spearman": float(vectors.evaluate_word_pairs(pairs)[1][0])}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
