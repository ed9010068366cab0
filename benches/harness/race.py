"""Timing several contenders in turns, so that a noisy spell hits them all."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

from .processes import Json, MeasurementError, Peer, Refrain
from .shapes import Shape

MOST_FAILURES = 3
Contender = Callable[[], Json]
"""Takes one measurement, with at least `median_ms`."""


def fastest(results: Sequence[Json]) -> Json:
    return min(results, key=lambda result: float(result["median_ms"]))


def race(rounds: int, *contenders: Contender) -> list[Json]:
    """The best round of each contender: noise only ever adds time."""
    by_round = [[contender() for contender in contenders] for _ in range(rounds)]
    return [fastest(results) for results in zip(*by_round, strict=True)]


def best_form(forms: Sequence[Json], measure: Callable[[Json], Json]) -> Contender:
    """A contender that tries all its forms in the first round, then those that were close to the best."""
    remaining, failed = list(forms), []

    def contender() -> Json:
        results = []
        for form in remaining:
            try:
                results.append(measure(form) | {"form": form})
            except MeasurementError as error:
                print(f"  left out {form}: {error}", file=sys.stderr)
                failed.append(form)
        if not results:
            raise MeasurementError("no form of the peer ran")
        best = fastest(results)
        remaining[:] = [result["form"] for result in results if result["median_ms"] < 1.25 * best["median_ms"]]
        return best | {"failed_forms": len(failed)}

    return contender


@dataclass(frozen=True)
class Duel:
    """One shape on both sides."""

    ours: Json
    theirs: Json

    @property
    def speedup(self) -> float:
        return float(self.theirs["median_ms"] / self.ours["median_ms"])

    def __str__(self) -> str:
        ours, theirs = self.ours, self.theirs
        form = " ".join(f"{key}={value}" for key, value in theirs["form"].items())
        if theirs["failed_forms"]:
            form += f"; {theirs['failed_forms']} of its other forms failed"
        kernel = ours.get("kernel", "refrain")
        return f"{ours['median_ms']:.4g} ms ({kernel}) against {theirs['median_ms']:.4g} ms ({form})"


@dataclass(frozen=True)
class Arena:
    """How both sides are run."""

    refrain: Refrain
    peer: Peer
    flags: tuple[str, ...]
    """The device flags of refrain."""
    seconds: float
    rounds: int
    tiny: bool
    failures: Counter[str] = field(default_factory=Counter)
    """By form of the peer, in a row. Each costs a restart of its process, so a form is given up after a few."""

    def sized(self, shape: Shape) -> Shape:
        return shape.shrunk() if self.tiny else shape

    def command(self, shape: Shape, *flags: str) -> list[str]:
        return ["bench", "rnn", *self.sized(shape).flags(), *self.flags, *flags]

    def ours(self, shape: Shape, *flags: str) -> Json:
        return self.refrain.json(*self.command(shape, *flags, f"--seconds={self.seconds}"))

    def duel(self, shape: Shape, flags: Sequence[str], forms: Sequence[Json]) -> Duel:
        """Each of `forms` holds the arguments of a function of the peer, and its name under `peer`."""
        latest: Json = {}

        def ours() -> Json:
            latest.update(self.ours(shape, *flags))
            return dict(latest)

        def theirs(form: Json) -> Json:
            return self.measure(form, shape=asdict(self.sized(shape)), lengths=latest.get("lengths"))

        return Duel(*race(self.rounds, ours, best_form(forms, theirs)))

    def measure(self, form: Json, **arguments: object) -> Json:
        options = {key: value for key, value in form.items() if key != "peer"}
        if self.failures[str(form)] == MOST_FAILURES:
            raise MeasurementError("it keeps failing")
        self.failures[str(form)] += 1
        result = self.peer.call(form["peer"], seconds=self.seconds, **options, **arguments)
        del self.failures[str(form)]
        return result
