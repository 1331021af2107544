"""Makes files that lie only in memory, and have no name in any folder.

A Python that was built against an old C library, as conda-forge's is, lacks `os.memfd_create` and these constants.
"""

import fcntl
import os

from .libc import checked, libc

MFD_CLOEXEC = 1
MFD_ALLOW_SEALING = 2
F_ADD_SEALS = 1033
F_SEAL_SEAL = 1
F_SEAL_SHRINK = 2
F_SEAL_GROW = 4


def make_memfd(label: str, size: int) -> int:
    """Returns a new file's descriptor. Its size is sealed, since a process that read beyond its end would be killed."""
    descriptor = checked(libc.memfd_create(label.encode(), MFD_CLOEXEC | MFD_ALLOW_SEALING))
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
