"""Several trainer processes as one. Process 0 decides everything, and the others mirror it.

JAX needs every process to run the same device computations in the same order. So process 0
broadcasts each call on its learner before making it, and the others make it too. Only process 0
listens, reads the dataset and weights, or writes files, and its settings are everyone's.
"""

import dataclasses
import inspect
import io
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all

from tandem_rl import flags
from tandem_rl.config import Config
from tandem_rl.console import say
from tandem_rl.model.prefix_tree import Batch, Pack, bucket, pad

_KINDS = {"Batch": Batch, "Pack": Pack}
_turn = threading.Lock()  # held while process 0 announces a call and makes it


@contextmanager
def joined(config: Config) -> Iterator[Config]:
    """Joins the other trainer processes, if there are any, and ends them when process 0 ends."""
    if not config.coordinator:
        yield config
        return
    say(f"waiting up to 5 minutes for all trainer processes to meet at {config.coordinator}")
    jax.config.update("jax_enable_preemption_service", False)  # SIGTERM is the trainer's to handle
    # JAX 0.12 deadlocks on CPUs unless the processes' compiled programs are identical. So they must
    # not record where they were called from, or be found in one process's cache and not another's.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        jax.distributed.initialize(
            None if config.coordinator == "auto" else config.coordinator,
            config.num_processes,
            config.process_id,
            heartbeat_timeout_seconds=max(int(config.heartbeat_timeout_secs), 10),
        )
    except ValueError as error:
        sys.exit(f"error: {error} Give --coordinator HOST:PORT, --num_processes and --process_id")
    config = flags.from_dict(
        json.loads(_broadcast(json.dumps(dataclasses.asdict(config)).encode()))
    )
    if jax.process_index() == 0:
        threading.Thread(target=_keep_alive, daemon=True).start()
    else:  # when a whole job is stopped, process 0 needs the others in order to save
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: signal.signal(number, signal.SIG_DFL))
    try:
        yield config
    except SystemExit as end:
        if jax.process_index() == 0:
            _turn.acquire()  # for good: nothing may follow this
            _announce("exit", (end.code,))
        raise
    except BaseException:
        _abandon()


class Mirror:
    """Stands in for `target` on process 0. Arguments are JSON values, arrays and batches."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        if not inspect.ismethod(member := getattr(self._target, name)):
            return member

        def mirrored(*args: Any) -> Any:
            with _turn:
                _announce(name, args)
                return member(*args)

        return mirrored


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


def _keep_alive() -> None:
    """While process 0 waits for rollouts or a disk, the others' wait must not time out."""
    try:
        while True:
            time.sleep(2)
            with _turn:
                _announce("", ())
    except BaseException:
        _abandon()


def _abandon() -> NoReturn:
    """JAX's orderly shutdown would wait for processes that are stuck or dead."""
    traceback.print_exc()
    os._exit(1)


def _announce(name: str, args: tuple) -> None:
    if jax.process_count() > 1:
        arrays = io.BytesIO()
        header = json.dumps([name, _flatten(args, arrays)]).encode()
        _broadcast(header + b"\n" + arrays.getvalue())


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
