"""The user's paths, and writing a file so that it appears whole or not at all."""

import os
import re
import stat
import threading
from collections.abc import Iterable
from functools import partial
from pathlib import Path, PureWindowsPath

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def user_path(path: str | Path) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, it leaves the name of an unknown user as it is."""
    return Path(os.path.expanduser(path))


def get_file_status(path: Path) -> os.stat_result | None:
    """Return the status of the regular file at `path`, or None if there is none."""
    return path.stat() if path.is_file() else None


def write_whole(
    path: Path, content: bytes | Iterable[bytes], scratch: Path | None = None, replaced: os.stat_result | None = None
) -> None:
    """`scratch` is where the content lies until it is complete: on the same disk, and no other process's.

    The file takes the mode and group in `replaced`, which defaults to the status of the file now at `path`.
    """
    replaced = replaced or get_file_status(path)
    scratch = scratch or path.with_name(f".writing-{os.getpid()}-{threading.get_ident()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        scratch.unlink(missing_ok=True)  # one that a killed process left may have a wider mode
        creation_mode = 0o600 if replaced else 0o666  # before the umask
        with open(scratch, "xb", opener=partial(os.open, mode=creation_mode)) as file:
            if replaced:
                _copy_permissions(replaced, scratch)
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _copy_permissions(source: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(source.st_mode)
    if path.stat().st_gid != source.st_gid:
        try:
            os.chown(path, -1, source.st_gid)
        except OSError:  # the user is not in that group, and its access must not pass to another group
            mode &= ~stat.S_IRWXG
    path.chmod(mode)


def get_display_name(path_or_hub_id: str) -> str:
    """Return a hub id unchanged, and the last component of a local path, for files that users share.

    The file system is not read. A relative path with the form of a hub id (`owner/name`) is returned unchanged.
    """
    if _HUB_ID.fullmatch(path_or_hub_id):
        return path_or_hub_id
    return PureWindowsPath(path_or_hub_id).name or path_or_hub_id  # PureWindowsPath splits at both / and \
