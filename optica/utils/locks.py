"""Reader-writer locks on existing files and directories. A lock ends with its process."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Lustre without the `flock` mount option, and some FUSE and NFS mounts, have no locks.
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def lock_path(path: Path, *, exclusive: bool, blocking: bool = True) -> Iterator[bool]:
    """Hold an advisory lock on `path`. A shared lock needs no write permission.

    Yields:
        Whether the file system supports locks. If it does not, the block runs without one.

    Raises:
        BlockingIOError: `blocking` is false, and a conflicting lock is held.
    """
    operation = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    if not blocking:
        operation |= fcntl.LOCK_NB
    # NFS grants an exclusive lock on a file only if it is open for writing.
    descriptor = os.open(path, os.O_RDWR if exclusive and path.is_file() else os.O_RDONLY)
    is_locked = False
    try:
        try:
            fcntl.flock(descriptor, operation)
            is_locked = True
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
        yield is_locked
    finally:
        if is_locked:  # closing would not release it while a forked worker has the descriptor
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
