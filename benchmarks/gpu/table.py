"""The rows of the GPU command with their targets, and the table that its jobs' results make."""

from typing import NamedTuple

from benchmarks.gpu.launch import DONE, FAILED, OUT_OF_TIME

PRECISIONS = ("tf32", "16-mixed", "bf16-mixed", "bf16-true")
MOST_PAUSE = 1.3
MOST_FIT = 1.02
MOST_EXTRA_MB = 32
MOST_COPIES = 1.25
MET = "met"
MISSED = "MISSED"
NOT_JUDGED = "not judged"
# By the key under which jobs report: the row's name and its target.
ROWS = {
    "tests": ("Tests that take the device", "all pass"),
    "device name": ('DEVICE = "cuda" if ... else "cpu"', "pass, with a note"),
    "device object": ("DEVICE = torch.device(...)", "pass"),
    "autocast": ('torch.autocast("cuda") in forward', "pass"),
    "autocast decorator": ('@torch.autocast("cuda") on forward', "pass"),
    "lstm": ("Two-layer LSTM with dropout", "same weights, pass"),
    **{f"controls {precision}": (f"Healthy controls, {precision}", "all quiet") for precision in PRECISIONS},
    **{f"faults {precision}": (f"Planted faults, {precision}", "all named") for precision in PRECISIONS},
    "resume": ("Resume on the CPU", "same state, pass"),
    "pause": ("Pause, against a bare pinned copy", f"at most {MOST_PAUSE}x"),
    "pause memory": ("Extra device memory in the pause", f"at most {MOST_EXTRA_MB} MB"),
    "resnet": ("ResNet-50 fit, against stock", f"at most {MOST_FIT}x"),
    "resnet verdicts": ("ResNet-50 reload checks", "all pass"),
    "resnet memory": ("Extra device memory in that fit", f"at most {MOST_COPIES} copies"),
}
_DETAIL_CHARS = 700
_ALL_DETAILS_CHARS = 6000


class Line(NamedTuple):
    name: str
    result: str
    target: str
    status: str


def _results(row, jobs):
    return list({one.case: one for job in jobs for one in job.results if one.row == row}.values())


def _line_of_cases(name, target, results, broken):
    good = sum(bool(one.met) for one in results)
    text = f"{good} of {len(results)}"
    if broken:
        return Line(name, f"{text} so far", target, broken)
    return Line(name, text, target, MET if good == len(results) else MISSED)


def _line(row, jobs):
    jobs = [job for job in jobs if row in job.rows]
    results = _results(row, jobs)
    (name, target) = ROWS[row]
    # A job that ends well without reporting has failed too.
    broken = next((job.outcome for job in jobs if job.outcome != DONE), None)
    if not results:
        return Line(name, "no result", target, broken or FAILED)
    if results[0].case:
        return _line_of_cases(name, target, results, broken)
    (one,) = results
    status = {True: MET, False: MISSED, None: NOT_JUDGED}[one.met]
    return Line(name, one.text, target, status if one.final else broken or FAILED)


def table_lines(rows, jobs):
    """One line for each row, whatever became of its jobs."""
    return [_line(row, jobs) for row in rows]


def format_table(lines):
    lines = [Line("", "Result", "Target", "Status"), *lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def format_details(jobs):
    """What went wrong, cut short so that a terminal shows it together with the table."""
    endings = [(job.name, job.output) for job in jobs if job.outcome in (FAILED, OUT_OF_TIME) and job.output]
    missed = [one for job in jobs for one in job.results if one.met is False and one.detail]
    details = endings + [(f"{one.row} {one.case}".strip(), one.detail) for one in missed]
    share = max(120, min(_DETAIL_CHARS, _ALL_DETAILS_CHARS // max(1, len(details))))
    text = "".join(f"--- {title}\n{detail.strip()[-share:]}\n" for title, detail in details)
    return text if len(text) <= 1.3 * _ALL_DETAILS_CHARS else f"{text[:_ALL_DETAILS_CHARS]}\n... the log has the rest\n"
