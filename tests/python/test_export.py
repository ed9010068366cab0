import json
import random
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

import use_export
from conftest import CLASSES, LANGUAGE, ROOT

LIMIT = 1e-4
TEXTS = [
    "Joy, joy and a lazy fox!",
    "",
    "fury",
    "unheard-of 北京 tears " * 8,
    "extraordinarily foxy crème brûlée",
    "zebra",
]
SMALL = "--set words.embedding=8 --set words.max_tokens=12"
ALONE = f"{SMALL} --set model.linear=false"


def exports(scratch, operator):
    scratch.run("export run --to onnx --out model.onnx")
    scratch.run("export run --to torch --out folder/")
    graph = onnx.load(scratch.path / "model.onnx")
    onnx.checker.check_model(graph, full_check=True)
    assert operator in {node.op_type for node in graph.graph.node}
    models = scratch.path / "model.onnx", scratch.path / "folder/model.safetensors"
    return zip(models, (use_export.run_onnx, use_export.run_torch), strict=True)


@pytest.mark.parametrize(
    ("recipe", "flags", "operator"),
    [
        ("char-lm", "--set model.cell=lstm", "LSTM"),
        ("char-lm", "--set model.cell=gru --set model.dense=9 --set model.predict=last", "GRU"),
        ("char-lm-large", "--set model.cell=lstm --set model.layers=3", "LSTM"),
        ("word-lm", "--set model.cell=gru", "GRU"),
        ("word-lm-large", "", "LSTM"),
    ],
)
def test_a_language_model_gives_the_same_probabilities(scratch, recipe, flags, operator):
    scratch.run(f"train {recipe} {LANGUAGE} --set train.max_steps=60 --set train.learning_rate=0.02 {flags} --out run")
    prompt = "crème fox zebra lazy quick"
    ours = {
        line["token"]: line["probability"] for line in scratch.lines(f"generate run --next 999 --prompt '{prompt}'")
    }
    for model, run in exports(scratch, operator):
        card = use_export.read_card(model)
        theirs = run(model, use_export.language_inputs(card, prompt.split() if "word" in recipe else prompt))[-1, 0]
        assert np.abs(theirs[1:] - [ours[token] for token in card["vocabulary"]["tokens"][1:]]).max() <= LIMIT


def test_the_state_of_an_onnx_model_carries_a_text_on(scratch):
    import onnxruntime

    scratch.run(
        f"train char-lm {LANGUAGE} --set train.max_steps=20 --set model.cell=lstm --set model.layers=2 --out run"
    )
    model = scratch.path / scratch.json("export run --to onnx --out model.onnx")["model"]
    session, inputs = (
        onnxruntime.InferenceSession(model),
        use_export.language_inputs(use_export.read_card(model), "lazy fox"),
    )
    _, h, c = session.run(["probabilities", "h_n", "c_n"], inputs | {"ids": inputs["ids"][:4]})
    rest = session.run(["probabilities"], {"ids": inputs["ids"][4:], "h0": h, "c0": c})[0]
    assert np.abs(rest - use_export.run_onnx(model, inputs)[4:]).max() <= 1e-6


@pytest.mark.parametrize(
    ("recipe", "flags", "operator"),
    [
        ("classify", SMALL, "GRU"),
        ("classify", f"{ALONE} --set model.layers=2 --set words.pooling=last --set model.batch_norm=true", "GRU"),
        ("classify", f"{ALONE} --set words.pooling=flatten --set model.bidirectional=false --set model.dense=5", "GRU"),
        ("classify", f"{ALONE} --vectors vectors.txt --set vectors.tune=true", "GRU"),
        ("emoji", SMALL, "LSTM"),
        ("emoji", f"{ALONE} --vectors vectors.txt --set words.pooling=mean", "LSTM"),
        ("embedding-mlp", f"{SMALL} --set model.activation=tanh --set model.layers=2", "Tanh"),
        ("embedding-mlp", f"{SMALL} --vectors vectors.txt --set words.pooling=flatten", "Relu"),
        ("bow-mlp", "", "Relu"),
        (
            "bow-mlp",
            "--set model.batch_norm=true --set model.activation=sigmoid --set features.weighting=binary",
            "Sigmoid",
        ),
        ("naive-bayes", "--set features.max_words=3 --set features.min_words=2", "Gather"),
    ],
)
def test_a_classifier_gives_the_same_probabilities(scratch, recipe, flags, operator):
    rng = random.Random(2)
    vectors = {word: [rng.gauss(0, 1) for _ in range(5)] for word in ("joy", "tears", "fury", "fox", "zebra", "and")}
    (scratch.path / "vectors.txt").write_text("".join(f"{w} {' '.join(map(str, v))}\n" for w, v in vectors.items()))
    # Briefly, as probabilities near 0 and 1 would hide an error.
    briefly = "--data moods.csv" if recipe == "naive-bayes" else f"{CLASSES} --set train.max_steps=4"
    scratch.run(f"train {recipe} {briefly} {flags} --out run")
    ours = scratch.lines(f"predict run --tokens {shlex.join(TEXTS)}")
    expected = np.array([list(line["probabilities"].values()) for line in ours])
    assert expected.std(axis=0).max() > 10 * LIMIT, "the texts must make a difference"
    for model, run in exports(scratch, operator):
        card, texts = use_export.read_card(model), [line["tokens"] for line in ours]
        inputs = use_export.classifier_inputs(card, texts, lambda word: vectors.get(word, [0] * 5))
        assert card["labels"] == list(ours[0]["probabilities"]) and ("embedded" in inputs) == ("--vectors" in flags)
        assert np.abs(run(model, inputs) - expected).max() <= LIMIT


def test_the_example_runs_as_its_header_says(scratch):
    scratch.run("train naive-bayes --data moods.csv --out run")
    scratch.run("export run --to onnx --out model.onnx")
    line, command = (
        scratch.run("predict run --json --tokens Tears!")[0],
        [sys.executable, ROOT / "examples/use_export.py"],
    )
    printed = subprocess.check_output([*command, scratch.path / "model.onnx"], input=line, text=True)
    assert json.loads(printed) == pytest.approx(json.loads(line)["probabilities"], abs=LIMIT)
