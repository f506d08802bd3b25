"""What the guard says when it cannot save, or cannot save quickly."""

import errno
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

from lightning_devguard.findings import Finding, format_error, format_names, printable

_MOST_NAMES = 200
_ELSEWHERE = "pass another folder as DeviceGuard(dirpath=...)"


def unwritable(folder: str, error: Exception) -> Finding:
    message = f"DeviceGuard cannot write checkpoints to {folder}: {_cause(error)}."
    fix = f"{_remedy(error)}, or {_ELSEWHERE}. With every_n_epochs=0 it saves nothing."
    return Finding("error", "folder-unwritable", folder, message, fix)


def not_copied(path: str, culprit: str | None, error: Exception) -> Finding:
    if culprit is None:
        message = f"{path} was not saved, because the training state could not be copied: {format_error(error)}."
        return Finding("error", "save-failed", path, message, "see whether trainer.save_checkpoint() fails too.")
    message = f"{path} was not saved, because {culprit} cannot be pickled: {format_error(error)}."
    fix = "keep that value out of the checkpoint, for example with save_hyperparameters(ignore=...)."
    return Finding("error", "save-failed", culprit, message, fix)


def not_written(path: str, last_good: str | None, error: Exception) -> Finding:
    kept = f"The last good file is {last_good}." if last_good else "This run has no portable checkpoint yet."
    if isinstance(error, CancelledError):
        message = f"{path} was dropped, because the run was stopped and the write did not finish in time. {kept}"
        return Finding("error", "save-failed", path, message, f"for a faster disk, {_ELSEWHERE}.")
    message = f"{path} could not be written: {_cause(error)}. {kept}"
    return Finding("error", "save-failed", path, message, f"{_remedy(error)}, or {_ELSEWHERE}.")


def sidecar_not_written(path: str, error: Exception) -> Finding:
    message = (
        f"{path} could not be written: {_cause(error)}. The checkpoint beside it is whole, "
        "but it cannot be checked without that file."
    )
    return Finding("warning", "companion-not-saved", path, message, f"{_remedy(error)}.")


def not_deleted(folder: str, path: str, error: Exception) -> Finding:
    message = (
        f"The old checkpoint {path} could not be deleted ({format_error(error)}), "
        "so the folder holds more files than keep_last. The guard tries again at each save."
    )
    fix = "allow deleting in that folder, or pass DeviceGuard(keep_last=-1)."
    return Finding("warning", "prune-failed", folder, message, fix)


def slow_disk(folder: str, bytes_per_s: float) -> Finding:
    message = f"Training is waiting for the previous save, since {folder} takes under {bytes_per_s / 1e6:.0f} MB/s."
    fix = f"{_ELSEWHERE}, or save less often with every_n_epochs."
    return Finding("warning", "slow-disk", folder, message, fix)


def no_room_for_copy(folder: str, nbytes: int) -> Finding:
    message = (
        f"The host has too little free memory for a copy of the checkpoint ({nbytes / 1e6:,.1f} MB), "
        "so training pauses while each one is written."
    )
    fix = "leave twice the checkpoint's size free, or save less often with DeviceGuard(every_n_epochs=...)."
    return Finding("note", "synchronous-save", folder, message, fix)


def no_rename(folder: str) -> Finding:
    message = (
        f"{folder} cannot rename files, so each checkpoint is written twice, and a kill may leave a part of one. "
        "latest_checkpoint passes over such a file."
    )
    fix = "if the folder is a mounted bucket, pass the bucket's URL as DeviceGuard(dirpath=...)."
    return Finding("note", "no-rename", folder, message, fix)


def saved_in_shards(folder: str, nbytes: int) -> Finding:
    message = (
        f"The host has too little free memory for the whole training state ({nbytes / 1e6:,.1f} MB), so each rank "
        "writes its own part while training pauses. Such a checkpoint is a folder, and resumes under the same strategy."
    )
    fix = "for one file, run `lightning-devguard convert FOLDER FILE` on a machine with that much memory."
    return Finding("note", "saved-in-shards", folder, message, fix)


