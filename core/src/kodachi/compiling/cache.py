"""Stores compiled code in checksummed files: the user's cache, and the copy in the wheel."""

import hashlib
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

lazy import platformdirs

from kodachi.runtime.files import write_atomically

PACKAGED_DIRECTORY = Path(__file__).parent / "packaged"
"""The kernels that the wheel's build compiled. It does not exist in an editable install."""

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ROOT_USER_ID = 0


def get_cache_directory() -> Path:
    """Return the user's cache directory, or a private subdirectory if others can write to it."""
    directory = Path(os.environ.get("KODACHI_CACHE") or platformdirs.user_cache_path("kodachi"))
    with suppress(OSError):  # it does not exist yet
        if not _is_trusted(directory.stat()):
            return directory / f"user-{os.geteuid()}"
    return directory


def read_entry(path: Path, *, check_permissions: bool = True) -> bytes | None:
    """Return the payload of a file, or None if it is missing, damaged, renamed or untrusted."""
    try:
        with path.open("rb") as file:
            # Checks the open file, which whoever controls a parent directory cannot replace.
            if check_permissions and not _is_trusted(os.fstat(file.fileno())):
                return None
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return payload if checksum == _compute_checksum(path, payload) else None


def write_entry(path: Path, payload: bytes) -> None:
    """Write a file atomically, so that processes share the directory without a lock."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # the replacement must not inherit an untrusted file's mode
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        temporary_path.chmod(0o644)
        temporary_path.write_bytes(_compute_checksum(path, payload) + payload)


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    """Cover the file name, which holds the key, so that a file is valid under one key only."""
    return hashlib.sha256(path.name.encode() + payload).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Return whether only this user and root can write to a file, since it will be executed."""
    if sys.platform == "win32":  # it has access control lists instead of modes
        return True
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (os.geteuid(), _ROOT_USER_ID) and not is_shared
