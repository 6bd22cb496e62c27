"""Which failures are worth another attempt, how long to wait for it, and the error once we give up."""

from __future__ import annotations

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from dask_weights.errors import CancelledError, NotFoundError, StorageError, WeightsError
from dask_weights.progress import RETRY, TaskContext
from dask_weights.storage.base import Policy
from dask_weights.storage.secrets import redact

T = TypeVar("T")

THROTTLED = "throttled"  # 429, 503
SERVER = "server"  # any other answer that blames the server
CONNECTION = "connection"
TRUNCATED = "truncated"
TIMEOUT = "timeout"
EXPIRED = "expired"  # a signed URL or a session token
DIGEST = "digest"  # bytes came, and were damaged
FAILOVER = "failover"  # one copy failed for good and another took over

PIECE = 1 << 20  # this much progress renews the allowance of a request
FIRST_WAIT = 0.03
LONGEST_WAIT = 10.0
LONGEST_DEADLINE = 20.0
STOP_POLL = 0.1  # how soon a waiting request notices that the load was stopped, or that it is behind

_RETRIED = {408: TIMEOUT, 425: SERVER, 429: THROTTLED, 503: THROTTLED}
_CONNECTION_ERRORS = ("Connection", "HTTPException", "HTTPClient", "ServiceRequest", "ServiceResponse")
_S3FS_ERRNOS: dict[object, str] = {errno.EBUSY: THROTTLED, getattr(errno, "EREMOTEIO", errno.EIO): SERVER}
_LASTING = {errno.EACCES, errno.EPERM, errno.EINVAL, errno.ELOOP, errno.ENAMETOOLONG, errno.EROFS}


class Fault(Exception):
    """One attempt failed. With a `cause` it may pass; without, it is final and becomes a `kind`."""

    def __init__(
        self, reason: str, cause: str | None = None, kind: type[WeightsError] = StorageError, wait: float = 0
    ) -> None:
        super().__init__(reason)
        self.reason, self.cause, self.kind, self.wait = reason, cause, kind, wait


class OutlivedError(Fault):
    """The client ended a request for its age alone. That is no failure, and the next one gets longer."""


class TransientError(StorageError):
    """The retries ran out on a failure that may yet pass."""

    cause: str = CONNECTION
    wait: float = 0


def request_deadline(policy: Policy) -> float:
    """Short enough that a stalled request is tried again a few times before the load is given up."""
    return min(policy.timeout / 4, LONGEST_DEADLINE)


def cause_of_status(status: int) -> str | None:
    """None if another attempt would get the same HTTP status."""
    return _RETRIED.get(status) or (SERVER if status >= 500 and status not in (501, 505) else None)


def classify(error: Exception) -> Fault:
    """A fresh Fault: the original and its chain may quote a URL or a header, so they are left behind."""
    if isinstance(error, Fault):
        return Fault(error.reason, error.cause, error.kind, error.wait)
    if isinstance(error, TransientError):
        return Fault(str(error), error.cause, wait=error.wait)
    if isinstance(error, WeightsError):
        return Fault(str(error), kind=type(error))
    if isinstance(error, FileNotFoundError | NotADirectoryError) or _status(error) == 404:
        return Fault("it does not exist", kind=NotFoundError)
    if isinstance(error, IsADirectoryError):
        return Fault("it is a folder, not a file", kind=NotFoundError)
    return Fault(f"{type(error).__name__}: {error}".removesuffix(": "), _cause(error))


def _status(error: Exception) -> int | None:
    """The HTTP status in an error of Azure's library, the hub's, or gcsfs."""
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None) or getattr(error, "code", None)
    return status if isinstance(status, int) and 400 <= status < 600 else None


def _cause(error: Exception) -> str | None:
    if status := _status(error):
        return cause_of_status(status)
    # By name, as aiohttp, botocore and ssl need not be imported to be recognised.
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    if "Certificate" in names or "CertVerification" in names or "CERTIFICATE_VERIFY" in str(error):
        return None
    if "Timeout" in names:
        return TIMEOUT
    if any(word in names for word in ("Payload", "Incomplete", "ResponseStreaming")):
        return TRUNCATED
    if isinstance(error, PermissionError) or getattr(error, "errno", None) in _LASTING:
        return None
    if cause := _S3FS_ERRNOS.get(getattr(error, "errno", None)):
        return cause
    if isinstance(error, OSError) or any(word in names for word in _CONNECTION_ERRORS):
        return CONNECTION
    return None


class Attempts:
    """The retry budget of one request. `what` completes "Cannot ..."."""

    def __init__(self, policy: Policy, context: TaskContext, what: str) -> None:
        self._policy, self._context, self._what = policy, context, what
        self.progressed()

    def progressed(self) -> None:
        self._failures = 0
        self._since = time.monotonic()

    def run(self, action: Callable[[], T]) -> T:
        while True:
            self._context.check()
            try:
                return action()
            except CancelledError:
                raise
            except OutlivedError:
                continue
            except Exception as error:
                fault = classify(error)
            # Outside the handler, so that what is raised has no context.
            self.failed(fault)

    def failed(self, fault: Fault) -> None:
        """Wait for the next attempt, or raise if there is to be none."""
        message = redact(f"Cannot {self._what}: {fault.reason.rstrip('.')}.")
        if fault.cause is None:
            raise fault.kind(message)
        self._failures += 1
        backoff = min(LONGEST_WAIT, FIRST_WAIT * 2 ** min(self._failures - 1, 16))
        # A generator of its own: workers that seeded `random` alike would retry in step.
        wait = fault.wait + backoff * random.SystemRandom().uniform(0.5, 1)
        if self._failures > self._policy.retries:
            advice = f" Gave up after {self._failures} attempts (see `retries`)." * (self._failures > 1)
        elif time.monotonic() + wait - self._since > self._policy.timeout:
            advice = f" Another attempt would come after the `timeout` of {self._policy.timeout:g} s."
        else:
            self._context.add(RETRY + fault.cause)
            self._context.stop.wait(wait)
            return
        error = TransientError(message + advice)
        error.cause, error.wait = fault.cause, fault.wait
        raise error
