"""The `lightning-devguard` command. It only delegates, and imports each part when it is asked for."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import io
import json
import sys
from collections.abc import Sequence
from typing import Any

from lightning_devguard.files.formats import DamageError
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.findings import format_error, printable_lines

FINE = 0
FAULT = 1
UNCHECKED = 2
_INTERRUPTED = 130
_RUNS_CODE = "imports and runs the model's code, so use it only on files you trust"


def _demo(options: argparse.Namespace) -> tuple[Any, int]:
    from lightning_devguard.tools.demo import run_demo

    result = run_demo(options.dir)
    return result, FINE if result.as_expected else FAULT


def _inspect(options: argparse.Namespace) -> tuple[Any, int]:
    from lightning_devguard.tools.inspect import inspect_file

    result = inspect_file(options.file, options.dir)
    return result, FINE if result.loads_anywhere and not result.has_failed else FAULT


def _convert(options: argparse.Namespace) -> tuple[Any, int]:
    from lightning_devguard.tools.convert import convert

    result = convert(
        options.src, options.dst, overwrite=options.force, weights_only=not options.trust, folders=options.dir
    )
    return result, FINE if result.is_faithful else FAULT


def _verify(options: argparse.Namespace) -> tuple[Any, int]:
    print(f"verify {_RUNS_CODE}.", file=sys.stderr)
    from lightning_devguard.tools.verify import verify_file

    report = verify_file(options.file, options.dir)
    return report, {"pass": FINE, "fail": FAULT, "unverified": UNCHECKED}[report.verdict]


def _version() -> str:
    try:
        return importlib.metadata.version("lightning-devguard")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed, so its version is unknown)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-devguard",
        description="Inspect, convert and verify PyTorch and Lightning checkpoints.",
        epilog="Exit status: 0 fine, 1 fault found, 2 could not check.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.set_defaults(run=run)
        return sub

    demo = command("demo", _demo, "train a healthy and a faulty model, and see the guard tell them apart")
    demo.add_argument("--dir", default="devguard-demo", help="where to write (default: %(default)s)")
    inspect = command("inspect", _inspect, "describe a checkpoint and what would stop it from loading; runs no code")
    inspect.add_argument("file", metavar="FILE", help="a file, a folder or a shard index, as a path or URL")
    convert = command("convert", _convert, "rewrite a checkpoint so that plain torch.load opens it anywhere")
    convert.add_argument("src", metavar="SRC", help="a file, a folder or a shard index")
    convert.add_argument(
        "dst", metavar="DST", help="the file to write; a .safetensors file gets only the weights and the guard's record"
    )
    convert.add_argument("--force", action="store_true", help="overwrite DST if it exists")
    convert.add_argument("--trust", action="store_true", help="load with weights_only=False, which lets SRC run code")
    verify = command("verify", _verify, f"repeat a checkpoint's parity check here; it {_RUNS_CODE}")
    verify.add_argument("file", metavar="FILE", help="a portable checkpoint, or one of yours that a guard has checked")
    for reader in (inspect, convert, verify):
        reader.add_argument(
            "--dir", action="append", default=[], help="a guard's folder to look for the file's report in"
        )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a key may have letters that the terminal's encoding lacks
    try:
        # Whatever a model or a progress bar prints must not get into the result.
        with contextlib.redirect_stdout(sys.stderr):
            result, status = options.run(options)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        return _report_error(error, options)
    text = (
        json.dumps(dataclasses.asdict(result), indent=2, default=str) if options.json else printable_lines(str(result))
    )
    print(text)
    return status


def _report_error(error: Exception, options: argparse.Namespace) -> int:
    message = str(error) if isinstance(error, CheckpointError) else f"{options.command} failed: {format_error(error)}."
    print(message, file=sys.stderr)
    if options.json:
        print(json.dumps({"error": message, "damaged": isinstance(error, DamageError)}, indent=2))
    return FAULT if isinstance(error, DamageError) else UNCHECKED
