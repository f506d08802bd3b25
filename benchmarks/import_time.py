"""What importing the guard adds after Lightning, in five new processes: python -m benchmarks.import_time"""

import statistics
import subprocess
import sys

STATEMENTS = ("import lightning", "import lightning_devguard", "from lightning_devguard import DeviceGuard")
PROGRAM = f"""
import time
for statement in {STATEMENTS!r}:
    start = time.perf_counter()
    exec(statement)
    print(time.perf_counter() - start)
"""


def main():
    runs = [subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split() for _ in range(5)]
    medians = [statistics.median(map(float, times)) for times in zip(*runs, strict=True)]
    for statement, seconds in zip(STATEMENTS, medians, strict=True):
        print(f"{statement:45} {1000 * seconds:8.1f} ms {seconds / medians[0]:8.4f}x")


if __name__ == "__main__":
    main()
