"""What fp8rt raises."""

import enum


class Status(enum.IntEnum):
    """Why a call failed. The values are those of `fp8rt_status`."""

    OK = 0
    INVALID = 1
    UNSUPPORTED = 2
    OUT_OF_MEMORY = 3
    UNAVAILABLE = 4
    COMPILE_FAILED = 5
    DEVICE_FAILED = 6
    FILE_FAILED = 7
    CANCELLED = 8
    INTERNAL = 9


class Error(Exception):
    """A failure, with a message that names the cause and a `status` that classifies it."""

    def __init__(self, message: str, status: Status = Status.INVALID) -> None:
        super().__init__(message)
        self.status = status


class OutOfMemoryError(Error, MemoryError):
    """An `Error` that code which knows only Python's own exceptions can catch too."""
