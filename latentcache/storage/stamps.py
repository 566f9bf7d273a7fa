"""What shows that a local file has changed, without reading it."""

import ctypes
import os
import sys
import time

# File times are coarse, so a file this fresh could change again and keep its times.
SETTLE_NS = 2 * 10**9


def file_stamp(path: str | os.PathLike[str]) -> tuple[int, int, int, int] | None:
    """Size, mtime, ctime and inode, or None if the file is too fresh for them to be trusted."""
    status = os.stat(path)
    now, modified, changed = time.time_ns(), status.st_mtime_ns, _changed_ns(path, status)
    if abs(now - changed) < SETTLE_NS or abs(now - modified) < SETTLE_NS:
        return None
    return status.st_size, modified, changed, status.st_ino


if sys.platform == "win32":
    from ctypes import wintypes

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = wintypes.HANDLE
    _READ_ATTRIBUTES, _SHARE_ALL, _OPEN_EXISTING, _FOLDERS_TOO, _FILE_BASIC_INFO = 0x80, 7, 3, 0x2000000, 0
    _TICKS_BEFORE_1970 = 116_444_736 * 10**9  # of 100 ns, from 1601

    def _changed_ns(path: str | os.PathLike[str], status: os.stat_result) -> int:
        """Python's ctime is the time of creation here, and would miss an edit that restores the mtime."""
        opening = os.fspath(path), _READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, _FOLDERS_TOO, None
        handle, info = wintypes.HANDLE(_kernel.CreateFileW(*opening)), (ctypes.c_int64 * 5)()
        try:
            if not _kernel.GetFileInformationByHandleEx(handle, _FILE_BASIC_INFO, info, ctypes.sizeof(info)):
                raise ctypes.WinError(ctypes.get_last_error())
        finally:
            _kernel.CloseHandle(handle)
        _created, _read, _written, changed, _attributes = info
        return (changed - _TICKS_BEFORE_1970) * 100

else:

    def _changed_ns(path: str | os.PathLike[str], status: os.stat_result) -> int:
        return status.st_ctime_ns
