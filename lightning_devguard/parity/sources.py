"""Keep a fit's checks on the code that the fit started with.

Each check imports the user's modules anew, and people go on editing them while a long run trains.
"""

import contextlib
import importlib.machinery
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from types import CodeType

from lightning_devguard.state.ownership import project_files


def read_sources() -> dict[str, bytes]:
    """The files of the user's modules that this process has imported, by their path."""
    sources = {}
    for path in project_files():
        with contextlib.suppress(OSError):
            sources[path] = Path(path).read_bytes()
    return sources


def edited_since(sources: Mapping[str, bytes]) -> dict[str, str]:
    """The earlier text of each file that now holds another."""
    edited = {}
    for path, content in sources.items():
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if Path(path).read_bytes() != content:
                edited[str(Path(path).resolve())] = importlib.util.decode_source(content)
    return edited


def import_from(earlier: Mapping[str, str]) -> None:
    """Make this process import these texts in place of their files, for good."""
    get_code = importlib.machinery.SourceFileLoader.get_code

    def earlier_code(loader: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
        text = earlier.get(str(Path(loader.path).resolve()))
        return get_code(loader, name) if text is None else compile(text, loader.path, "exec", dont_inherit=True)

    importlib.machinery.SourceFileLoader.get_code = earlier_code  # type: ignore[assignment]
