"""Read the resume state of files that release 0.1 wrote. `tests/data/formats` has samples.

Those files do not say what an attribute was at the start, so whatever they hold is put back.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_devguard.compat.loops import TRAIN, VAL, Position
from lightning_devguard.resume.data.place import DataPlace, LoaderFacts, Mark, Snapshot
from lightning_devguard.resume.owners import REQUIRES_GRAD
from lightning_devguard.resume.parts import GENERATORS
from lightning_devguard.resume.process_state import LoaderHistory, ProcessState
from lightning_devguard.state.inventory import Change
from lightning_devguard.state.modules import join, plain_name
from lightning_devguard.state.rng import States

_UNKNOWN = "<unknown>"


def _scalar_change(owner: str, name: str, value: Any) -> Change:
    return Change(owner, name, [], repr(value), ("json", json.dumps(value)))


def _flag_change(path: str, value: bool) -> Change:
    """`path` is like "head.weight.requires_grad" or "head.training"."""
    owner, _, name = plain_name(path).rpartition(".")
    if name == "requires_grad":
        owner, _, parameter = owner.rpartition(".")
        name = parameter + REQUIRES_GRAD
    return _scalar_change(join("model", owner), name, value)


def _snapshot(states: Mapping[str, Any]) -> Snapshot:
    """A sampler's or a dataset's `seed` and `epoch` stood among the generators."""
    counters = {path: value for path, value in states.items() if type(value) is int}
    generators = {name: state for name, state in states.items() if name not in counters}
    changes = [_scalar_change(*path.rsplit(".", 1), value) for path, value in counters.items()]  # type: ignore[call-arg]
    return Snapshot(generators, changes)


def _from_texts(texts: Mapping[str, str], root: str = "") -> States:
    """A torch generator's state is hexadecimal text, and any other is JSON. Paths began with "loader"."""
    states = {}
    for name, text in texts.items():
        is_torchs = name.split(" ")[-2:-1] == ["torch"]
        path = root + name.removeprefix("loader") if root and name.startswith("loader") else name
        states[path] = text if is_torchs else json.loads(text)
    return states


def _marks(saved: Mapping[str, Any], root: str, fetches: int, *, is_alone: bool) -> list[Mark]:
    """Of one loader's pass. A loader that cycles has started its pass later than the others."""
    first = fetches - saved["batches"] if not saved["finished"] else 0
    # Workers were sent their indices ahead of the fetches, so the numbers of their draws are not those of fetches.
    draws = {} if saved["workers"] else dict(saved["draws"])
    if first > 0:
        draws[0] = saved["start"]
    marks = [Mark(first + number, _snapshot(_from_texts(texts, root)).generators) for number, texts in draws.items()]
    if saved["snapshot"]:
        number, state, texts = saved["snapshot"]
        states = [state] if is_alone and state is not None else None
        marks.append(Mark(first + number, _snapshot(_from_texts(texts, root)).generators, states))
    return marks


def _start_states(passes: Sequence[Mapping[str, Any]]) -> States:
    """The first loader's pass has the global generators as they were before any iterator was made."""
    states: States = {}
    for index, saved in enumerate(passes):
        states = _from_texts(saved["start"], f"{TRAIN}[{index}]") | states
    return states


def _merged_marks(passes: Sequence[Mapping[str, Any]], fetches: int) -> list[Mark]:
    """Each loader had marks of its own, and only the last fetch had checksums."""
    marks = {fetches - 1: Mark(fetches - 1, {})}
    for index, saved in enumerate(passes):
        for mark in _marks(saved, f"{TRAIN}[{index}]", fetches, is_alone=len(passes) == 1):
            earlier = marks.get(mark.fetch, mark)
            marks[mark.fetch] = dataclasses.replace(mark, generators=mark.generators | earlier.generators)
    if any(checksums := list(map(_last_checksum, passes))):
        marks[fetches - 1] = dataclasses.replace(marks[fetches - 1], checksums=checksums)
    return [marks[number] for number in sorted(marks)]


def _place(data: Mapping[str, Any], hook_changes: Sequence[Change], generators: States) -> DataPlace:
    counts = data["counts"]
    passes = data["passes"]
    fetches = max(saved["batches"] for saved in passes) if passes[0]["left_out"] else counts["batches"]
    made = _snapshot(_start_states(passes))
    is_before_hooks = passes[0]["before_hooks"]
    with_hooks = [*made.attributes, *hook_changes]
    return DataPlace(
        loaders=[_facts(saved) for saved in passes],
        made=made if is_before_hooks else Snapshot(made.generators, with_hooks),
        after_hooks=with_hooks if is_before_hooks else None,
        marks=_merged_marks(passes, fetches),
        fetches=fetches,
        waiting=list(map(_last_checksum, passes)) if counts["prefetched"] else None,
        used_up=counts["used_up"],
        generators=generators,
        has_every_draw=not any(saved["workers"] for saved in passes),
    )


def _last_checksum(saved: Mapping[str, Any]) -> list[int]:
    return [] if saved["batch_checksum"] is None or saved["finished"] else [saved["batch_checksum"]]


def _facts(saved: Mapping[str, Any]) -> LoaderFacts:
    names = ("length", "batch_size", "workers", "reused_workers", "left_out", "used")
    return LoaderFacts(**{name: saved[name] for name in names})


def _loader_history(resume: Mapping[str, Any], rank: int, position: Position | None) -> LoaderHistory:
    process = resume["processes"][rank]
    draws = resume["loader_draws"][rank] if "loader_draws" in resume else {}
    states_of_rank_zero = position.loader_states if position else []
    return LoaderHistory(
        workers=process["workers"],
        reload_epochs=dict(zip((TRAIN, VAL), process["reload_epochs"], strict=True)),
        requests={hook: Snapshot(_from_texts(texts)) for hook, texts in draws.items()},
        sampler_seed=process["streams"].get(f"{VAL}[0].sampler.seed"),
        states=resume["loader_states"][rank] if "loader_states" in resume else states_of_rank_zero,
    )


def _in_data(changes: Sequence[Change]) -> list[Change]:
    return [change for change in changes if change.owner.startswith(TRAIN)]


def _process_state(
    resume: Mapping[str, Any], rank: int, flags: list[Change], position: Position | None
) -> ProcessState:
    process = resume["processes"][rank]
    epoch = resume["epoch"][rank] if "epoch" in resume else {}
    final = _snapshot(process["streams"])
    attributes = epoch.get("attributes", ())
    by_hooks = [Change(owner, name, [], _UNKNOWN, value, in_place) for owner, name, in_place, _, value in attributes]
    parts = {"latest_metrics": process["metrics"], GENERATORS: final.generators}
    parts["gradients"] = epoch.get("gradients", [])
    return ProcessState(
        parts=parts | epoch.get("metrics", {}),
        loaders=_loader_history(resume, rank, position),
        attributes=[*flags, *(change for change in by_hooks if not change.owner.startswith(TRAIN))],
        data_attributes=_in_data([*final.attributes, *by_hooks]),
        inside_epoch=bool(epoch),
        place=_place(epoch["data"], _in_data(by_hooks), final.generators) if epoch.get("data") else None,
        validation_pending=epoch.get("validation_pending", False),
        changed_at_stop=epoch.get("changed_at_stop", []),
    )


def process_states(
    resume: Mapping[str, Any], training: Mapping[str, Any], position: Position | None
) -> list[ProcessState]:
    """`resume` and `training` are those fields of the manifest."""
    flags = [_flag_change(path, value) for path, value in training.get("flags", {}).items()]
    return [_process_state(resume, rank, flags, position) for rank in range(len(resume["processes"]))]
