"""refrain's untied language model in PyTorch, with the same tensor names, batches and schedule.

PyTorch's fused layers have no recurrent dropout, so that is left out, which only makes them faster.
"""

import copy
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.processes import Json

from .pytorch import DTYPES, MODULES, status_bytes
from .timing import measure

States = list[tuple[Tensor, ...]]
"""For each layer `(h, c)` or `(h,)`."""
EVALUATION_ROWS = 16


class Layer(nn.Module):
    def __init__(self, settings: Json, width: int) -> None:
        super().__init__()
        self.rnn = MODULES[settings["cell"]](width, settings["hidden"])
        self.norm = nn.LayerNorm(settings["hidden"])


class CharLm(nn.Module):
    def __init__(self, settings: Json, tokens: int) -> None:
        """`settings` is the `model` table of a recipe."""
        super().__init__()
        hidden, dense = settings["hidden"], settings["dense"]
        self.settings = settings
        self.embedding = nn.Embedding(tokens, settings["embedding"])
        widths = [settings["embedding"]] + [hidden] * (settings["layers"] - 1)
        self.layers = nn.ModuleList(Layer(settings, width) for width in widths)
        self.dense = nn.Linear(hidden, dense) if dense else None
        self.output = nn.Linear(dense or hidden, tokens)

    def zero_states(self, rows: int) -> States:
        pieces = 2 if self.settings["cell"] == "lstm" else 1
        zeros = self.output.bias.new_zeros
        return [tuple(zeros(1, rows, self.settings["hidden"]) for _ in range(pieces)) for _ in self.layers]

    def forward(self, ids: Tensor, states: States) -> tuple[Tensor, States]:
        x = functional.dropout(self.embedding(ids), self.settings["input_dropout"], self.training)
        carried = []
        for layer, state in zip(self.layers, states, strict=True):
            x, final = layer.rnn(x, state if len(state) == 2 else state[0])
            carried.append(tuple(piece.detach() for piece in (final if len(state) == 2 else [final])))
            x = functional.dropout(layer.norm(x), self.settings["dropout"], self.training)
        return self.head(x), carried

    def head(self, x: Tensor) -> Tensor:
        return self.output(x if self.dense is None else self.dense(x).relu())


def decay_groups(parameters: list[Tensor], decay: float) -> list[Json]:
    """Matrices decay; biases and gains do not."""
    return [
        {"params": [each for each in parameters if each.dim() > 1], "weight_decay": decay},
        {"params": [each for each in parameters if each.dim() == 1], "weight_decay": 0.0},
    ]


