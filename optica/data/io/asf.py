"""Detection of a truncated ASF (WMV) file.

An ASF file declares one duration for all of its streams, and FFmpeg discards it when much of the
file is missing. The file size in the header identifies truncation in both cases.
"""

import struct
import uuid
from pathlib import Path

from optica.errors import DataError

_FILE_PROPERTIES_GUID = uuid.UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le
_FILE_PROPERTIES = struct.Struct("<40xQ40xI")  # the file size and the flags
_BROADCAST_FLAG = 1  # the file size is not valid
_MAX_HEADER_BYTES = 2**16


def validate_asf_size(path: Path) -> None:
    """Raise a `DataError` if `path` is smaller than the size that its header declares."""
    with path.open("rb") as file:
        header = file.read(_MAX_HEADER_BYTES)
    offset = header.find(_FILE_PROPERTIES_GUID)
    if not 0 <= offset <= len(header) - _FILE_PROPERTIES.size:
        return
    declared_bytes, flags = _FILE_PROPERTIES.unpack_from(header, offset)
    actual_bytes = path.stat().st_size
    if actual_bytes < declared_bytes and not flags & _BROADCAST_FLAG:
        raise DataError(
            f"it is truncated: it has {actual_bytes:,} of its declared {declared_bytes:,} bytes"
        )
