"""Which plain attributes has training changed? The inventory holds a digest of each from the start, and compares.

It only reads. `resume/put_back.py` is the other half, which gives the changes to a resumed run.
"""

import contextlib
import enum
import pathlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_devguard.state.clocks import clock_of
from lightning_devguard.state.digests import ITERATOR, digest
from lightning_devguard.state.objects import SCALARS
from lightning_devguard.state.plain_values import Encoded, Encoder, NotPlainError
from lightning_devguard.state.rng import is_generator
from lightning_devguard.state.weight_copies import Weights

BUDGET_BYTES = 16 * 2**20
ABSENT = "<absent>"
# An object with a `state_dict` has this one attribute.
STATE_DICT = "state_dict()"
REMOVED: Encoded = ("removed", None)
# No file can hold the place of an iterator, so one always counts as changed.
USED_ITERATOR = "<used iterator>"
_LONGEST_LABEL = 32
_LONGEST_RECORD = 3
_EMPTY = (ABSENT, *map(digest, (None, [], {})))
_MOST_SLOTS = 2**20
_PLAIN = (int, float, str, list, tuple, set, dict, deque, torch.Tensor, np.ndarray, np.generic)

# The path of an object, and the name of one of its attributes.
Key = tuple[str, str]


class Owner(NamedTuple):
    """An object, and the present values of those of its attributes that may be training state."""

    node: Any
    values: Mapping[str, Any]


# Each object by its path, with the digest of each of its attributes.
Reading = dict[str, tuple[Owner, dict[str, str]]]


class Watch(NamedTuple):
    """The values before a block, and once it has ended, the attributes that it changed."""

    before: Reading
    changed: set[Key]


@dataclass(frozen=True)
class Change:
    """One attribute that training has changed. Checkpoints store these fields under their names.

    Attributes:
        given: The digests of the value as the code gave it. The last is from the start of training. An earlier one is
            from before the sanity check or a dataloader hook, if one of those changed it.
        saved: The digest of the value as training left it.
        value: That value. None if it is too large or not plain data, or may hold validation samples.
        in_place: Whether training edited the value rather than assigned another.
        by_validation: Whether a validation left this value.
        is_cache: Whether the data keeps loaded samples or an open file in it, which it can get again.
        made_from: If the data began without this value, the digests of the settings that it may have been made from.
    """

    owner: str
    name: str
    given: list[str]
    saved: str
    value: Encoded | None
    in_place: bool = False
    by_validation: bool = False
    is_cache: bool = False
    made_from: dict[str, str] = field(default_factory=dict)

    @property
    def key(self) -> Key:
        return self.owner, self.name

    @property
    def path(self) -> str:
        """In the names that the user types. Lightning and torchdata keep these two behind properties."""
        return f"{self.owner}.{self.name}".replace("._hparams", ".hparams").replace(".__dataset", ".dataset")


class _Start(NamedTuple):
    """What a digest does not say about a value at the start."""

    identity: int = 0
    length: int = 0
    filled: int = 0


def weights_of(owners: Mapping[str, Owner]) -> Weights:
    return Weights([owner.node for owner in owners.values() if STATE_DICT not in owner.values])


def _class_default(node: Any, name: str) -> str:
    defaults = (vars(cls)[name] for cls in type(node).__mro__ if name in vars(cls))
    return next(map(digest, defaults), ABSENT)


def present_digest(owner: Owner, name: str) -> str:
    """An attribute that the object lacks has the value of the class variable, if there is one."""
    return digest(owner.values[name]) if name in owner.values else _class_default(owner.node, name)


def _is_number(value: Any) -> bool:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.ndim == 0
    return value is None or isinstance(value, (int, float, np.generic, enum.Enum))


def _is_record(value: Any) -> bool:
    """One entry of a history, such as a step with its scores."""
    if isinstance(value, dict):
        return all(map(_is_number, value.values()))
    return _is_number(value) or (
        isinstance(value, tuple) and len(value) <= _LONGEST_RECORD and all(map(_is_number, value))
    )


def _is_history(value: Any) -> bool:
    return isinstance(value, (list, tuple, set, frozenset, deque)) and all(map(_is_record, value))


