"""What the operating systems do differently. `posix` says what each name means, and `windows` has the same names."""

import sys

if sys.platform == "win32":
    from caffec.system import windows as _own
else:
    from caffec.system import posix as _own

HANGUP = _own.HANGUP
USER_VARIABLE = _own.USER_VARIABLE
HAS_SHELL = _own.HAS_SHELL
STREAM_SETTINGS = _own.STREAM_SETTINGS

at_fork = _own.at_fork
yield_core = _own.yield_core
native_yield = _own.native_yield
allowed_cores = _own.allowed_cores
memory_bytes = _own.memory_bytes

read_at = _own.read_at
write_at = _own.write_at
sync = _own.sync
try_lock = _own.try_lock
unlock = _own.unlock
mappable = _own.mappable
release_pages = _own.release_pages
is_in_use = _own.is_in_use
