"""The default folder, which lies in the logger's folder for this version of the run."""

import contextlib
import os
import posixpath
from typing import TYPE_CHECKING

from lightning_devguard.checkpoint.manifest import DEFAULT_FOLDER
from lightning_devguard.checkpoint.saving.folder import open_folder

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def default_folder(trainer: "Trainer") -> str:
    """ModelCheckpoint's rule. `trainer.log_dir` follows it for two loggers only."""
    if not trainer.loggers:
        return os.path.join(trainer.default_root_dir, DEFAULT_FOLDER)
    logger = trainer.loggers[0]
    root = trainer.default_root_dir if logger.save_dir is None else logger.save_dir
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return os.path.join(root, str(logger.name), version, DEFAULT_FOLDER)


def sweep_other_versions(folder: str) -> None:
    """Each run has a new version folder, so a killed run's leftovers lie in a neighbour of `folder`."""
    versions = open_folder(posixpath.dirname(posixpath.dirname(folder)))
    with contextlib.suppress(OSError):
        for version in versions.names():
            versions.below(f"{version}/{DEFAULT_FOLDER}").remove_stale_temp_files()
