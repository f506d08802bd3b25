"""The place of all training dataloaders inside an epoch: followed in every fit, and restored in a resumed one."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.utils.data import BatchSampler

from lightning_devguard.compat import loaders, loops
from lightning_devguard.compat.patching import ContextFactory
from lightning_devguard.findings import Finding, FindingLog
from lightning_devguard.resume.data import samples
from lightning_devguard.resume.data.passes import SavedPass, carries_state, is_stateful, needs_own_state
from lightning_devguard.resume.data.seek import Seek, repeat_end_of_pass
from lightning_devguard.resume.data.tracked import TrackedLoader

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class DataPosition:
    """Where the loaders of one process stood."""

    counts: loops.FetchCounts
    passes: list[SavedPass]

    def to_dict(self) -> dict[str, Any]:
        return {"counts": vars(self.counts), "passes": list(map(vars, self.passes))}

    @classmethod
    def of(cls, data: dict[str, Any]) -> "DataPosition":
        return cls(loops.FetchCounts(**data["counts"]), [SavedPass(**one) for one in data["passes"]])


class TrainingData:
    """Follows the training loaders of one Trainer call. `before_batches` runs in each epoch, ahead of its batches."""

    def __init__(self, trainer: "Trainer", log: FindingLog, before_batches: Callable[[], None]) -> None:
        self._trainer, self._log, self._before_batches = trainer, log, before_batches
        self._tracked: list[TrackedLoader] = []
        self._hold_back = self._held_back = False
        self._patches = loops.iterate_train_loaders_through(trainer, self._stand_ins, self._start_epoch)

    def hold_back(self) -> None:
        """Leave Lightning's first iterators empty for a coming resume: real ones start workers and use up data."""
        self._hold_back = True

    def position(self) -> DataPosition:
        records = [tracked.current for tracked in self._tracked if tracked.current]
        counts = loops.fetch_counts(self._trainer)
        return DataPosition(counts, [record.save(counts.prefetched) for record in records])

    def restore(
        self, saved: Sequence[DataPosition], position: loops.Position, total: int | None, before_hooks: ContextFactory
    ) -> list[Finding]:
        """Go on from `saved`, which has each saved process's place in an epoch of `total` batches."""
        trainer, findings = self._trainer, list[Finding]()
        own = saved[trainer.global_rank % len(saved)]
        if len(own.passes) != len(self._tracked):
            return [_starts_again("train_dataloader", f"the file has the place of {len(own.passes)} loader(s)")]
        states, left, moved = iter(position.loader_states), [], False
        for index, tracked in enumerate(self._tracked):
            name = "train_dataloader" + f"[{index}]" * (len(self._tracked) > 1)
            state = next(states, None) if is_stateful(tracked.loader) else None
            if change := self._change(tracked.loader, own.passes[index], len(saved)):
                finding, batches = self._take_over(tracked, name, [one.passes[index] for one in saved], change, state)
                findings.append(finding)
                moved = True
            else:
                last, shown = own.passes[index], trainer.is_global_zero
                with self._reading(tracked, last.left_out, self._remaining(tracked, last.left_out)):
                    findings += Seek(tracked, name, last, own.counts.prefetched, shown, before_hooks).run()
                batches = None
            if not (own.counts.used_up and own.counts.used_up[index]):
                left.append(batches)
        counts = own.counts
        if moved:
            loops.set_batches_done(trainer, done := self._batches_done(left, position.batches, total))
            counts = loops.FetchCounts(done + counts.prefetched, counts.used_up, counts.prefetched)
        loops.restart_fetching(trainer, self._tracked, counts)
        self._held_back = False
        return findings

    def release(self) -> None:
        """End `hold_back` without a place to go to, as when the resumed epoch has no batch left."""
        self._held_back = False
        for tracked in self._tracked:
            tracked.prepared = None

    def last_passes(self) -> list[dict[str, Any] | None]:
        """At an epoch's end, the pass of each StatefulDataLoader whose dataset carries its state into the next one."""
        return [
            vars(one.current.save(False))
            if one.current and loaders.is_torchdata(one.loader) and carries_state(one.loader)
            else None
            for one in self._tracked
        ]

    def resume_after_epoch(self, last_passes: Sequence[dict[str, Any] | None]) -> None:
        """Repeat the end of each of `last_passes`. Loading only the final state would leave the next pass empty."""
        for tracked, saved in zip(self._tracked, last_passes, strict=False):
            if saved is not None and carries_state(tracked.loader):
                repeat_end_of_pass(tracked, SavedPass(**saved))
        for tracked in self._tracked:
            tracked.has_run = True

    def close(self) -> None:
        self._patches.close()
        self._tracked = []

    def _stand_ins(self, found: list[Any]) -> list[Any]:
        if list(map(id, found)) != [id(tracked.loader) for tracked in self._tracked]:
            self._tracked = [TrackedLoader(loader, self._trainer, self._log) for loader in found]
        if self._hold_back:
            self._hold_back, self._held_back = False, True
            for tracked in self._tracked:
                tracked.prepared = iter(())
        return list(self._tracked)

    def _start_epoch(self) -> None:
        self._before_batches()
        if self._held_back:  # the resume did not come, or could not restore the place
            self.release()
            loops.restart_fetching(self._trainer, self._tracked, loops.fetch_counts(self._trainer))

    def _change(self, loader: Any, saved: SavedPass, processes: int) -> str:
        """Why `loader` cannot give the batches of the saved pass, if that is so."""
        pairs = {
            "process(es)": (processes, self._trainer.world_size),
            "samples in a batch": (saved.batch_size, samples.batch_size(loader)),
            "samples": (saved.length, samples.dataset_length(loader)),
        }
        return next((f"it had {old} {what} and now has {new}" for what, (old, new) in pairs.items() if old != new), "")

    def _remaining(self, tracked: TrackedLoader, used: bytes | None) -> BatchSampler | None:
        if used is None or needs_own_state(tracked.loader):
            return None
        return samples.remaining_batches(tracked.loader, used, self._trainer.world_size, self._trainer.current_epoch)

    @contextlib.contextmanager
    def _reading(self, tracked: TrackedLoader, used: bytes | None, batches: BatchSampler | None) -> Iterator[None]:
        """Make the pass that starts in the block read `batches`, which are what `used` leaves, if there are such."""
        with contextlib.nullcontext() if batches is None else loaders.next_pass_reads(tracked.loader, batches):
            yield
        if tracked.current and batches is not None:
            tracked.current.left_out = used

    def _take_over(
        self, tracked: TrackedLoader, name: str, saved: list[SavedPass], change: str, state: Any
    ) -> tuple[Finding, int | None]:
        """Start a pass over the samples that the saved processes had not used, and say how many batches it has."""
        sets = [one.used for one in saved] + [one.left_out for one in saved[:1] if one.left_out]
        used = samples.union(sets, samples.dataset_length(tracked.loader))
        batches = self._remaining(tracked, used)
        if batches is None and state is not None and needs_own_state(tracked.loader):
            tracked.loader.load_state_dict(state)  # some loaders can share out the state of any one process
        with self._reading(tracked, used, batches):
            tracked.prepared = iter(tracked)
        if batches is None:
            return _starts_again(name, change), None
        message = (
            f"{name} finishes this epoch with each remaining sample once, in {len(batches)} batches for each process. "
            f"Since {change}, their order, their augmentation and the epoch's logged means differ from the saved run's."
        )
        return Finding("note", "samples-dealt-anew", name, message), len(batches)

    def _batches_done(self, left: list[int | None], done: int, total: int | None) -> int:
        """The count from which the epoch ends with the last of its remaining batches, or keeps its share of them."""
        trainer = self._trainer
        now = trainer.num_training_batches
        if not total or not math.isfinite(now):
            return done
        known = [batches for batches in left if batches is not None]
        share = math.ceil((total - done) * now / total)
        if not known or len(known) < len(left):
            return int(now) - share
        pick = min if loops.ends_with_shortest_loader(trainer) else max
        is_limited = now < pick(map(len, self._tracked)) if all(map(_has_length, self._tracked)) else True
        return max(0, int(now) - (min(share, pick(known)) if is_limited else pick(known)))


def _has_length(tracked: TrackedLoader) -> bool:
    return samples.dataset_length(tracked.loader) is not None


def _starts_again(name: str, change: str) -> Finding:
    message = f"{name} cannot go on where it was, since {change}. Samples may repeat or be skipped in this epoch."
    fix = "finish this epoch with the saved run's processes, batch size and data, and change them at its end."
    return Finding("warning", "mid-epoch-resume", name, message, fix)