def saved_flat_shards(folder: str) -> Finding:
    message = (
        "Under FSDP with use_orig_params=False, each rank writes its own part of a checkpoint while training pauses. "
        "Such a checkpoint is a folder, and resumes under the same strategy."
    )
    fix = "for one checked file, drop use_orig_params=False. `lightning-devguard convert FOLDER FILE` joins a folder."
    return Finding("note", "saved-in-shards", folder, message, fix)


def shards_elsewhere(folder: str, path: str, missing: list[str]) -> Finding:
    message = f"Rank 0 does not see {format_names(missing)} in {path}, so other ranks have written to other disks."
    fix = f"copy each node's files into that one folder. For later runs, {_ELSEWHERE} that all nodes share."
    return Finding("warning", "shards-elsewhere", folder, message, fix)


def disk_nearly_full(folder: str, free: float) -> Finding:
    message = (
        f"The disk that holds {folder} has only {free / 1e6:,.1f} MB free. To keep room for new saves, files that "
        "are older than the last keep_last are deleted without waiting for their check."
    )
    return Finding("note", "disk-nearly-full", folder, message, f"free some space there, or {_ELSEWHERE}.")


def monitor_not_logged(name: str, logged: Sequence[str]) -> Finding:
    message = (
        f"DeviceGuard(monitor={name!r}) cannot choose a best file: nothing has logged that name. {_logged(logged)}"
    )
    fix = f"pass a name that is logged, or call self.log({name!r}, value) in validation_step."
    return Finding("error", "monitor-not-logged", name, message, fix)


def no_best_file(name: str, logged: Sequence[str] | None) -> Finding:
    """`logged` is given if `name` was never logged."""
    if logged is None:
        cause = f"{printable(name)} was NaN, or was not logged in an epoch that saved a file."
        fix = "look for NaN in that value, and make every_n_epochs a multiple of the Trainer's check_val_every_n_epoch."
    else:
        cause = f"the fit ended before anything had logged {name!r}. {_logged(logged)}"
        fix = "train until a validation has run, and pass DeviceGuard(monitor=...) a name that is logged."
    return Finding("warning", "no-best-file", name, f"There is no best file, so best_model_path is empty: {cause}", fix)


def best_file_missing(pointer: Mapping[str, Any], resumed: str) -> Finding:
    message = (
        f"The run that saved {resumed} had its best file in epoch {pointer['epoch']}, at step {pointer['step']} "
        f"({printable(pointer['monitor'])} {pointer['score']:.4g}). That file is missing or damaged, "
        "so best_model_path will name the best file from here on."
    )
    fix = "if you still have that file, put it beside the one that you resume from, and resume again."
    return Finding("warning", "best-file-missing", resumed, message, fix)


def monitor_changed(pointer: Mapping[str, Any], name: str, mode: str) -> Finding:
    message = (
        f"The saved run chose its best file by monitor={pointer['monitor']!r}, mode={pointer['mode']!r}, and this one "
        f"has monitor={name!r}, mode={mode!r}. So best_model_path will name the best file from here on."
    )
    return Finding("note", "monitor-changed", name, message)


def stale_score(name: str, score: float, changed: Sequence[str]) -> Finding:
    message = (
        f"The best file's score, {printable(name)} {score:.4g}, belongs to other weights than the file holds: "
        f"a hook changed {format_names(changed)} between the validation and the save at the epoch's end."
    )
    fix = "change the weights before the validation, or in on_train_epoch_start rather than on_train_epoch_end."
    return Finding("warning", "stale-score", name, message, fix)


def _logged(names: Sequence[str]) -> str:
    return f"The logged names are {format_names(map(repr, names), _MOST_NAMES)}." if names else "Nothing is logged."


def _cause(error: Exception) -> str:
    """The system's words without the file name, which is that of a temporary file."""
    return error.strerror.rstrip(".") if isinstance(error, OSError) and error.strerror else format_error(error)


def _remedy(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "install the package for that filesystem"
    code = getattr(error, "errno", None)
    if code in (errno.ENOSPC, errno.EDQUOT):
        return "free some space there"
    if code == errno.EEXIST:
        return "give your own file another name"
    if code == errno.EFBIG:
        return "raise the limit on file size"
    if isinstance(error, PermissionError) or code == errno.EROFS:
        return "give this user write access there"
    return "check that the location is right and can be reached"