class Trainer:
    """`dtype` is that of the products; the weights stay f32."""

    def __init__(self, recipe: Json, tokens: int, dtype: str, device: str = "cpu") -> None:
        settings = recipe["optimizer"]
        if settings["algorithm"] not in ("adam", "adamw") or recipe["model"]["predict"] != "every":
            raise ValueError("this peer trains with Adam or AdamW, at every position")
        self.model = CharLm(recipe["model"], tokens).to(device)
        self.parameters = list(self.model.parameters())
        self.clip_norm = settings["clip_norm"]
        self.gradient_norm: Tensor | None = None
        self.autocast = torch.autocast(device, DTYPES[dtype] if dtype != "f32" else None, dtype != "f32", False)
        self.optimizer = (torch.optim.AdamW if settings["algorithm"] == "adamw" else torch.optim.Adam)(
            decay_groups(self.parameters, settings["weight_decay"] + settings["l2"]),
            lr=recipe["train"]["learning_rate"],
            betas=(settings["momentum"], settings["square_decay"]),
            eps=settings["epsilon"],
            fused=True,
            capturable=device == "cuda",
        )

    def loss(self, window: Tensor, states: States) -> tuple[Tensor, States]:
        """`window` is `[steps + 1, rows]`: each token but the first is a target."""
        with self.autocast:
            logits, states = self.model(window[:-1], states)
            return functional.cross_entropy(logits.flatten(0, 1), window[1:].flatten()), states

    def step(self, window: Tensor, states: States) -> tuple[Tensor, States]:
        self.optimizer.zero_grad()
        loss, states = self.loss(window, states)
        loss.backward()
        if self.clip_norm:
            self.gradient_norm = nn.utils.clip_grad_norm_(self.parameters, self.clip_norm, foreach=True)
        self.optimizer.step()
        return loss.detach(), states

    def evaluate(self, ids: Tensor) -> float:
        streams = ids[: len(ids) // EVALUATION_ROWS * EVALUATION_ROWS].view(EVALUATION_ROWS, -1).T.contiguous()
        self.model.eval()
        with torch.no_grad():
            loss = self.loss(streams, self.model.zero_states(EVALUATION_ROWS))[0]
        self.model.train()
        return float(loss)


def windows(ids: Tensor, steps: int, rows: int, count: int) -> Iterator[Tensor]:
    """Streams evenly spaced on a ring of the text, turned by a random offset."""
    starts = torch.randint(len(ids), ()) + torch.arange(rows) * len(ids) // rows
    streams = ids[(torch.arange(count * steps + 1)[:, None] + starts) % len(ids)]
    return (streams[index * steps : (index + 1) * steps + 1] for index in range(count))


def rate_share(schedule: Json, step: int, steps: int) -> float:
    warmup: int = min(schedule["warmup_steps"], steps // 5)
    if step < warmup:
        return (step + 1) / warmup
    floor: float = {"cosine": schedule["floor"], "constant": 1.0}[schedule["decay"]]
    return floor + (1 - floor) * (1 + math.cos(math.pi * (step - warmup) / max(steps - warmup, 1))) / 2


def train(recipe: Json, data: str, steps: int, dtype: str, threads: int) -> Json:
    """A whole run that stops after `steps`, timed from reading the text to scoring its test part."""
    torch.set_num_threads(threads)
    start = time.perf_counter()
    characters, ids = torch.tensor([*map(ord, Path(data).read_text("utf-8-sig"))]).unique(return_inverse=True)
    held_out = [math.ceil(len(ids) * recipe["data"][key]) for key in ("valid_fraction", "test_fraction")]
    training, valid, test = ids.split([len(ids) - sum(held_out), *held_out])
    context, rows = recipe["model"]["context"], recipe["train"]["batch_size"]
    per_epoch = math.ceil(len(training) / context / rows)
    planned = min(recipe["train"]["epochs"] * per_epoch, recipe["train"]["max_steps"] or sys.maxsize)

    trainer = Trainer(recipe, len(characters), dtype)
    rates = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda at: rate_share(recipe["schedule"], at, planned))
    best_loss, best_weights = math.inf, trainer.model.state_dict()
    for done in range(0, steps, per_epoch):
        states = trainer.model.zero_states(rows)
        for window in windows(training, context, rows, min(per_epoch, steps - done)):
            states = trainer.step(window, states)[1]
            rates.step()
        if (loss := trainer.evaluate(valid)) < best_loss:
            best_loss, best_weights = loss, copy.deepcopy(trainer.model.state_dict())
    trainer.model.load_state_dict(best_weights)
    return {"test_loss": trainer.evaluate(test), "seconds": time.perf_counter() - start}


def step(
    recipe: Json, tokens: int, dtype: str, seconds: float, threads: int = 1, device: str = "cpu", graph: bool = False
) -> Json:
    """One training step on a batch that is already on the device, without a loss scale."""
    torch.set_num_threads(threads)
    trainer, rows = Trainer(recipe, tokens, dtype, device), recipe["train"]["batch_size"]
    window = torch.randint(tokens, (recipe["model"]["context"] + 1, rows), device=device)
    states = trainer.model.zero_states(rows)
    return measure(lambda: trainer.step(window, states), seconds, device, graph=graph)


def large_step(recipe: Json, tokens: int, dtype: str, threads: int) -> Json:
    """The faster of two steps that take seconds, and how far they raise the resident memory of a fresh process."""
    torch.set_num_threads(threads)
    trainer, rows = Trainer(recipe, tokens, dtype), recipe["train"]["batch_size"]
    window = torch.randint(tokens, (recipe["model"]["context"] + 1, rows))
    trainer.step(window[:, :2], trainer.model.zero_states(2))
    at_rest, times = status_bytes("VmRSS"), []
    for _ in range(2):
        start = time.perf_counter()
        trainer.step(window, trainer.model.zero_states(rows))
        times.append(time.perf_counter() - start)
    return {"median_ms": 1e3 * min(times), "bytes": status_bytes("VmHWM") - at_rest}
