"""PyTorch modules that take the state dicts of `refrain export --to torch`. They have the ONNX model's inputs."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

Json = dict[str, Any]
Tensors = dict[str, Tensor]


def load(path: Path, recipe: Json) -> nn.Module:
    """The sizes follow from the weights."""
    weights = load_file(path)
    model = (LanguageModel if recipe["kind"] == "language-model" else Classifier)(weights, recipe)
    model.load_state_dict(weights)
    return model.eval()


def linear(weights: Tensors, name: str) -> nn.Module:
    weight = weights.get(f"{name}.weight")
    return nn.Identity() if weight is None else nn.Linear(weight.shape[1], weight.shape[0])


def batch_norm(weights: Tensors, name: str) -> nn.Module:
    return nn.BatchNorm1d(len(weights[f"{name}.weight"])) if f"{name}.weight" in weights else nn.Identity()


def recurrent_blocks(weights: Tensors, model: Json) -> nn.ModuleList:
    def block(name: str) -> nn.ModuleDict:
        cell, width = nn.LSTM if model["cell"] == "lstm" else nn.GRU, weights[f"{name}.rnn.weight_ih_l0"].shape[1]
        rnn = cell(width, model["hidden"], bidirectional=bool(model.get("bidirectional")))
        return nn.ModuleDict({"rnn": rnn, "norm": nn.LayerNorm(len(weights[f"{name}.norm.weight"]))})

    return nn.ModuleList(block(f"layers.{index}") for index in range(model["layers"] if model.get("cell") else 0))


class LanguageModel(nn.Module):
    def __init__(self, weights: Tensors, recipe: Json) -> None:
        super().__init__()
        self.embedding = nn.Embedding(*weights["embedding.weight"].shape)
        self.layers = recurrent_blocks(weights, recipe["model"])
        self.dense, self.projection, self.output = (linear(weights, name) for name in ("dense", "projection", "output"))

    def forward(self, inputs: Tensors) -> Tensor:
        x = self.embedding(inputs["ids"])
        for index, layer in enumerate(self.layers):
            h0 = inputs["h0"][index : index + 1]
            x = layer.norm(layer.rnn(x, (h0, inputs["c0"][index : index + 1]) if "c0" in inputs else h0)[0])
        x = self.dense(x).relu() if isinstance(self.dense, nn.Linear) else x
        return self.output(self.projection(x))


class Bags(nn.Embedding):
    def weighted_sum(self, ids: Tensor, weights: Tensor) -> Tensor:
        return (self(ids) * weights[..., None]).sum(-2)


class Classifier(nn.Module):
    def __init__(self, weights: Tensors, recipe: Json) -> None:
        super().__init__()
        self.recipe = recipe
        self.table, self.linear = (
            Bags(*weights[name].shape) if name in weights else None for name in ("table.weight", "linear.weight")
        )
        if self.linear is not None:
            self.linear.bias = nn.Parameter(torch.empty_like(weights["linear.bias"]))
        self.layers, self.dense = recurrent_blocks(weights, recipe["model"]), nn.ModuleList()
        while f"{(name := f'dense.{len(self.dense)}')}.bias" in weights:
            block = linear(weights, name)
            # The table of a bag of n-grams has done the first layer's product.
            block.bias = nn.Parameter(torch.empty_like(weights[f"{name}.bias"]))
            block.norm = batch_norm(weights, f"{name}.norm")
            self.dense.append(block)
        self.norm, self.output = batch_norm(weights, "norm"), linear(weights, "output")

    def forward(self, inputs: Tensors) -> Tensor:
        logits = self.network(inputs) if isinstance(self.output, nn.Linear) else 0
        if self.linear is None:
            return logits
        return logits + self.linear.weighted_sum(inputs["linear_ids"], inputs["linear_weights"]) + self.linear.bias

    def network(self, inputs: Tensors) -> Tensor:
        x = inputs.get("embedded", 0)
        if self.table is not None:
            x = x + self.table.weighted_sum(inputs["ids"], inputs["weights"])
        if "lengths" in inputs:
            x = self.read(x, inputs["lengths"])
        activation = getattr(torch, self.recipe["model"]["activation"])
        for block in self.dense:
            x = activation(block.norm(block(x) if isinstance(block, nn.Linear) else x + block.bias))
        return self.output(self.norm(x))

    def read(self, x: Tensor, lengths: Tensor) -> Tensor:
        has_words = (lengths > 0)[:, None]
        for layer in self.layers:
            # PyTorch cannot pack an empty text, so that is read as one word and then set to zero.
            output, state = layer.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths.clamp(min=1), enforce_sorted=False))
            output = nn.utils.rnn.pad_packed_sequence(output, total_length=len(x))[0] * has_words
            last = (state[0] if isinstance(state, tuple) else state) * has_words
            x = layer.norm(self.pool(output, last, lengths) if layer is self.layers[-1] else output)
        return x if self.layers else self.pool(x, x, lengths)

    def pool(self, x: Tensor, last: Tensor, lengths: Tensor) -> Tensor:
        match self.recipe["words"]["pooling"]:
            case "max":
                return x.amax(0).relu()
            case "mean":
                return x.sum(0) / lengths.clamp(min=1)[:, None]
            case pooling:
                return (last if pooling == "last" else x).transpose(0, 1).flatten(1)
