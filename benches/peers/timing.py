"""Timing a peer by the rules of `refrain bench rnn`."""

import statistics
import time
from collections.abc import Callable

import torch

from harness.processes import Json

MIN_RUNS = 3
WARM_UP_SHARE = 0.2


def measure(step: Callable[[], object], seconds: float, device: str = "cpu", *, graph: bool = False) -> Json:
    """The median time of `step`, with a wait for the device after each run."""
    run = captured(step) if graph else step
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def run_for(budget: float, fewest: int) -> list[float]:
        times: list[float] = []
        began = time.perf_counter()
        while len(times) < fewest or time.perf_counter() - began < budget:
            start = time.perf_counter()
            run()
            wait()
            times.append(time.perf_counter() - start)
        return times

    run()
    run_for(seconds * WARM_UP_SHARE, 1)
    return {"median_ms": 1e3 * statistics.median(run_for(seconds, MIN_RUNS))}


def captured(step: Callable[[], object]) -> Callable[[], object]:
    """`step` as a CUDA graph. Capture needs a few runs first, on a side stream."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    replay: Callable[[], object] = graph.replay
    return replay
