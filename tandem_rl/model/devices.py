"""Which devices a process uses, and the process-wide settings that the two scripts make."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

import comms
from tandem_rl.config import Config
from tandem_rl.console import UserError
from tandem_rl.model.placement import AXIS

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_NEWER_SHARE = "XLA_CLIENT_MEM_FRACTION"


def prepare(kind: str = "auto") -> None:
    """For a process that is Tandem's own. It must come before JAX first touches a device."""
    # By default JAX takes 75% of a GPU at once, and never more. Take up to 90%, as it is needed.
    os.environ.setdefault(_PREALLOCATE, "false")
    if _NEWER_SHARE not in os.environ:  # JAX refuses to be told in both spellings
        os.environ.setdefault(_SHARE, "0.9")
    if kind == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with contextlib.suppress(OSError):  # with nowhere to write, it compiles every time
            folder = comms.user_folder("XDG_CACHE_HOME", "~/.cache")
            jax.config.update("jax_compilation_cache_dir", str(folder / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if platform.libc_ver()[0] == "glibc":
        _keep_memory()


def _keep_memory() -> None:
    """glibc hands big blocks back to the kernel, and each step would fault them in again."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink the heap
    mallopt(-4, 0)  # M_MMAP_MAX: take large blocks from the heap too
    mallopt(-8, 1)  # M_ARENA_MAX: all threads share one heap
    with contextlib.suppress(MemoryError):
        np.empty(2**33, np.uint8)  # takes no memory, but NumPy marks that much heap for huge pages


def _found(config: Config) -> list[Any]:
    try:
        return jax.devices(None if config.platform == "auto" else config.platform)
    except RuntimeError:
        raise UserError(
            f"--platform {config.platform} has no device here; JAX found {jax.devices()}. "
            "Install Tandem's cuda or tpu extra, or choose another platform"
        ) from None


def trainer_devices(found: list[Any], config: Config) -> list[Any]:
    """The last devices, so that local workers, which count from 0, get others when they can."""
    count = config.mesh_fsdp or len(found)
    spare = len(found) - config.local_workers
    alone = not config.coordinator
    if not config.mesh_fsdp and alone and found[0].platform != "cpu" and 0 < spare < count:
        count = 1 << (spare.bit_length() - 1)  # weights divide evenly by powers of two
    if count > len(found) or (not alone and count < len(found)):
        raise UserError(f"--mesh_fsdp {count} does not fit the {len(found)} devices: {found}")
    return found[-count:]


def worker_devices(found: list[Any], config: Config, index: int) -> list[Any]:
    """Worker i takes the i-th device, or the i-th set of --mesh_fsdp devices."""
    count = config.mesh_fsdp or 1
    lone_cpu = len(found) == 1 and found[0].platform == "cpu"  # a host's CPU is there to share
    if config.worker_index is None or lone_cpu:
        index %= max(len(found) // count, 1)
    if (index + 1) * count > len(found):
        raise UserError(
            f"--worker_index {index} with {count} device(s) a worker is beyond the {len(found)} "
            f"found: {found}. Use a lower --worker_index or --mesh_fsdp"
        )
    return found[index * count : (index + 1) * count]


def mesh_for(config: Config, worker_index: int | None = None) -> Mesh:
    """The trainer's devices, or those of the worker with this index."""
    if worker_index is None:
        chosen = trainer_devices(_found(config), config)
    else:
        chosen = worker_devices(_found(config), config, worker_index)
    return Mesh(np.array(chosen), (AXIS,))


def first() -> Mesh:
    return Mesh(np.array(jax.devices()[:1]), (AXIS,))


def shares_with_trainer(config: Config, index: int) -> bool:
    """Whether this local worker takes its memory from where the trainer does."""
    found = _found(config)
    on_its_device = index < len(found) and found[index] in trainer_devices(found, config)
    return on_its_device or found[0].platform == "cpu"


def needs_threads(config: Config, index: int) -> bool:
    """Whether this local worker could not have its device in a process of its own.

    A TPU belongs to one process. So does most of a GPU, once JAX has preallocated it.
    """
    kind = _found(config)[0].platform
    preallocates = os.environ.get(_PREALLOCATE, "true").lower() not in ("false", "0")
    return kind == "tpu" or (kind == "gpu" and preallocates and shares_with_trainer(config, index))


def reserving(config: Config, size: float) -> dict[str, str]:
    """The environment in which a process takes `size` bytes of the trainer's GPU, all at once.

    JAX never gives memory back, so the trainer might otherwise come to hold the worker's part.
    """
    device = mesh_for(config).local_devices[0]
    if device.platform != "gpu":
        return {}
    name = _NEWER_SHARE if _NEWER_SHARE in os.environ else _SHARE
    ours = float(os.environ.get(name, 0.75))  # which gave this process its bytes_limit
    theirs = ours * min(size / device.memory_stats()["bytes_limit"], 1)
    return {_PREALLOCATE: "true", name: f"{theirs:.4f}"}


def describe(mesh: Mesh) -> str:
    return ", ".join(f"{d.platform}:{d.id}" for d in mesh.devices.flat)


def memory(config: Config, mesh: Mesh) -> float:
    """The bytes that each device offers. A host's CPU devices share its memory."""
    if config.memory_gb:
        return config.memory_gb * 1e9
    if stats := mesh.local_devices[0].memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return min([psutil.virtual_memory().total, *container_limits()]) / len(mesh.local_devices)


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
