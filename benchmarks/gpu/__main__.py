"""Everything that needs a real GPU, in under eight minutes, with one table at the end.

    python -m benchmarks.gpu
    python -m benchmarks.gpu --parts pause resnet

It needs pytest beside the package's own dependencies, and no network. The sizes suit a GPU with 16 GB, 16 cores, 32 GB
of host memory and 20 GB in the temporary folder. Without CUDA it runs a small sample on the simulated device, which
shows that the command works and measures no GPU. The exit status is 1 if a target is missed or a row is incomplete.
"""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

import lightning
import psutil
import torch

from benchmarks.gpu.launch import Launch, run_jobs
from benchmarks.gpu.table import MET, NOT_JUDGED, PRECISIONS, ROWS, format_details, format_table, table_lines

# The parts of a phase run side by side. A timed part has the machine to itself. Each phase has this share of the time,
# and what it leaves goes to the later ones.
PHASES = {("idioms", "runs", "tests", "parity"): 0.28, ("pause",): 0.33, ("resnet",): 0.39}
TEST_SHARDS = 6


def plan(simulated):
    """The jobs of each part."""

    def job(module, rows, *arguments):
        return Launch(f"benchmarks.gpu.{module}", rows, *arguments)

    shards = 1 if simulated else TEST_SHARDS
    architectures = [["mlp"]] if simulated else [["mlp", "transformer"], ["cnn", "lstm"]]
    return {
        "tests": [job("device_tests", ["tests"], shard, shards) for shard in range(shards)],
        "idioms": [job("idioms", ["device name", "device object", "autocast", "autocast decorator"])],
        "runs": [job("runs", ["lstm", "resume"])],
        "parity": [
            job("cases", [f"controls {precision}", f"faults {precision}"], precision, *names)
            for names in architectures
            for precision in PRECISIONS
        ],
        "pause": [job("pause", ["pause", "pause memory"])],
        "resnet": [job("resnet", ["resnet", "resnet verdicts", "resnet memory"])],
    }


def phases_of(parts):
    """The share of the time and the jobs of each phase that has any."""
    phases = [(share, [job for name in names for job in parts.get(name, [])]) for names, share in PHASES.items()]
    return [(share, jobs) for share, jobs in phases if jobs]


def run_phases(parts, accelerator, end):
    phases = phases_of(parts)
    every_job = [job for _, jobs in phases for job in jobs]
    if accelerator == "simulated":  # no timing is judged
        phases = [(1.0, every_job)]
    cores = len(psutil.Process().cpu_affinity()) if hasattr(psutil.Process, "cpu_affinity") else psutil.cpu_count()

    def run(jobs, deadline):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            run_jobs(jobs, Path(scratch), accelerator, deadline, at_once=cores)

    for index, (share, jobs) in enumerate(phases):
        run(jobs, time.time() + (end - time.time()) * share / sum(later for later, _ in phases[index:]))
    run([job for job in every_job if not job.seconds], end)  # with few cores, some have not had their turn


def heading(simulated):
    versions = f"torch {torch.__version__}, Lightning {lightning.__version__}, Python {sys.version.split()[0]}"
    if simulated:
        return (
            f"SIMULATED DEVICE, {versions}\nNo GPU ran, and no figure is a GPU's. These are samples at small sizes. "
            "The mixed precisions ran on the CPU in\nbfloat16, and regions of CUDA autocast did nothing."
        )
    return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, {versions}"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [name for phase in PHASES for name in phase]
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--seconds", type=float, default=460, help="after which every job has been stopped")
    parser.add_argument("--simulated", action="store_true", help="use the simulated device even if there is a GPU")
    parser.add_argument("--log", type=Path, default=Path(tempfile.gettempdir(), "devguard-gpu.log"))
    options = parser.parse_args()
    try:
        options.log.write_text("")
    except OSError as error:
        parser.error(f"cannot write the log: {error}")
    return options


def start_time():
    """When this process began, since its imports count. A restored virtual machine's clock may have jumped since."""
    began = psutil.Process().create_time()
    return began if 0 <= time.time() - began < 120 else time.time()


def show_results(title, jobs, began, log):
    """Print the table and write the log. Returns whether every row was met or not judged."""
    lines = table_lines([row for row in ROWS if any(row in job.rows for job in jobs)], jobs)
    table = f"{title}\n\n{format_table(lines)}\n\nTook {time.time() - began:.0f} s. The log is {log}."
    print(f"\n{format_details(jobs)}\n{table}", flush=True)
    log.write_text("".join(f"=== {job.name}\n{job.output}\n" for job in jobs) + f"{table}\n")
    return all(line.status in (MET, NOT_JUDGED) for line in lines)


def main():
    options = parse_options()
    began = start_time()
    simulated = options.simulated or not torch.cuda.is_available()
    print(title := heading(simulated), flush=True)
    parts = {name: jobs for name, jobs in plan(simulated).items() if name in options.parts}
    jobs = [job for part in parts.values() for job in part]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_phases(parts, "simulated" if simulated else "cuda", began + options.seconds)
    except KeyboardInterrupt:
        print("Interrupted.")
    finally:
        is_met = show_results(title, jobs, began, options.log)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
