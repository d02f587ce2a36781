"""Compiles the shipped recipes for H100s, with no GPU, and counts what the programs do.

    pip install "jax[cuda13]"
    JAX_PLATFORMS=cpu python -m tools.traffic    # every recipe, for one GPU and for eight
    JAX_PLATFORMS=cpu python -m tools.traffic fusion --kernels=20 [--set train.batch_size=256]

These are counts and not timings. Each kernel is taken to read its operands whole and to write its
results once, as if there were no cache. Nothing is autotuned.
"""

import argparse
import functools
import itertools
import math
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ascjax import Config, recipe
from ascjax.evaluation.tables import Table
from ascjax.inference.engine import forward
from ascjax.machine import backend, runtime
from ascjax.machine.parallel import DEVICES
from ascjax.recipes import shipped_names
from ascjax.system.progress import say
from ascjax.training.step import Constants, learner_of, state_of, sweep_steps, train_steps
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
_WORK = ["step", "range", "predict"]
_WRAPPERS = {"while", "body", "eval_jaxpr", "closed_call", "checkpoint"}
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


class Kernel(NamedTuple):
    operation: str
    result: str
    source: str
    read: int
    written: int


class Program(NamedTuple):
    """`inputs` are one device's, which takes `examples` in a step."""

    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    examples: int


def program_of(config: Config, work: str, gpus: int) -> Program:
    learner, size = learner_of(config, CLASSES), config.train.batch_size // gpus
    whole = learner.network.shapes()
    trained = learner.network.split(whole)[1] if config.caches_features else whole
    state = jax.eval_shape(functools.partial(state_of, learner), trained)
    if work == "predict":
        network = learner.network
        size = runtime.inference_batches(network.samples, True)[0]
        audio = jax.ShapeDtypeStruct((size, network.samples), np.float32)
        return Program(functools.partial(forward, network), (network.shapes(), audio), size)
    batches = jax.tree.map(lambda x: x[0], random_batch(config, gpus, runtime.steps_per_dispatch()))
    constants, stop = Constants(np.int32(0), np.float32(1), np.int32(1)), np.int32(1)
    if work == "step":
        return Program(
            functools.partial(train_steps, learner), (state, batches, constants, stop), size
        )
    count = config.range_test.sweeps
    states = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), state)
    inputs = states, [batches] * count, constants._replace(sweep=np.arange(count, dtype="i")), stop
    return Program(functools.partial(sweep_steps, learner), inputs, count * size)


def compiled(program: Program, gpus: int, donates: bool) -> jax.stages.Compiled:
    """Every device is given the same inputs here, which leaves the program as it would be."""
    chips = topologies.get_topology_desc("", "cuda", target_config=H100, topology=f"1x1x{gpus}")
    mesh, whole = Mesh(chips.devices, (DEVICES.axis_name,)), PartitionSpec()
    on_each = jax.shard_map(
        program.function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
    )
    options = {"in_shardings": NamedSharding(mesh, whole), "donate_argnums": (0,) * donates}
    return jax.jit(on_each, **options).lower(*program.inputs).compile({"xla_gpu_autotune_level": 0})


def _bytes(shapes: str) -> int:
    """The size of an HLO type such as `(bf16[8,32], f32[])`. `u8` is a library's scratch space."""
    return sum(
        math.prod(map(int, re.findall(r"\d+", sizes))) * max(1, int(bits or 8) // 8)
        for kind, bits, sizes in re.findall(r"([a-z]+)(\d*)\[([\d,]*)\]", shapes)
        if kind + bits != "u8"
    )


def kernels_of(program: str) -> list[Kernel]:
    """The kernels of one step: the body of the loop over steps, or else the whole program."""
    types, kernels, body = {}, [], program.split("ENTRY")[1]
    if loop := re.search(r" while\(.*body=(%[\w.-]+)", body):
        body = program.split(f"\n{loop[1]} (")[1].split("\n}")[0]
    for name, result, operation, operands, rest in _INSTRUCTION.findall(body):
        types[name] = result
        if operation not in _FREE:
            read = sum(_bytes(types[x]) for x in set(re.findall(r"%([\w.-]+)", operands)))
            if "dynamic_slice" in rest or "dynamic-slice" in operation:
                # A slice reads only what it writes. The start of a background one does neither.
                read, result = (0, "") if operation.endswith("start") else (_bytes(result), result)
            source = "".join(re.findall(r'op_name="([^"]*)"', rest))
            layers = "/".join(
                dict.fromkeys(
                    x
                    for x in source.split("/")[2:]
                    if not {"(", "."} & set(x) and x not in _WRAPPERS
                )
            )
            side = "backward " * ("transpose(" in source)
            shape = re.sub(r"\{[^}]*\}|/\*.*?\*/", "", result)
            kernels.append(Kernel(operation, shape, side + layers, read, _bytes(result)))
    return kernels


def counted(config: Config, work: str, gpus: int, listed: int) -> list[str]:
    """A row of the table. It also prints the `listed` largest kernels."""
    with backend.target("cuda"):
        program = program_of(config, work, gpus)
        executable = compiled(program, gpus, donates=work != "predict")
    text, per_example = executable.as_text() or "", 1e6 * program.examples
    kernels = sorted(kernels_of(text), key=lambda k: -k.read - k.written)
    if rows := [
        [f"{k.read / per_example:.2f}", f"{k.written / per_example:.2f}", k.result[:48], k.source]
        for k in kernels[:listed]
    ]:
        Table(
            "The largest kernels, in MB an example", ["Read", "Written", "Result", "From"], rows
        ).print()
    # The host need not wait at each turn of a loop whose length the compiler knows.
    loops = [line for line in text.splitlines() if " while(" in line]
    return [
        f"{sum(k.read + k.written for k in kernels) / per_example:,.1f}",
        str(len(kernels)),
        str(sum("known_trip_count" not in line for line in loops)),
        f"{executable.memory_analysis().temp_size_in_bytes / 1e9:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=shipped_names())
    parser.add_argument("--set", nargs="+", default=[], metavar="FIELD=VALUE")
    parser.add_argument("--gpus", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--work", nargs="+", choices=_WORK, default=_WORK)
    parser.add_argument("--kernels", type=int, default=0, help="how many of the largest to list")
    options, rows, failed = parser.parse_args(), [], False
    for name, work, gpus in itertools.product(options.recipes, options.work, options.gpus):
        config = recipe(name).override(dict(x.split("=", 1) for x in options.set))
        # Each GPU predicts alone, and a recipe with a learning rate runs no range test.
        if (work == "predict" and gpus > 1) or (work == "range" and config.train.learning_rate):
            continue
        try:
            rows.append([name, work, str(gpus), *counted(config, work, gpus, options.kernels)])
            say(" ".join(rows[-1]))
        except jax.errors.JaxRuntimeError as error:
            failed = True
            say(f"{name} {work} on {gpus} did not compile: {error}")
    header = ["Recipe", "Work", "GPUs", "MB an example", "Kernels", "Waiting loops", "Scratch GB"]
    Table("Compiled for H100s", header, rows).print()
    sys.exit(failed)


if __name__ == "__main__":
    main()
