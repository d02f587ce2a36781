"""Compiles a train step for an H100, with no GPU, and counts what the compiled program does.

    pip install "jax[cuda12]"
    JAX_PLATFORMS=cpu python -m tools.traffic fusion [--kernels=20] [train.batch_size=256 ...]

These are counts and not timings. Each kernel is taken to read its operands whole and to write its
results once, as if there were no cache. Nothing is autotuned.
"""

import argparse
import math
import re
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ascjax import Config, recipe
from ascjax.evaluation.tables import Table
from ascjax.machine import backend
from ascjax.machine.parallel import DEVICES
from ascjax.training.step import Constants, initial_state, train_step
from ascjax.workflows.benchmark import CLASSES, random_batch

# From NVIDIA's data sheet and the limits of compute capability 9.0.
H100 = """platform_name: "CUDA" dnn_version_info {major: 9 minor: 10}
runtime_version {major: 12 minor: 9}
gpu_device_info {
  cuda_compute_capability {major: 9} core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 85000000000 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}"""
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)$", re.M)
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


class Kernel(NamedTuple):
    operation: str
    result: str
    source: str
    read: int
    written: int


def compiled_step(config: Config) -> jax.stages.Compiled:
    chip = topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x1")
    mesh, whole = Mesh(chip.devices, (DEVICES.axis_name,)), PartitionSpec()
    with backend.target("cuda"):
        state = jax.eval_shape(lambda: initial_state(config, CLASSES, 0))
        batch = jax.tree.map(lambda x: x[0], random_batch(config, 1))
        inputs = state, batch, Constants(np.int32(0), np.float32(1), np.int32(1))
        step = jax.shard_map(
            lambda *given: train_step(*given, config),
            mesh=mesh,
            in_specs=whole,
            out_specs=whole,
            check_vma=False,
        )
        jitted = jax.jit(step, in_shardings=NamedSharding(mesh, whole), donate_argnums=0)
        return jitted.lower(*inputs).compile({"xla_gpu_autotune_level": 0})


def _bytes(shapes: str) -> int:
    """The size of an HLO type such as `(bf16[8,32], f32[])`. `u8` is a library's scratch space."""
    return sum(
        math.prod(map(int, re.findall(r"\d+", sizes))) * max(1, int(bits or 8) // 8)
        for kind, bits, sizes in re.findall(r"([a-z]+)(\d*)\[([\d,]*)\]", shapes)
        if kind + bits != "u8"
    )


def kernels_of(program: str) -> list[Kernel]:
    """The top level of an HLO module. A loop counts as one."""
    types, kernels = {}, []
    for name, result, operation, operands, rest in _INSTRUCTION.findall(program.split("ENTRY")[1]):
        types[name] = result
        if operation not in _FREE:
            read = sum(_bytes(types[x]) for x in set(re.findall(r"%([\w.-]+)", operands)))
            source = "".join(re.findall(r'op_name="([^"]*)"', rest))
            layers = "/".join(
                dict.fromkeys(x for x in source.split("/")[2:] if not {"(", "."} & set(x))
            )
            side = "backward " * ("transpose(" in source)
            shape = re.sub(r"\{[^}]*\}|/\*.*?\*/", "", result)
            kernels.append(Kernel(operation, shape, side + layers, read, _bytes(result)))
    return kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("changes", nargs="*", metavar="FIELD=VALUE")
    parser.add_argument("--kernels", type=int, default=10, help="how many of the largest to list")
    options = parser.parse_args()
    config = recipe(options.recipe).override(dict(x.split("=", 1) for x in options.changes))
    compiled = compiled_step(config)
    program, per_example = compiled.as_text() or "", 1e6 * config.train.batch_size
    kernels = sorted(kernels_of(program), key=lambda k: -k.read - k.written)
    rows = [
        [f"{k.read / per_example:.2f}", f"{k.written / per_example:.2f}", k.result[:48], k.source]
        for k in kernels[: options.kernels]
    ]
    Table(
        "The largest kernels, in MB an example", ["Read", "Written", "Result", "From"], rows
    ).print()
    print(f"MB moved an example: {sum(k.read + k.written for k in kernels) / per_example:.1f}")
    print(f"Kernels a step: {len(kernels)}")
    print(f"Loops, which may wait for the host at each turn: {program.count(' while(')}")
    print(f"Scratch memory: {compiled.memory_analysis().temp_size_in_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
