"""Several trainer processes as one. Process 0 decides everything, and the others mirror it.

JAX needs every process to run the same device computations in the same order. So process 0
broadcasts each call on its learner before making it, and the others make it too. Only process 0
listens, reads the dataset and weights, or writes files.
"""

import inspect
import io
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all

from tandem_rl.batching import Batch, Pack, bucket, pad
from tandem_rl.config import Config
from tandem_rl.console import say

_KINDS = {"Batch": Batch, "Pack": Pack}
_IDLE_SECS = 2


@contextmanager
def joined(config: Config) -> Iterator[None]:
    """Joins the other trainer processes, if there are any, and ends them when process 0 ends."""
    if not config.coordinator:
        yield
        return
    say(f"waiting up to 5 minutes for all trainer processes to meet at {config.coordinator}")
    jax.config.update("jax_enable_preemption_service", False)  # SIGTERM is the trainer's to handle
    try:
        jax.distributed.initialize(
            None if config.coordinator == "auto" else config.coordinator,
            config.num_processes,
            config.process_id,
            heartbeat_timeout_seconds=max(int(config.heartbeat_timeout_secs), 10),
        )
    except ValueError as error:
        sys.exit(f"error: {error} Give --coordinator HOST:PORT, --num_processes and --process_id")
    if jax.process_index() > 0:  # when a whole job is stopped, process 0 needs us in order to save
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: signal.signal(number, signal.SIG_DFL))
    try:
        yield
    except SystemExit as end:
        if jax.process_index() == 0:
            _tell("exit", (end.code,))
        raise
    except BaseException:  # JAX's orderly shutdown would wait for processes that are stuck or dead
        traceback.print_exc()
        os._exit(1)


class Mirror:
    """Stands in for `target` on process 0. Arguments are JSON values, arrays and batches."""

    def __init__(self, target: Any) -> None:
        self._target, self._last = target, time.monotonic()

    def __getattr__(self, name: str) -> Any:
        if not inspect.ismethod(member := getattr(self._target, name)):
            return member

        def mirrored(*args: Any) -> Any:
            _tell(name, args)
            return member(*args)

        return mirrored

    def keep_alive(self) -> None:
        """Call while waiting, or the others' wait for the next call would time out."""
        if time.monotonic() - self._last > _IDLE_SECS:
            _tell("", ())
            self._last = time.monotonic()


def _tell(name: str, args: tuple) -> None:
    if jax.process_count() > 1:
        arrays = io.BytesIO()
        header = json.dumps([name, _flatten(args, arrays)]).encode()
        _broadcast(header + b"\n" + arrays.getvalue())


def follow(target: Any) -> int:
    """What the other processes do. Returns process 0's exit status."""
    while True:
        stream = io.BytesIO(_broadcast(b""))
        name, described = json.loads(stream.readline())
        args = _rebuild(described, stream)
        if name == "exit":
            return args[0]
        if name:
            getattr(target, name)(*args)


def _broadcast(data: bytes) -> bytes:
    high, low = broadcast_one_to_all(np.array(divmod(len(data), 2**30), np.int32)).tolist()
    size = high * 2**30 + low
    padded = pad(np.frombuffer(data, np.uint8), bucket(size, 4096), np.uint8)
    return broadcast_one_to_all(padded.view(np.int32)).tobytes()[:size]


def _flatten(value: Any, arrays: io.BytesIO) -> Any:
    if isinstance(value, np.ndarray):
        np.save(arrays, value, allow_pickle=False)
        return ["array"]
    if isinstance(value, tuple):
        return [type(value).__name__, *(_flatten(item, arrays) for item in value)]
    return value


def _rebuild(value: Any, arrays: io.BytesIO) -> Any:
    if not isinstance(value, list):
        return value
    if value == ["array"]:
        return np.load(arrays, allow_pickle=False)
    items = [_rebuild(item, arrays) for item in value[1:]]
    return _KINDS[value[0]](*items) if value[0] in _KINDS else tuple(items)
