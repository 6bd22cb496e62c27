"""The version of a local file, in a form that also serves on another host."""

from __future__ import annotations

import os
import socket
import zlib

_HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"


def file_version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}@{_HOST}@{status.st_ino}-{status.st_ctime_ns}"


def same_version(planned: str, found: str) -> bool:
    """Inode and ctime mean nothing on another host, which may hold its own copy or its own mount."""
    if planned == found:
        return True
    ours, theirs = planned.split("@"), found.split("@")
    return len(ours) == len(theirs) == 3 and ours[0] == theirs[0] and ours[1] != theirs[1]
