"""How much more memory this process can take. Linux grants more than it has, and kills a process that uses it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
#: For versions 2 and 1 of control groups: the folder, the files with the limit and the usage, and the cache's prefix.
_VERSIONS = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
#: Version 1 writes a larger number than this where version 2 writes `max`.
_NO_LIMIT = 2**60


def free_memory() -> int:
    """The bytes that can be had without swapping, and within the limits of a container or a batch job.

    Only Linux tells that. Elsewhere it is all of the machine's memory.
    """
    if available := re.search(r"MemAvailable: *(\d+) kB", _text(_PROC / "meminfo")):
        return min([1024 * int(available[1]), *_free_in_control_groups()])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def has_ulimit() -> bool:
    """Whether `ulimit -v` or `-d` is set, under which an allocation may fail although memory is free."""
    return bool(re.search(r"Max (address space|data size) +\d", _text(_PROC / "self/limits")))


def _free_in_control_groups() -> Iterator[int]:
    """What is left of the limit of this process's group, and of each group above it."""
    groups = _text(_PROC / "self/cgroup")
    for controller, limit_file, usage_file, prefix in _VERSIONS:
        for path in map(Path, re.findall(rf"^\d+:{controller}:/(.*)", groups, re.MULTILINE)):
            # A container may be told its path on the host, and find its own group at the root.
            for folder in (_CGROUPS / controller / group for group in (path, *path.parents)):
                limit = _text(folder / limit_file)
                if limit.isdigit() and int(limit) < _NO_LIMIT and (usage := _text(folder / usage_file)):
                    # Cached files count as used, but make way.
                    cached = re.findall(
                        rf"^{prefix}(?:in)?active_file (\d+)", _text(folder / "memory.stat"), re.MULTILINE
                    )
                    yield max(0, int(limit) - int(usage) + sum(map(int, cached)))


def _text(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
