"""The random numbers that a dataloader draws in the training process, recorded so that a resume can draw them again."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from lightning_devguard.resume.rng_state import change_marker, set_state_from_text, state_as_text

States = dict[str, str]
# A state takes up to 10 KB in a checkpoint. A pass keeps its first ones, which shuffle, and its latest.
_FIRST_KEPT, _MOST_KEPT = 16, 1_000


class Generators:
    """The generators that one loader can draw from, by name. A state is read again only once it has changed."""

    def __init__(self, generators: Mapping[str, Any]) -> None:
        self._generators = generators
        self._markers = {name: change_marker(generator) for name, generator in generators.items()}
        self._read: dict[str, tuple[Any, str]] = {}

    def are(self, generators: Mapping[str, Any]) -> bool:
        return self._generators == generators

    def marks(self) -> dict[str, Any]:
        """For each generator, a value that changes with every draw."""
        return {name: marker() for name, marker in self._markers.items()}

    def state(self, name: str, mark: Any) -> str:
        if name not in self._read or self._read[name][0] != mark:
            self._read[name] = mark, state_as_text(self._generators[name])
        return self._read[name][1]

    def states(self) -> States:
        return {name: self.state(name, mark) for name, mark in self.marks().items()}

    def restore(self, states: States) -> None:
        for name in states.keys() & self._generators.keys():
            set_state_from_text(self._generators[name], states[name])


class DrawLog:
    """For each numbered call, the states of the generators that it drew from.

    The model may draw from the same generators between two calls. Only then is a state kept: otherwise it follows from
    the call before. A call whose number is in `entries` already is a replay, and starts from those states.
    """

    def __init__(self, generators: Generators, entries: Mapping[int, States]) -> None:
        self.entries = dict(entries)
        self._generators = generators
        self._after: dict[str, Any] = {}
        self._disturbed: States = {}  # the generators that others have drawn from since a call last did

    def call(self, number: int, function: Callable[[], Any]) -> Any:
        generators = self._generators
        if number in self.entries:
            generators.restore(self.entries[number])
        before = generators.marks()
        for name, mark in before.items():
            if mark != self._after.get(name):
                self._disturbed[name] = generators.state(name, mark)
        try:
            return function()
        finally:
            after = self._after = generators.marks()
            if drawn := [name for name in self._disturbed if after[name] != before[name]]:
                self._keep(number, {name: self._disturbed.pop(name) for name in drawn})

    def _keep(self, number: int, states: States) -> None:
        self.entries[number] = self.entries.get(number, {}) | states
        if len(self.entries) > _MOST_KEPT:
            del self.entries[next(itertools.islice(self.entries, _FIRST_KEPT, None))]
