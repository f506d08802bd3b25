"""What one process adds to a checkpoint for a resume. Checkpoints store these records under their field names."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_devguard.resume.data.place import DataPlace, Snapshot
from lightning_devguard.state.inventory import Change


@dataclass(frozen=True)
class LoaderHistory:
    """How the loaders of a fit came to be. The dicts go by the name of the hook, such as "train_dataloader".

    Attributes:
        workers: Whether each loader has persistent workers running. A hook that was never called is absent.
        reload_epochs: The epoch from which the next reload counts.
        requests: From just before the hook's latest call, with only those generators that the call drew from.
        sampler_seed: Of the DistributedSampler that Lightning injected, if it did.
        states: Of the stateful training loaders, once the epoch has no batch left.
    """

    workers: dict[str, list[bool]]
    reload_epochs: dict[str, float]
    requests: dict[str, Snapshot] = field(default_factory=dict)
    sampler_seed: int | None = None
    states: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, data: dict[str, Any]) -> "LoaderHistory":
        requests = {hook: Snapshot.of(one) for hook, one in data["requests"].items()}
        return dataclasses.replace(cls(**data), requests=requests)


@dataclass(frozen=True)
class ProcessState:
    """The state at the point where a resume goes on.

    Attributes:
        parts: The data of each of `PARTS`, by its name.
        attributes: Those that training has changed in the module tree, the callbacks and the DataModule.
        data_attributes: Those that it has changed in the training loaders.
        place: None at an epoch's end, and once the epoch has no batch left.
        validation_pending: Whether the validation after the last batch is still to be run.
        changed_at_stop: The weights that end hooks changed when the epoch was cut short.
    """

    parts: dict[str, Any]
    loaders: LoaderHistory
    attributes: list[Change] = field(default_factory=list)
    data_attributes: list[Change] = field(default_factory=list)
    inside_epoch: bool = False
    place: DataPlace | None = None
    validation_pending: bool = False
    changed_at_stop: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return _stored(self)

    @classmethod
    def of(cls, data: dict[str, Any]) -> "ProcessState":
        return cls(
            parts=data["parts"],
            loaders=LoaderHistory.of(data["loaders"]),
            attributes=[Change(**change) for change in data["attributes"]],
            data_attributes=[Change(**change) for change in data["data_attributes"]],
            inside_epoch=data["inside_epoch"],
            place=data["place"] and DataPlace.of(data["place"]),
            validation_pending=data["validation_pending"],
            changed_at_stop=data["changed_at_stop"],
        )


_RECORDS = "lightning_devguard."


def _stored(value: Any) -> Any:
    """Records as dicts, and tensors on the CPU. `dataclasses.asdict` would copy every tensor once more."""
    cls = type(value)
    if cls is dict:
        return {key: _stored(item) for key, item in value.items()}
    if cls in (list, tuple):
        return cls(map(_stored, value))
    if isinstance(value, Tensor):
        return value.cpu()
    is_record = dataclasses.is_dataclass(cls) and cls.__module__.startswith(_RECORDS)
    return _stored(vars(value)) if is_record else value
