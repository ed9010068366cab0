"""Generating one character at a time. Weights are random, since they do not change the time."""

import random
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from harness.processes import Json

from .char_lm import CharLm
from .timing import measure

CHARACTERS_PER_RUN = 100
TEMPERATURE = 0.7


def per_character(next_logits: Callable[[int], np.ndarray], seconds: float) -> Json:
    """Draws with NumPy, which is faster at this size than `torch.multinomial`."""

    def sample() -> None:
        token = 0
        for _ in range(CHARACTERS_PER_RUN):
            totals = np.exp(next_logits(token) / TEMPERATURE).cumsum()
            token = int(totals.searchsorted(totals[-1] * random.random()))

    return {"median_ms": measure(sample, seconds)["median_ms"] / CHARACTERS_PER_RUN}


class SingleStep(torch.nn.Module):
    """The model on cell functions, which spare a single step the set-up of `nn.LSTM`."""

    def __init__(self, model: CharLm) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        x, carried = self.model.embedding(token), []
        for index, layer in enumerate(self.model.layers):
            if self.model.settings["cell"] == "lstm":
                state = torch.lstm_cell(x, states[2 * index : 2 * index + 2], *layer.rnn.all_weights[0])
            else:
                state = (torch.gru_cell(x, states[index], *layer.rnn.all_weights[0]),)
            carried.extend(state)
            x = layer.norm(state[0])
        return self.model.head(x), *carried


def pytorch(recipe: Json, tokens: int, compiled: bool, threads: int, seconds: float) -> Json:
    torch.set_num_threads(threads)
    model = CharLm(recipe["model"], tokens).eval().requires_grad_(False)
    ids, step = torch.arange(tokens).split(1), SingleStep(model).eval()
    states = [piece[0] for state in model.zero_states(1) for piece in state]
    if compiled:
        step = torch.compile(step, dynamic=False, options={"freezing": True, "cpp_wrapper": True})

    def next_logits(token: int) -> np.ndarray:
        logits, *states[:] = step(ids[token], *states)
        return logits.numpy()

    with torch.no_grad() if compiled else torch.inference_mode():
        return per_character(next_logits, seconds)
