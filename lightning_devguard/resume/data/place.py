"""The place of one process in its training data. Checkpoints store these records under their field names."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lightning_devguard.resume.data.checksum import Checksum
from lightning_devguard.state.inventory import Change
from lightning_devguard.state.rng import States


@dataclass(frozen=True)
class Snapshot:
    """The generators' states and the changed attributes at one moment."""

    generators: States = field(default_factory=dict)
    attributes: list[Change] = field(default_factory=list)

    @classmethod
    def of(cls, data: dict[str, Any]) -> "Snapshot":
        return cls(data["generators"], [Change(**change) for change in data["attributes"]])


@dataclass(frozen=True)
class Mark:
    """What one fetch started from and what it gave, so that a resume can repeat it and tell whether it did.

    Attributes:
        fetch: How many fetches came before it.
        loader_states: Those of the loaders, if each has a state and one of them needs it.
        checksums: Of each loader's batch. Empty until the fetch has happened.
    """

    fetch: int
    generators: States
    loader_states: list[Any] | None = None
    checksums: list[Checksum] = field(default_factory=list)


@dataclass(frozen=True)
class Share:
    """The settings of a DistributedSampler."""

    replicas: int
    rank: int
    seed: int
    shuffle: bool
    drop_last: bool


@dataclass(frozen=True)
class LoaderFacts:
    """How a loader formed its batches in one pass.

    Attributes:
        length: Of the dataset.
        reused_workers: Whether the pass had the persistent workers of an earlier one.
        order: Of the samples before they are shared among processes. "other" is any sampler but torch's first two.
        share: None without a DistributedSampler.
        left_out: If the pass finishes an epoch of other processes, the packed set of the samples that those had used.
        used: The packed set of the samples that the pass has used. Only files of release 0.1 have it.
    """

    length: int | None
    batch_size: int | None
    workers: int
    reused_workers: bool
    drop_last: bool = False
    order: Literal["sequential", "random", "other"] = "other"
    share: Share | None = None
    left_out: bytes | None = None
    used: bytes | None = None

    @classmethod
    def of(cls, data: dict[str, Any]) -> "LoaderFacts":
        return replace(cls(**data), share=data["share"] and Share(**data["share"]))


@dataclass(frozen=True)
class DataPlace:
    """Inside an epoch.

    Attributes:
        made: From just before the iterators were made.
        after_hooks: The attributes after the epoch's start hooks, if the iterators were made ahead of those.
        fetches: How many the iterators have served. That includes one that is waiting.
        waiting: The checksums of the fetch that Lightning has made ahead of training, if there is one.
        used_up: Which loaders have ended once, and now cycle.
        generators: Their states at the save.
        has_every_draw: Whether each fetch that drew from a shared generator has a mark, as in files of release 0.1.
    """

    loaders: list[LoaderFacts]
    made: Snapshot
    after_hooks: list[Change] | None = None
    marks: list[Mark] = field(default_factory=list)
    fetches: int = 0
    waiting: list[Checksum] | None = None
    used_up: list[bool] = field(default_factory=list)
    generators: States = field(default_factory=dict)
    has_every_draw: bool = False

    @property
    def trained(self) -> int:
        return self.fetches - (self.waiting is not None)

    @classmethod
    def of(cls, data: dict[str, Any]) -> "DataPlace":
        hooks = data["after_hooks"]
        return cls(
            loaders=[LoaderFacts.of(facts) for facts in data["loaders"]],
            made=Snapshot.of(data["made"]),
            after_hooks=None if hooks is None else [Change(**change) for change in hooks],
            marks=[Mark(**mark) for mark in data["marks"]],
            fetches=data["fetches"],
            waiting=data["waiting"],
            used_up=data["used_up"],
            generators=data["generators"],
        )
