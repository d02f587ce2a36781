"""A recipe's layers, parameters and multiply-accumulates, from its traced program."""

import collections
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict

from ascjax.config import Config
from ascjax.machine import backend
from ascjax.models.network import Network, Variables, parameter_count
from ascjax.training.step import learner_of
from ascjax.workflows.macs import products

# These are the limits of DCASE's low-complexity task, the second for one second of audio.
LIMIT_BYTES, LIMIT_MACS = 128_000, 30_000_000


def _views(network: Network) -> Any:
    return jax.eval_shape(network.views_of, jax.ShapeDtypeStruct((1, network.samples), np.float32))


def _layers(network: Network, variables: Variables) -> list[dict[str, Any]]:
    """A row for each module that has parameters or products of its own, in the order of calls."""
    outputs: dict[tuple[str, ...], list[int]] = {}

    def record(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        outputs.setdefault(path := context.module.path, [])
        with jax.named_scope(f"layer#{list(outputs).index(path)}"):
            result = call(*args, **kwargs)
        for array in jax.tree.leaves(result)[:1]:
            outputs[path] = list(np.shape(array)[1:])
        return result

    with backend.target(backend.PLAIN), nn.intercept_methods(record):
        traced = jax.make_jaxpr(network.apply)(variables, _views(network))
    paths, macs, sizes = list(outputs), collections.Counter[Any](), collections.Counter[Any]()
    for scope, count in products(traced.jaxpr):
        macs[paths[int(re.findall(r"layer#(\d+)", scope)[-1])]] += count
    for path, leaf in flatten_dict(variables["params"]).items():
        sizes[path[:-1]] += leaf.size
    return [
        {
            "name": "/".join(path) or network.part.name,
            "output": outputs.get(path, []),
            "parameters": sizes[path],
            "macs": macs[path],
        }
        for path in dict.fromkeys([*paths, *sizes])
        if sizes[path] or macs[path]
    ]


def describe(config: Config, classes: int = 10) -> dict[str, Any]:
    """MACs are for one segment, and count convolutions and products but not the front end."""
    network = config.network(classes)
    layers = _layers(network, variables := network.shapes())
    macs = sum(layer["macs"] for layer in layers)
    halved = config.train.save_dtype == "float16"
    size = sum(
        leaf.size * (2 if halved and path[-1].key == "kernel" else 4)
        for path, leaf in jax.tree.leaves_with_path(variables["params"])
    )
    per_second = round(macs / config.audio.segment_seconds)
    return {
        "name": config.name,
        "classes": classes,
        "parameters": parameter_count(variables),
        "macs": macs,
        "macs_per_second": per_second,
        "parameter_bytes": size,
        "within_dcase_limits": size <= LIMIT_BYTES and per_second <= LIMIT_MACS,
        "layers": layers,
    }


def training_flops(config: Config, classes: int = 10) -> int:
    """The plain formulas' FLOPs to train on one example: the forward and the backward pass."""
    learner = learner_of(config, classes)
    network = replace(learner.network, samples=config.crop_samples)

    run: Any = network.head if config.caches_features else network.apply

    def total(params: Any, variables: Variables, views: Any) -> jax.Array:
        trainable = {**variables, "params": learner.optimizer.trainable(params)}
        return run(trainable, views)[0][0].sum()

    with backend.target(backend.PLAIN):
        variables = learner.network.shapes()
        views = network.encoder_shapes()[0] if config.caches_features else _views(network)
        traced = jax.make_jaxpr(jax.grad(total))(variables["params"], variables, views)
    return 2 * sum(macs for _, macs in products(traced.jaxpr))
