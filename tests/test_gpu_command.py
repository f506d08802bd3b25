"""`python -m benchmarks.gpu` gets one try on a machine that has little installed, and must always give its table."""

import ast
import re
import sys
import time

import psutil

from benchmarks.gpu.__main__ import plan
from benchmarks.gpu.device_tests import files_with_device_tests
from benchmarks.gpu.launch import ROOT, Launch, run_jobs
from benchmarks.gpu.table import ROWS, format_details, format_table, table_lines

# It stands in for a job without importing torch.
JOB = """
import json, subprocess, sys, time
path, _, _, behaviour, row = sys.argv[1:]

def report(**result):
    with open(path, "a") as file:
        print(json.dumps({"row": row, **result}), file=file)

if behaviour == "counts":
    report(met=True, case="a")
    report(met=False, case="b", detail="b went wrong")
if behaviour == "crashes":
    report(met=True, case="a")
    raise SystemExit("CUDA error: device-side assert triggered")
if behaviour == "hangs":
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
    report(met=None, text="first save", final=False)
    report(met=None, text=str(child.pid), final=False)
    open(path, "a").write('{"row": "cut sh')
    time.sleep(60)
"""


def stops(pid):
    """A signal takes a moment, and in a container nobody may collect the orphan."""
    for _ in range(100):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.1)
    return False


def test_every_row_stands_in_the_table_whatever_becomes_of_its_job(tmp_path, monkeypatch):
    (tmp_path / "stand_in.py").write_text(JOB)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    rows = {"counts": "tests", "crashes": "faults tf32", "is silent": "lstm", "hangs": "pause", "waits": "resnet"}
    jobs = [Launch("stand_in", [row], behaviour, row) for behaviour, row in rows.items()]
    (scratch := tmp_path / "scratch").mkdir()
    run_jobs(jobs[:3], scratch, "cuda", time.time() + 60, at_once=2)
    run_jobs(jobs[3:], scratch, "cuda", time.time() + 3, at_once=1)
    lines = table_lines(rows.values(), jobs)
    child = lines[3].result
    assert [(line.result, line.status) for line in lines] == [
        ("1 of 2", "MISSED"),
        ("1 of 1 so far", "FAILED"),
        ("no result", "FAILED"),
        (child, "OUT OF TIME"),
        ("no result", "OUT OF TIME"),
    ]
    assert stops(int(child))
    assert re.search(r"ResNet-50 fit, against stock +no result +at most 1.02x +OUT OF TIME", format_table(lines))
    assert re.search(r"(?s)device-side assert.*b went wrong", format_details(jobs))


def test_a_job_is_planned_for_every_row():
    for simulated in (True, False):
        assert {row for jobs in plan(simulated).values() for job in jobs for row in job.rows} == set(ROWS)


def outside_imports(path, seen):
    """The packages that importing this file needs, with those of the tests' and benchmarks' files that it imports."""
    seen.add(path)
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        names = [alias.name for alias in node.names] if isinstance(node, (ast.Import, ast.ImportFrom)) else []
        for name in (
            [node.module, *(f"{node.module}.{n}" for n in names)] if isinstance(node, ast.ImportFrom) else names
        ):
            file = ROOT / f"{name.replace('.', '/')}.py"
            if not name.startswith(("tests", "benchmarks")):
                yield name.partition(".")[0], path.name
            elif file.exists() and file not in seen:
                yield from outside_imports(file, seen)


def test_the_jobs_and_the_device_tests_import_no_test_extra():
    listed = re.search(r"(?s)\ndependencies = \[(.*?)\n\]", (ROOT / "pyproject.toml").read_text())[1]
    own = {name.replace("-", "_") for name in re.findall(r'^ +"([\w-]+)', listed, re.MULTILINE)}
    theirs = {"pytorch_lightning", "packaging", "yaml", "markdown"}  # these come with Lightning and TensorBoard
    allowed = {*sys.stdlib_module_names, *own, *theirs, "lightning_devguard", "pytest"}
    tests, seen = files_with_device_tests(), set()
    assert ROOT / "tests/placement/test_cases.py" in tests
    files = [*tests, *(ROOT / "tests").rglob("conftest.py"), *(ROOT / "benchmarks/gpu").glob("*.py")]
    assert {found for path in files for found in outside_imports(path, seen) if found[0] not in allowed} == set()
