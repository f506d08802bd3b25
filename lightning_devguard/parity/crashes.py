"""Say how a process ended that gave no answer."""

from pathlib import Path


def describe_crash(exit_code: int | None, log: Path) -> str:
    """Such as "the checking process was killed by signal 11 (Fatal Python error: Segmentation fault)"."""
    code = exit_code or 0
    how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
    try:
        last_lines = log.read_text(errors="replace").splitlines()[-5:]
    except OSError:
        last_lines = []
    errors = [line.strip()[:200] for line in last_lines if "Error" in line or "Fatal" in line]
    return f"the checking process {how} ({errors[-1]})" if errors else f"the checking process {how}"
