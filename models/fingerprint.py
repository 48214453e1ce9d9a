"""A name for the whole content of a checkpoint's files.

Hashing gigabytes takes seconds, so a large file's hash is remembered in the user's cache folder, for as long as the
file keeps its inode, size, mtime and ctime. Every write moves the ctime, and programs cannot set it back.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_LARGE = 1 << 24  # bytes; a smaller file is hashed every time
_TICK = 3  # seconds; longer than the step of any file system's clock


def fingerprint(folder: Path, names: Sequence[str]) -> str:
    """Of the named files in the folder. Where the folder lies plays no part."""
    with ThreadPoolExecutor() as pool:
        hashes = pool.map(hash_file, (folder / name for name in names))
        return f"sha256-{_text_hash(list(zip(names, hashes, strict=True)))[:32]}"


def sampled_fingerprint(paths: Iterable[Path]) -> str:
    """What runs of 0.2.2 and earlier hold: a hash of 256 blocks of each file, which misses small edits."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(4096, size // 256)):
                file.seek(offset)
                digest.update(file.read(4096))
    return f"files-{digest.hexdigest()[:32]}"


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        state = stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        large = stat.st_size >= _LARGE
        if large and (remembered := _recall(path, state)):
            return remembered
        # Another write within the tick of the last one would leave the times as they are.
        lasting = large and time.time() - stat.st_ctime > _TICK
        if lasting:
            with contextlib.suppress(OSError):  # so would one through a memory map, until its page is on disk
                os.fsync(file.fileno())
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if lasting:
        _remember(path, state, found)
    return found


def _recall(path: Path, state: object) -> str | None:
    """An entry's second half vouches for its first, so a stale, damaged or half-written one is ignored."""
    with contextlib.suppress(OSError, ValueError):
        found, seal = _entry(path).read_text().split()
        if seal == _text_hash((state, found)):
            return found
    return None


def _remember(path: Path, state: object, found: str) -> None:
    with contextlib.suppress(OSError):  # without a cache, the file is hashed again next time
        _entry(path).parent.mkdir(parents=True, exist_ok=True)
        _entry(path).write_text(f"{found} {_text_hash((state, found))}")


def _entry(path: Path) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("CMC_CACHE") or f"{caches}/cmc", "hashes", _text_hash(str(path.resolve())))


def _text_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
