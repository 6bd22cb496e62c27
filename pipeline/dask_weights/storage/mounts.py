"""Which kind of filesystem a file is on. What is fast on a local disk can be slow over a network."""

from __future__ import annotations

import functools
import os
from contextlib import suppress

DISKS = frozenset({"ext2", "ext3", "ext4", "xfs", "f2fs"})
MAPPABLE = DISKS | {"btrfs", "tmpfs", "overlay"}


@functools.lru_cache(maxsize=64)
def filesystem_type(device: int) -> str:
    """As in /proc/filesystems, or "" if that cannot be told."""
    number = f"{os.major(device)}:{os.minor(device)}"
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for mount in mounts:
            if mount.split()[2] == number:
                return mount.partition(" - ")[2].split()[0]
    return ""
