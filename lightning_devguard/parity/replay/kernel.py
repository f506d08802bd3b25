"""What Linux can enforce on an unprivileged process. A restriction also binds native code and children, for good.

Each restriction applies to the calling thread, and to the threads and processes that it starts later. Each function
returns whether the kernel took it, which on other systems it never does.
"""

import ctypes
import os
import platform
import signal
import struct
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38

# Landlock: see linux/landlock.h. Its system calls have the same numbers on all common architectures.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_FOR_VERSION = 1
_RULE_PATH_BENEATH = 1
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))  # files, folders, links, devices, sockets and pipes
_REFER = 1 << 13  # from version 2
_TRUNCATE = 1 << 14  # from version 3
_SCOPE_SIGNAL = 1 << 1  # from version 6

# seccomp: see linux/seccomp.h and linux/bpf_common.h.
_MODE_FILTER = 2
_LOAD_WORD = 0x20
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_SKIP = 0x00050000  # do nothing, and return 0
_REFUSE = _SKIP | 13  # do nothing, and fail with EACCES
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_ADDRESS_LENGTH_OFFSET = 16 + 5 * 8  # the sixth argument of sendto
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# The numbers of each system call on those two architectures, in that order.
_Calls = dict[str, tuple[int | None, int | None]]
_METADATA_CALLS: _Calls = {
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
}
_TRUNCATE_CALLS: _Calls = {"truncate": (76, 45)}
_SOCKET_CALLS: _Calls = {
    "connect": (42, 203),
    "accept": (43, 202),
    "accept4": (288, 242),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "io_uring_setup": (425, 425),
}
_SENDTO_CALLS: _Calls = {"sendto": (44, 206)}


def _call(function: str, *arguments: int | bytes | None) -> int:
    if sys.platform != "linux":
        return -1
    # Both functions take variable arguments, where a plain int would leave half of a register undefined.
    wide = [ctypes.c_long(one) if isinstance(one, int) else one for one in arguments]
    return int(getattr(ctypes.CDLL(None), function)(*wide))


def _prctl(option: int, first: int, second: bytes | int = 0) -> bool:
    return _call("prctl", option, first, second, 0, 0) == 0


def die_with_parent() -> bool:
    return sys.platform == "linux" and _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> bool:
    """Make a process that has lost its parent a child of this one, so that even a daemon can be found and ended."""
    return _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def landlock_version() -> int:
    """0 if the kernel has no Landlock, or a container forbids it."""
    return max(0, _call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION))


def _allow(ruleset: int, path: str, rights: int) -> bool:
    descriptor = os.open(path, os.O_PATH)
    try:
        return _call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0) == 0
    finally:
        os.close(descriptor)


def restrict_files(writable: str) -> bool:
    """Refuse every change to a file outside the folder `writable`, and where possible, signals to other processes."""
    if not (version := landlock_version()):
        return False
    changes = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER * (version >= 2) | _TRUNCATE * (version >= 3)
    attributes = struct.pack("QQQ", changes, 0, _SCOPE_SIGNAL * (version >= 6))
    if (ruleset := _call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)) < 0:
        return False
    try:
        is_restricted = (
            _allow(ruleset, writable, changes)
            and _allow(ruleset, os.devnull, changes & (_WRITE_FILE | _TRUNCATE))
            and _prctl(_PR_SET_NO_NEW_PRIVS, 1)
            and _call("syscall", _RESTRICT_SELF, ruleset, 0) == 0
        )
    finally:
        os.close(ruleset)
    # Landlock does not cover a file's mode, owner and times, nor before version 3 its length.
    _filter(_answering(_METADATA_CALLS, _SKIP) + (_answering(_TRUNCATE_CALLS, _REFUSE) if version < 3 else []))
    return is_restricted


def restrict_sockets() -> bool:
    """Refuse to connect, to accept, and to send to an address. Sockets that are connected already still work."""
    return _filter(
        [
            *_answering(_SOCKET_CALLS, _REFUSE),
            *(_instruction(_JUMP_IF_EQUAL, number, skip_if_not=3) for number in _numbers(_SENDTO_CALLS)),
            _instruction(_LOAD_WORD, _ADDRESS_LENGTH_OFFSET),
            _instruction(_JUMP_IF_EQUAL, 0, skip_if_so=1),
            _instruction(_RETURN, _REFUSE),
        ]
    )


def _instruction(code: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_so, skip_if_not, value)


def _numbers(calls: _Calls) -> list[int]:
    by_machine = (dict(zip(_ARCHITECTURES, numbers, strict=True)) for numbers in calls.values())
    return [number for numbers in by_machine if (number := numbers.get(platform.machine())) is not None]


def _answering(calls: _Calls, action: int) -> list[bytes]:
    """The instructions that give each of these system calls the same answer."""
    pairs = (
        (_instruction(_JUMP_IF_EQUAL, number, skip_if_not=1), _instruction(_RETURN, action))
        for number in _numbers(calls)
    )
    return [instruction for pair in pairs for instruction in pair]


def _filter(rules: list[bytes]) -> bool:
    """Install a seccomp filter. `rules` start with the call's number loaded, and what they pass over is allowed."""
    if platform.machine() not in _ARCHITECTURES:
        return False
    program = [
        _instruction(_LOAD_WORD, _ARCHITECTURE_OFFSET),
        _instruction(_JUMP_IF_EQUAL, _ARCHITECTURES[platform.machine()], skip_if_not=len(rules) + 1),
        _instruction(_LOAD_WORD, _NUMBER_OFFSET),
        *rules,
        _instruction(_RETURN, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return _prctl(_PR_SET_NO_NEW_PRIVS, 1) and _prctl(_PR_SET_SECCOMP, _MODE_FILTER, header)
