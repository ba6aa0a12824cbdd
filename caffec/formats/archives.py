"""What plans and .npz files share, as zip archives."""

import zipfile

_UNIX = 3


def zip_entry(name: str) -> zipfile.ZipInfo:
    """It tells neither the date nor the system, so that the same contents always give the same bytes."""
    entry = zipfile.ZipInfo(name)
    entry.create_system = _UNIX
    return entry
