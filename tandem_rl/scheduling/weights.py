"""Which weights each worker is sent: the changes if it has the version before, or else all.

Publishing only records a version. Its changes are worked out on all the host's cores when the
first worker needs them, while the trainer goes on and earlier tensors are on the wire.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from zlib_ng.zlib_ng import crc32

from comms import DELTA_THREADS, Arrays, Tensor, WeightsMessage


def whole(name: str, tensor: np.ndarray) -> Tensor:
    return Tensor(name, {"values": tensor})


def difference(name: str, old: np.ndarray, new: np.ndarray) -> Tensor:
    """The values that changed and the gaps between them, or the whole tensor if that is smaller."""
    break_even = new.itemsize / (new.itemsize + 1)
    # As integers, NaN equals itself and -0.0 differs from 0.0.
    before, after = (np.ravel(x).view(f"u{x.itemsize}") for x in (old, new))
    # A sample shows cheaply whether a large tensor has changed too much for a delta.
    if new.size < 2**16 or np.mean(before[::1009] != after[::1009]) < break_even:
        changed = before != after
        changed[::255] = True  # so that every gap fits in a byte
        at = np.flatnonzero(changed)
        if len(at) < break_even * new.size:
            arrays = {"gaps": np.diff(at, prepend=0).astype(np.uint8), "values": np.ravel(new)[at]}
            return Tensor(name, arrays, crc32(after.data))
    return whole(name, new)


class _Version:
    def __init__(self, number: int, tensors: Arrays, before: Arrays) -> None:
        self.number = number
        self.tensors = tensors
        self._before = dict(before)
        self._changes: dict[str, Future[Tensor]] = {}
        self._lock = threading.Lock()

    def change(self, name: str) -> Tensor:
        """Each is worked out once, however many workers need it."""
        with self._lock:
            if not self._changes:
                cores = ThreadPoolExecutor(DELTA_THREADS)
                for each, new in self.tensors.items():
                    old = self._before.pop(each)
                    self._changes[each] = cores.submit(difference, each, old, new)
                cores.shutdown(wait=False)
        return self._changes[name].result()


@dataclass
class Recipient:
    version: int | None = None  # that this worker was last sent


class Publisher:
    def __init__(self, frozen: Arrays) -> None:
        """`frozen` is what is not trained, which each worker is sent once."""
        self._frozen = frozen
        self._latest = _Version(-1, {}, {})
        self._lock = threading.Lock()
        self._bytes = 0
        self._seconds = 0.0

    def publish(self, number: int, tensors: Arrays) -> None:
        """The arrays must never change."""
        if number != self._latest.number:
            self._latest = _Version(number, tensors, self._latest.tensors)

    def take_sent(self) -> dict[str, float]:
        """What has been sent since the last call, summed over the workers."""
        with self._lock:
            sent = {"bytes_synced": self._bytes, "sync_seconds": self._seconds}
            self._bytes = 0
            self._seconds = 0.0
        return sent

    def catch_up(self, worker: Recipient) -> Iterator[Tensor | WeightsMessage]:
        """What a worker lacks, decided when its turn comes, so that a slow one skips versions."""
        latest = self._latest
        if latest.number < 0 or worker.version == latest.number:
            return
        tensors = self._frozen | latest.tensors if worker.version is None else latest.tensors
        is_next = worker.version == latest.number - 1
        worker.version = latest.number
        for name, tensor in tensors.items():
            started = time.monotonic()
            message = latest.change(name) if is_next else whole(name, tensor)
            yield message
            with self._lock:
                self._bytes += sum(array.nbytes for array in message.arrays.values())
                self._seconds += time.monotonic() - started
        yield WeightsMessage(latest.number, {})