def _is_summary(value: Any) -> bool:
    """Whether `value` is a number, a short label or a history of numbers. Arrays and texts may be samples."""
    if isinstance(value, (str, pathlib.Path)):
        return isinstance(value, pathlib.Path) or len(value) <= _LONGEST_LABEL
    if isinstance(value, dict):
        return all(_is_record(item) or _is_history(item) for item in value.values())
    return _is_number(value) or _is_history(value) or clock_of(value) is not None


def _vector_length(value: Any) -> int:
    is_vector = type(value) in (torch.Tensor, np.ndarray) and value.ndim == 1
    return len(value) if is_vector else 0


def _filled(value: Any) -> int:
    """How many entries a table has. It is 0 for any other value."""
    if type(value) is list and len(value) <= _MOST_SLOTS:
        return sum(item is not None for item in value)
    return len(value) if isinstance(value, dict) else 0


def _is_filled_with_samples(value: Any, start: _Start) -> bool:
    """Whether this is a dict, or a list of empty slots, that has gained entries other than numbers."""
    has_slots = isinstance(value, dict) or (type(value) is list and start.length == len(value))
    return has_slots and _filled(value) > start.filled and not _is_summary(value)


def _is_opened_lazily(value: Any, start: str) -> bool:
    """Whether this is an object, such as a file or a database, that was not there at the start."""
    if start not in (ABSENT, "None") or value is None or isinstance(value, _PLAIN):
        return False
    return not (callable(value) or is_generator(value) or digest(value) == ITERATOR)


def _encoded(value: Any, encoder: Encoder) -> Encoded | None:
    with contextlib.suppress(NotPlainError):
        return encoder.encode(value)
    return None


def _settings(owner: Owner) -> dict[str, str]:
    """The digests of an object's numbers and labels. Paths are left out, since data may be moved."""
    scalars = {name: value for name, value in owner.values.items() if type(value) in SCALARS}
    return {name: digest(value) for name, value in scalars.items() if not (isinstance(value, str) and "/" in value)}


