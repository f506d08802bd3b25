"""The environment variables, import path and threads that a check runs with."""

import os
import sys

from lightning_devguard.parity.protocol import REPLAY_VARIABLE

# These give a process its place in a launcher's job. With them, a check would wait for the other ranks or join them.
_RANK_VARIABLES = {
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "LSB_DJOB_RANKFILE"),
}
_RANK_PREFIXES = ("TORCHELASTIC_", "OMPI_COMM_WORLD_", "PMI_", "PMIX_", "JSM_NAMESPACE_")
# With these, a constructor that draws random numbers would draw what it drew in training.
_SEED_VARIABLES = {"PL_GLOBAL_SEED", "PL_SEED_WORKERS"}
_TEMPORARY = ("TMPDIR", "TEMP", "TMP")
# The caches of compilers, which a check can fill again. Caches of downloads are read where they are.
_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR")


def is_withheld(name: str) -> bool:
    """Whether a check lacks the environment variable of this name, although the training process may have it."""
    return name in _RANK_VARIABLES or name in _SEED_VARIABLES or name.startswith(_RANK_PREFIXES)


def check_environment() -> dict[str, str]:
    """This process's environment, as that of one process on a machine without a GPU."""
    return {name: value for name, value in os.environ.items() if not is_withheld(name)} | {
        REPLAY_VARIABLE: "1",
        "PYTHONWARNINGS": "ignore",
        "WANDB_MODE": "disabled",
        **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "-1"),  # on Windows, empty means unset
        # A pool of threads does not survive a fork, so the server must start none. Each check sets its own number.
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    }


def scratch_variables(folder: str) -> dict[str, str]:
    """The variables that send temporary files and compilers' caches into `folder`."""
    caches = {name: os.path.join(folder, name.lower()) for name in _COMPILER_CACHES}
    return dict.fromkeys(_TEMPORARY, folder) | caches


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def check_threads() -> int:
    """A quarter of the cores that this process may use, from one to four. A job may have few of a machine's cores."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(4, max(1, cores // 4))
