"""What a device offers, and how a trainer shares one with its local workers."""

import contextlib
import ctypes
import functools
import importlib
import os
import socket
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import psutil
from jax.sharding import Mesh

import comms
from tandem_rl import flags, local_workers
from tandem_rl.config import Config
from tandem_rl.console import USER_ERROR, UserError, described
from tandem_rl.engine.devices import (
    NEWER_SHARE,
    PREALLOCATE,
    SHARE,
    available,
    mesh_for,
    trainer_devices,
)


def local_worker(config: Config, index: int, share: float) -> local_workers.Launch:
    """`share` is the bytes that it may take, if it takes them from where the trainer does."""
    own = local_workers.settings(config, index)
    variables = {}
    if shares_with_trainer(config, index):
        own["memory_gb"] = share / 1e9
        variables = reserving(config, share)
    if needs_threads(config, index):
        return partial(WorkerThread, own)
    return partial(local_workers.Process, own, variables)


class WorkerThread:
    """A local worker on a thread of the trainer. It ends with the status that a process would."""

    def __init__(self, own: flags.Settings, sock: socket.socket) -> None:
        self._ending = 0, ""
        self._thread = comms.spawn(self._run, own | {"trainer": f"fd:{sock.dup().detach()}"}, sock)

    def end(self) -> tuple[int, str]:
        self._thread.join(local_workers.GRACE_SECS)
        return self._ending

    def _run(self, own: flags.Settings, sock: socket.socket) -> None:
        try:
            with importlib.import_module("rollout_worker").Worker(**own) as worker:
                worker.wait()
        except Exception as error:
            self._ending = USER_ERROR if isinstance(error, UserError) else 1, described(error)
        with sock, contextlib.suppress(OSError):  # in case it never connected
            sock.shutdown(socket.SHUT_RDWR)


@functools.cache
def keep_within(offer: float) -> None:
    """On a CPU, each new shape of episode leaves a compiled program and freed heap in the process.

    Both are given back when it nears its offer. A program that is needed again is read from disk.
    """

    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: None)  # only glibc has it

    def used() -> int:
        return psutil.Process().memory_info().rss

    def watch() -> None:
        limit = 0.85 * offer
        while True:
            time.sleep(0.5)
            if used() > limit:
                trim(0)
            if used() > limit:
                jax.clear_caches()
                trim(0)
                limit = max(0.85 * offer, used() + 0.1 * offer)  # so that it never thrashes

    comms.spawn(watch)


def shares_with_trainer(config: Config, index: int) -> bool:
    """Whether this local worker takes its memory from where the trainer does."""
    found = available(config)
    on_its_device = index < len(found) and found[index] in trainer_devices(found, config)
    return on_its_device or found[0].platform == "cpu"


def needs_threads(config: Config, index: int) -> bool:
    """Whether this local worker could not have its device in a process of its own.

    A TPU belongs to one process. So does most of a GPU, once JAX has preallocated it.
    """
    kind = available(config)[0].platform
    preallocates = os.environ.get(PREALLOCATE, "true").lower() not in ("false", "0")
    return kind == "tpu" or (kind == "gpu" and preallocates and shares_with_trainer(config, index))


def reserving(config: Config, size: float) -> dict[str, str]:
    """The environment in which a process takes `size` bytes of the trainer's GPU, all at once.

    JAX never gives memory back, so the trainer might otherwise come to hold the worker's part.
    """
    device = mesh_for(config).local_devices[0]
    if device.platform != "gpu" or not device.memory_stats():  # JAX then reserves nothing
        return {}
    name = NEWER_SHARE if NEWER_SHARE in os.environ else SHARE
    ours = float(os.environ.get(name, 0.75))  # which gave this process its bytes_limit
    theirs = ours * min(size / device.memory_stats()["bytes_limit"], 1)
    return {PREALLOCATE: "true", name: f"{theirs:.4f}"}


def memory(config: Config, mesh: Mesh) -> float:
    """The bytes that each device offers. A host's CPU devices share its memory."""
    if config.memory_gb:
        return config.memory_gb * 1e9
    device = mesh.local_devices[0]
    if device.platform == "cpu":
        return min([psutil.virtual_memory().total, *container_limits()]) / len(mesh.local_devices)
    if not (stats := device.memory_stats()):
        raise UserError(f"{device.device_kind} does not say what memory it has; give --memory_gb")
    return stats["bytes_limit"] - stats["bytes_in_use"]


def container_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits of this process's control group and of those above it, in v1 or v2."""
    listing = root / "proc/self/cgroup"
    if not listing.exists():
        return
    for line in listing.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        path = Path(group.lstrip("/"))
        for each in (path, *path.parents):
            with contextlib.suppress(OSError, ValueError):  # it has no limit, or "max"
                yield int((root / "sys/fs/cgroup" / controller / each / name).read_text())
