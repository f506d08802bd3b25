"""Look for a guard's files below a project's, a run's or a logger's folder, without crawling a home or a dataset."""

import contextlib
import fnmatch
import glob
import itertools
import os
from collections.abc import Iterator

from lightning_devguard.files.manifest import DEFAULT_FOLDER

# The places that Lightning and the guard choose by themselves are always searched.
_USUAL = ("", DEFAULT_FOLDER, f"lightning_logs/version_*/{DEFAULT_FOLDER}")
# Places under the user's own names are guessed, and a folder with more than this in it is passed over.
_GUESSED = ("*", f"*/{DEFAULT_FOLDER}", f"*/*/{DEFAULT_FOLDER}", f"*/*/version_*/{DEFAULT_FOLDER}")
_MOST_SUBFOLDERS = 64
_MOST_ENTRIES = 2000


def _first_entries(folder: str) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(itertools.islice(entries, _MOST_ENTRIES))
    return []


def _subfolders(folder: str, pattern: str) -> list[str]:
    if "*" not in pattern:
        return [os.path.join(folder, pattern)]
    visible = (one for one in _first_entries(folder) if not one.name.startswith("."))
    found = [one.path for one in visible if fnmatch.fnmatch(one.name, pattern) and os.path.isdir(one)]
    return found if pattern != "*" or len(found) <= _MOST_SUBFOLDERS else []


def files_nearby(root: str, name: str) -> Iterator[list[str]]:
    """The files that match the glob `name`, in groups from the likeliest place to the least likely."""
    for below in _USUAL:
        yield glob.glob(os.path.join(glob.escape(root), below, name))
    for below in _GUESSED:
        folders = [root]
        for pattern in below.split("/"):
            folders = [one for folder in folders for one in _subfolders(folder, pattern)]
        yield [one.path for folder in folders for one in _first_entries(folder) if fnmatch.fnmatch(one.name, name)]
