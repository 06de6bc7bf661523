"""Time as the GPU sees it or, if there is none, as the host does."""

from __future__ import annotations

import time
import weakref
from ctypes import c_float, c_void_p

from headrace.runtime import cuda


class Instant:
    """The moment at which all that is now queued on the current stream will have finished."""

    def __init__(self) -> None:
        self._seconds, self._event = time.perf_counter(), None
        if cuda.is_available():
            device = cuda.device()
            with device.current() as driver:
                self._event = driver.get(c_void_p, "cuEventCreate", 0)
                weakref.finalize(self, driver.attempt, "cuEventDestroy_v2", self._event).atexit = False
                driver.call("cuEventRecord", self._event, cuda.stream_finder()(device.index))

    def milliseconds_since(self, earlier: Instant) -> float:
        """Waits until this moment has come."""
        if self._event is None:
            return (self._seconds - earlier._seconds) * 1e3
        cuda.driver().call("cuEventSynchronize", self._event)
        return cuda.driver().get(c_float, "cuEventElapsedTime", earlier._event, self._event)
