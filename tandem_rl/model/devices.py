"""Which devices a process uses, and the one rule that spreads arrays over them."""

import contextlib
import ctypes
import os
import platform
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tandem_rl.config import Config
from tandem_rl.console import UserError, warn


def sharding(mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
    """The rule: split the first axis that the devices divide. If none does, each has a copy."""
    axis = next((i for i, size in enumerate(shape) if size % mesh.size == 0), None)
    spec = [] if axis is None or mesh.size == 1 else [None] * axis + ["fsdp"]
    return NamedSharding(mesh, PartitionSpec(*spec))


def split(mesh: Mesh, tree: Any) -> Any:
    """Applies the rule inside a compiled function. Gradients come back split the same way."""
    if mesh.size == 1:
        return tree
    return jax.tree.map(
        lambda x: jax.lax.with_sharding_constraint(x, sharding(mesh, x.shape)), tree
    )


def place(mesh: Mesh, tree: Any) -> Any:
    """Host arrays to devices. Each device is sent its own part only."""

    def put(x: np.ndarray) -> jax.Array:
        if mesh.size == 1:
            return jax.device_put(x, sharding(mesh, x.shape))
        return jax.make_array_from_callback(x.shape, sharding(mesh, x.shape), x.__getitem__)

    return jax.tree.map(put, tree)


class Uploader:
    """Places one version of the weights after another. Frozen tensors go up only once."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._held = mesh, dict[str, tuple[np.ndarray, jax.Array]]()

    def __call__(self, tensors: dict[str, np.ndarray]) -> dict[str, jax.Array]:
        for name, tensor in tensors.items():
            if name not in self._held or self._held[name][0] is not tensor:
                self._held[name] = tensor, place(self._mesh, tensor)
        return {name: self._held[name][1] for name in tensors}


def to_host(mesh: Mesh, x: jax.Array) -> np.ndarray:
    """With several processes, all of them must call this."""
    if not x.is_fully_addressable:
        x = jax.jit(_same, out_shardings=NamedSharding(mesh, PartitionSpec()))(x)
    elif mesh.size > 1 or mesh.devices.flat[0].platform != "cpu":
        x = jnp.copy(x)  # or JAX would keep the host copy for as long as x lives
    return np.asarray(x)


def _same(x: jax.Array) -> jax.Array:
    return x


def prepare(config: Config) -> None:
    """Process-wide settings, which must come before JAX first touches a device."""
    # By default JAX takes most of a GPU at once, and a second process could not start.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if config.platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_default_matmul_precision", "highest")  # GPUs would round float32
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "tandem" / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if platform.libc_ver()[0] == "glibc":
        _keep_memory()


def _keep_memory() -> None:
    """glibc hands big blocks back to the kernel, and each step would fault them in again."""
    mallopt, trim_threshold, mmap_max, arena_max = ctypes.CDLL(None).mallopt, -1, -4, -8
    for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
        mallopt(option, value)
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
    mesh = Mesh(np.array(chosen), ("fsdp",))
    jax.config.update("jax_default_device", mesh.local_devices[0])
    return mesh


def describe(mesh: Mesh) -> str:
    return ", ".join(f"{d.platform}:{d.id}" for d in mesh.devices.flat)


def footprint(tree: Any) -> tuple[int, int]:
    """The bytes of some arrays, and how many of them one device really holds."""
    arrays = {id(x): x for x in jax.tree.leaves(tree)}.values()
    return sum(x.nbytes for x in arrays), sum(x.addressable_data(0).nbytes for x in arrays)


def forward_dtype(config: Config, mesh: Mesh) -> str:
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    return config.dtype if config.dtype != "auto" else "float32" if on_cpu else "bfloat16"


def attention_kernel(mesh: Mesh, dtype: str, head_dim: int) -> Literal["xla", "cudnn"]:
    """cuDNN's fused attention, if on this card it runs and agrees with the plain formula."""
    if mesh.devices.flat[0].platform != "gpu" or dtype != "bfloat16":
        return "xla"
    rng = np.random.default_rng(0)
    q, kv = (rng.normal(size=(mesh.size, 64, h, head_dim)).astype(jnp.bfloat16) for h in (4, 2))
    inputs = place(mesh, (q, kv, np.tri(64, dtype=bool)[None, None].repeat(mesh.size, axis=0)))

    def gradient(kernel: Literal["xla", "cudnn"]) -> np.ndarray:
        def energy(q: jax.Array, kv: jax.Array, mask: jax.Array) -> jax.Array:
            out = jax.nn.dot_product_attention(q, kv, kv, mask=mask, implementation=kernel)
            return jnp.square(out).sum()

        return to_host(mesh, jax.jit(jax.grad(energy))(*inputs)).astype(np.float32)

    try:
        fused, plain = gradient("cudnn"), gradient("xla")
        if np.linalg.norm(fused - plain) < 0.05 * np.linalg.norm(plain):
            return "cudnn"
        reason = "its results differ"
    except (RuntimeError, ValueError, NotImplementedError) as error:
        reason = str(error)
    warn(f"using plain attention, because cuDNN's does not work here: {reason}")
    return "xla"
