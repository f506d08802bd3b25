"""Identify a file by its content, not its name: a `.ckpt` may come from Flax, or be a server's error page."""

import enum
import pickletools
import re
import zipfile
from typing import IO

import fsspec

from lightning_devguard.files.filesystem import list_folder, open_file, translate_io_errors
from lightning_devguard.files.limits import LimitError, open_zip
from lightning_devguard.files.manifest import CheckpointError

SHARD_INDEX = ".metadata"
_ZIP = b"PK\x03\x04"
_PRE_ZIP_MAGIC = 0x1950A86A20F9469CFC6C
_ANOTHER = "open it with the framework that wrote it."
_UNPACK = "unpack it and pass the checkpoint inside."
_SIGNATURES = (
    (0, (b"version https://git-lfs",), "a Git LFS pointer", "run `git lfs pull` to get the real file."),
    (0, (b"/annex/objects/",), "a git-annex pointer", "run `git annex get` to get the real file."),
    (0, (b"\x89HDF",), "an HDF5 file, as Keras writes", _ANOTHER),
    (0, (b"\x93NUMPY",), "a NumPy array", "open it with numpy.load."),
    (0, (b"GGUF",), "a GGUF model", _ANOTHER),
    (4, (b"TFL3",), "a TensorFlow Lite model", _ANOTHER),
    (0, (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"), "a compressed archive", _UNPACK),
    (257, (b"ustar",), "a tar archive", _UNPACK),
    (0, (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a plain pickle, not written by torch.save", _ANOTHER),
)


class DamageError(CheckpointError):
    """The file was a checkpoint, or the start of one, and bytes are missing or changed."""

    def __init__(self, path: str, damage: str) -> None:
        super().__init__(f"{path} {damage}.", "copy or download it again, or use an earlier checkpoint.")


def require_length(stream: IO[bytes], expected: int, path: str) -> int:
    """The size of the file, which must be at least `expected`. The stream keeps its position."""
    position = stream.tell()
    size = stream.seek(0, 2)
    stream.seek(position)
    if size < expected:
        raise DamageError(path, f"is truncated: it has {size:,} bytes of at least {expected:,}")
    return size


class Format(enum.Enum):
    ZIP = "zip"
    PRE_ZIP = "pre-zip"
    SAFETENSORS = "safetensors"
    TORCHSCRIPT = "TorchScript"
    SHARDED = "sharded folder"
    HUB = "Hugging Face folder"


def identify(path: str) -> Format:
    """The format of a checkpoint. Anything else raises, saying what it is instead."""
    with translate_io_errors(path):
        fs, inner = fsspec.url_to_fs(path)
        if fs.info(inner)["type"] != "directory":
            with open_file(path) as stream:
                return Format.HUB if _is_shard_index(stream, path) else identify_stream(stream, path)
        if fs.exists(f"{inner}/{SHARD_INDEX}"):
            return Format.SHARDED
        return _identify_folder(path, list_folder(path))


def _identify_folder(path: str, names: list[str]) -> Format:
    if any(name.endswith(".distcp") for name in names):
        raise DamageError(path, f"holds shards but not their index, the hidden file {SHARD_INDEX}")
    if any(re.search(r"\.(safetensors|bin)(\.index.*\.json)?$", name) for name in names):
        return Format.HUB
    if "config.json" in names or "adapter_config.json" in names:
        raise CheckpointError(
            f"{path} is a folder with a model's settings, but no .safetensors or .bin file of weights.",
            "download the weights into it, or pass the file that has them.",
        )
    inside = "a file in it"
    if "model_index.json" in names:
        inside = "the folder of one part of this pipeline, such as unet"
    elif "snapshots" in names:
        inside = "one of the folders in snapshots"
    raise CheckpointError(f"{path} is a folder, with no shards and no Hugging Face weights.", f"pass {inside}.")


def _is_shard_index(stream: IO[bytes], path: str) -> bool:
    head = stream.read(512)
    is_json = head.lstrip().startswith(b"{") and b"\0" not in head
    if is_json and path.endswith("config.json"):
        raise _not_pytorch(path, "a model's settings", "pass the folder that it is in.")
    return is_json and (b'"weight_map"' in head or bool(re.search(r"\.index(\.\w+)?\.json$", path)))


def identify_stream(stream: IO[bytes], path: str) -> Format:
    stream.seek(0)
    head = stream.read(512)
    if not head:
        raise DamageError(path, "is empty (0 bytes)")
    if _ZIP.startswith(head[:4]):
        return _identify_zip(stream, path)
    if _is_pre_zip(head):
        return Format.PRE_ZIP
    if head[4:9] == b"\0\0\0\0{":
        return Format.SAFETENSORS
    raise _not_pytorch(path, *_guess(head))


def _not_pytorch(path: str, what: str, fix: str) -> CheckpointError:
    return CheckpointError(f"{path} is not a PyTorch file: it is {what}.", fix)


def _is_pre_zip(head: bytes) -> bool:
    try:
        return any(value == _PRE_ZIP_MAGIC for _, value, _ in pickletools.genops(head[:40]))
    except (OverflowError, ValueError):
        return False


def _identify_zip(stream: IO[bytes], path: str) -> Format:
    try:
        full_names = open_zip(stream, path).namelist()
    except LimitError:
        raise
    except (zipfile.BadZipFile, NotImplementedError, OverflowError, ValueError):
        size = stream.seek(0, 2)
        raise DamageError(path, f"is truncated or damaged: its {size:,} bytes do not end in a zip index") from None
    names = [name.partition("/")[2] or name for name in full_names]
    if any(name.endswith("/data.pkl") for name in full_names if name.count("/") == 1):
        return Format.TORCHSCRIPT if "constants.pkl" in names else Format.ZIP
    raise _other_archive(path, names)


def _other_archive(path: str, names: list[str]) -> CheckpointError:
    if "data/0" in names:
        return DamageError(path, "is damaged: it has tensors, but no data.pkl to name them")
    if names and all(name.endswith(".npy") for name in names):
        return _not_pytorch(path, "a NumPy archive", "open it with numpy.load.")
    listed = ", ".join(name[:40] for name in names[:3]) or "nothing"
    return _not_pytorch(path, f"a zip archive of {listed}", f"unpack it, or {_ANOTHER}")


def _guess(head: bytes) -> tuple[str, str]:
    """What a file that starts with `head` is, and what to do with it."""
    for offset, marks, what, fix in _SIGNATURES:
        if head[offset:].startswith(marks):
            return what, fix
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    download = "the download probably failed: fetch it again from the direct link, logged in if need be."
    if text.startswith(b"<"):
        return ("an HTML page" if b"html" in text.lower() else "an XML or HTML page"), download
    if text.isascii() and text.decode().translate({9: 32, 10: 32, 13: 32}).isprintable():
        return f"text that starts {text[:40].decode()!r}", download
    if 0x81 <= head[0] <= 0x8F and b"\xa1" <= head[1:2] <= b"\xbf":
        return "a msgpack file, as Flax (JAX) writes", _ANOTHER
    if head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x3a"):
        return "a protobuf file, as ONNX and TensorFlow write", _ANOTHER
    return f"of no known format, and starts with bytes {head[:8].hex(' ')}", "check the path, or copy it again."