class Inventory:
    """Follows the attributes of the objects that `owners` gives by path. Only those `of_data` can be caches."""

    def __init__(self, owners: Callable[[], dict[str, Owner]], *, of_data: bool = False) -> None:
        self.owners = owners
        self._of_data = of_data
        self._start: dict[str, dict[str, str]] = {}
        self._start_facts: dict[Key, _Start] = {}
        self._owner_ids: dict[str, int] = {}
        self._before_start: dict[Key, str] = {}
        self._inherited: dict[Key, list[str]] = {}
        self._after_fetches: dict[str, dict[str, str]] = {}
        self._set_by_hooks: set[Key] = set()
        self._left_out: set[tuple[int, str]] = set()
        self._left_by_validation: dict[Key, tuple[str, int]] = {}  # the digest and the id of each value

    @property
    def has_started(self) -> bool:
        return bool(self._start)

    def note_start(self) -> None:
        """Take the values of each object that is new. A dataloader hook may give new objects under the old paths."""
        for path, owner in self.owners().items():
            if self._owner_ids.get(path) == id(owner.node):
                continue
            if path in self._owner_ids:
                self._inherited = {key: given for key, given in self._inherited.items() if key[0] != path}
            self._owner_ids[path] = id(owner.node)
            self._start[path] = {name: digest(value) for name, value in owner.values.items()}
            for name, value in owner.values.items():
                if type(value) not in SCALARS:
                    self._start_facts[path, name] = self._facts(value)

    def _facts(self, value: Any) -> _Start:
        if self._of_data and isinstance(value, (list, dict)):
            return _Start(id(value), len(value), _filled(value))
        return _Start(id(value), _vector_length(value))

    def inherit(self, change: Change) -> None:
        """Go on from an earlier run's change, so that the next checkpoint still compares with the first start."""
        self._inherited[change.key] = change.given
        if change.by_validation:
            self._left_by_validation[change.key] = (change.saved, 0)

    def note_fetching(self, *, has_ended: bool) -> None:
        """What changes between two epochs' batches is a hook's work, such as new pseudo-labels, and not a cache."""
        self._after_fetches = {path: digests for path, (_, digests) in self.read().items()} if has_ended else {}

    def leave_out(self, node: Any, name: str) -> None:
        """Never count this attribute as changed."""
        self._left_out.add((id(node), name))

    def read(self) -> Reading:
        return {path: (owner, _digests(owner)) for path, owner in self.owners().items()}

    @contextlib.contextmanager
    def watching(self, *, is_validation: bool) -> Iterator[Watch]:
        """Count what the block changes as training's work, also if training has not started yet."""
        watch = Watch(self.read(), set())
        yield watch
        for path, (owner, digests) in self.read().items():
            before = watch.before[path][1] if path in watch.before else digests
            if digests == before:
                continue
            for name, text in digests.items() - before.items():
                watch.changed.add((path, name))
                if is_validation:
                    self._left_by_validation[path, name] = (text, id(owner.values[name]))
                if not self.has_started:
                    self._before_start.setdefault((path, name), before.get(name) or _class_default(owner.node, name))

    def changes(self, reading: Reading | None = None) -> list[Change]:
        """`reading` is one of the present values, if the caller has it already."""
        encoder = Encoder(BUDGET_BYTES)
        found: list[Change] = []
        earlier = defaultdict(set)
        for path, name in (*self._inherited, *self._before_start):
            earlier[path].add(name)
        reading = reading or self.read()
        weights = weights_of({path: owner for path, (owner, _) in reading.items()})
        for path, (owner, digests) in reading.items():
            for name in sorted(self._differing(path, digests).union(earlier.get(path, ()))):
                if change := self._change(path, owner, name, encoder, weights):
                    found.append(change)
        return found

    def _differing(self, path: str, digests: dict[str, str]) -> set[str]:
        """The names of an object's attributes that are not as at the start."""
        start = self._start.get(path)
        if start is None or (digests == start and ITERATOR not in digests.values()):
            return set()
        iterators = {name for name, text in digests.items() if text == ITERATOR}
        return iterators | {name for name, _ in digests.items() ^ start.items()}

    def _given(self, path: str, owner: Owner, name: str) -> list[str]:
        key = path, name
        if key in self._inherited:
            return self._inherited[key]
        if path not in self._start:
            return [self._before_start[key]]
        start = self._start[path].get(name) or _class_default(owner.node, name)
        return [self._before_start[key], start] if key in self._before_start else [start]

    def _change(self, path: str, owner: Owner, name: str, encoder: Encoder, weights: Weights) -> Change | None:
        given = self._given(path, owner, name)
        saved = present_digest(owner, name).replace(ITERATOR, USED_ITERATOR)
        if set(given) == {saved} or (id(owner.node), name) in self._left_out:
            return None
        if name not in owner.values:
            return Change(path, name, given, saved, REMOVED)
        value = owner.values[name]
        start = self._start_facts.get((path, name), _Start())
        by_validation = name != STATE_DICT and self._is_left_by_validation((path, name), saved, value)
        change = Change(path, name, given, saved, None, start.identity == id(value), by_validation)
        if self._of_data:
            return self._with_data_value(change, owner, start, encoder)
        # A vector that has kept its length, such as the weights of the classes, is no sample either.
        is_safe = not by_validation or _is_summary(value) or 0 < start.length == _vector_length(value)
        # A copy in place of a view of the weights would no longer follow them.
        return (
            replace(change, value=_encoded(value, encoder)) if is_safe and not weights.are_viewed_by(value) else change
        )

    def _with_data_value(self, change: Change, owner: Owner, start: _Start, encoder: Encoder) -> Change:
        value = owner.values[change.name]
        if self._after_fetches.get(change.owner, {}).get(change.name, change.saved) != change.saved:
            self._set_by_hooks.add(change.key)
        if change.key not in self._set_by_hooks and (change.by_validation or _is_filled_with_samples(value, start)):
            return replace(change, is_cache=True)
        encoded = _encoded(value, encoder)
        if encoded is None:
            return replace(change, is_cache=_is_opened_lazily(value, change.given[0]))
        if change.given[0] not in _EMPTY:
            return replace(change, value=encoded)
        at_start = self._start.get(change.owner, {})
        settings = {name: text for name, text in _settings(owner).items() if at_start.get(name) == text}
        return replace(change, value=encoded, made_from=settings)

    def _is_left_by_validation(self, key: Key, present: str, value: Any) -> bool:
        """Training may have assigned another value since. What it has only added to still holds the validation's."""
        left, left_id = self._left_by_validation.get(key, (None, None))
        return left == present or (left_id == id(value) and isinstance(value, (list, dict, deque, set)))


def _digests(owner: Owner) -> dict[str, str]:
    return dict(zip(owner.values, map(digest, owner.values.values()), strict=True))
