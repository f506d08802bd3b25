"""Do the samples that the distributed sampler repeats move a score?

Only rank 0's share was recorded. Its first sample is the first that the sampler repeats, and its other samples stand in
for the shares of the other processes.
"""

import itertools

from lightning_devguard.findings import Finding, format_count, format_names, printable
from lightning_devguard.parity.checks.score_gaps import SMALL_GAP, relative_gap
from lightning_devguard.parity.record.reference import Reference
from lightning_devguard.parity.record.repeats import Repeats
from lightning_devguard.parity.replay.probe import probe
from lightning_devguard.parity.replay.splits import Row, Scores, Split, Splitter

# Among more samples than this, a repeated one is not worth a replay.
_MOST_SAMPLES = 512


def _whole_set(splitter: Splitter, samples: int) -> list[list[Row]]:
    """That many samples, in which the first occurs once. Each batch is drawn from one recorded batch."""
    first, *others = splitter.recorded
    split = [list(first)]
    for rows in itertools.cycle([rows for rows in (*others, first[1:]) if rows] or [first]):
        missing = samples - sum(map(len, split))
        if missing <= 0:
            break
        split.append(list(rows[:missing]))
    return split


def _with_the_repeat(split: Split) -> Split:
    """It joins the smallest batch that it can be stacked with, since some scores are undefined on one sample."""
    again = split[0][0]
    place = min((index for index, rows in enumerate(split) if rows[0].batch == 0), key=lambda at: len(split[at]))
    return [[*rows, again] if index == place else rows for index, rows in enumerate(split)]


def _moved(names: list[str], a: Scores, b: Scores, limit: float) -> list[str]:
    in_both = [name for name in names if name in a.final and name in b.final]
    return [name for name in in_both if relative_gap(a.final[name], b.final[name], a.by_batch.get(name, ())) > limit]


def _finding(moved: list[str], once: Scores, twice: Scores, repeats: Repeats, reference: Reference) -> Finding:
    assert reference.run is not None
    name, *others = moved
    message = (
        f"{printable(name)} counts {format_count(repeats.count, f'{reference.stage} sample')} twice. "
        f"{repeats.samples:,} samples do not divide among {reference.run.world_size} processes, so the distributed "
        f"sampler repeats samples. Estimated from rank 0's share, the score is {twice.final[name]:.4g} with the "
        f"first sample counted twice, and {once.final[name]:.4g} with each counted once, as one process would."
    )
    if others:
        message += f" The same holds for {format_names(others)}."
    fix = (
        "let each process evaluate every sample: pass Trainer(use_distributed_sampler=False), and give only the "
        "training loader a DistributedSampler. Or measure the final score with Trainer(devices=1)."
    )
    return Finding("warning", "repeated-samples", name, message, fix)


def check_repeats(splitter: Splitter, reference: Reference) -> Finding | None:
    """Replay a set of the real one's size, with and without its first sample repeated. Raises NoScoresError."""
    repeats = {one.dataloader_idx: one for one in reference.repeats}.get(splitter.dataloader_idx)
    if repeats is None or repeats.samples > _MOST_SAMPLES:
        return None
    split = _whole_set(splitter, repeats.samples)
    once = splitter.run(split)
    twice = splitter.run(_with_the_repeat(split))
    shared = [name for name in splitter.target.live.last_step.metrics if name not in repeats.unsynced]
    moved = _moved(shared, once, twice, SMALL_GAP)
    if not moved or probe(splitter).is_contrastive:
        return None
    sampled = _moved(moved, once, splitter.run(split, seed=2), SMALL_GAP / 100)
    steady = [name for name in moved if name not in sampled]
    return _finding(steady, once, twice, repeats, reference) if steady else None
