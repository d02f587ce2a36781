import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

import ascjax
from ascjax import layers
from ascjax.frontends.views import Views
from ascjax.layers import FactorizedBilinear
from ascjax.machine import backend
from ascjax.workflows.describe import describe
from tests.support import PITCHES, assert_close, tiny, tone


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("fusion", 1_351_562),
        ("fusion_workshop", 1_351_562),
        ("fusion_concat", 1_875_850),
        ("fusion_mfb", 7_649_162),
        ("fusion_expanded", 5_422_730),
        ("spectrogram", 1_049_034),
        ("spectrogram_large", 4_182_922),
        ("waveform", 962_762),
        ("waveform_large", 3_838_346),
    ],
)
def test_parameter_counts(name, count):
    result = describe(ascjax.recipe(name))
    assert result["parameters"] == sum(layer["parameters"] for layer in result["layers"]) == count


def test_resnext_is_torchvisions_size_plus_its_input_norm():
    assert (
        describe(ascjax.recipe("resnext").override({"model.head": ()}))["parameters"] == 22_997_262
    )


def test_macs_count_convolutions_and_dense_layers():
    changes = {"model.widths": (8,), "model.head": ()}
    assert describe(ascjax.recipe("waveform").override(changes))["macs"] == 48_000 * 251 * 8 + 320


def test_compact_is_within_the_challenges_limits():
    result = describe(ascjax.recipe("compact"))
    assert result["parameter_bytes"] <= 128_000 and result["macs_per_second"] <= 30e6


def test_mfb_matches_its_formula_and_has_finite_gradients_at_zero(float64):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 4))
    layer = FactorizedBilinear()
    variables = layer.init(jax.random.key(0), a, b, False)
    first, second = (variables["params"][name] for name in ("first", "second"))
    product = (a @ first["kernel"] + first["bias"]) * (b @ second["kernel"] + second["bias"])
    pooled = np.asarray(product[:, 0::3] + product[:, 1::3] + product[:, 2::3])
    roots = np.sign(pooled) * np.sqrt(np.abs(pooled))
    assert_close(
        layer.apply(variables, a, b, False), roots / np.linalg.norm(roots, axis=1)[:, None], 1e-12
    )
    grads = jax.grad(lambda v: layer.apply(v, a, b, False).sum())(
        jax.tree.map(jnp.zeros_like, variables)
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(grads))


def test_the_gabor_layer_hears_the_same_at_any_recording_level():
    network = tiny("waveform", model__first_layer="gabor", model__dropout=0).network(3)
    variables = network.init_head(key := jax.random.key(0))
    audio = np.stack([tone(hz, 0.24) for hz in PITCHES.values()])
    run = jax.jit(lambda x: network.apply(variables, Views(waveform=x), key))
    loud, quiet = (run(level * audio)[0][1] for level in (1, 1e-3))
    assert loud.std(axis=0).mean() > 0.3
    assert_close(quiet, np.asarray(loud), 0.01)


WORKSHOP = ascjax.recipe("fusion_workshop").override({"model.dropout": 0}).network(10)


def reference_name(path):
    """The reference file's name for one of our variables."""
    leaves = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
    branch = {"waveform": "wave", "spectrogram": "spec"}.get(path[1])
    if branch:
        layer = f"{branch}.{'norm' if path[3] == 'norm' else 'conv'}{path[2][-1]}"
    else:
        layer = "head." + path[1].replace("output", "dense2")
    return f"{layer}.{leaves.get(path[-1], path[-1])}"


def our_layout(x, shape):
    return (np.moveaxis(x, (0, 1), (-1, -2)) if x.ndim > 1 else x).reshape(shape)


@pytest.fixture(scope="module")
def reference(real_data):
    return dict(np.load(real_data / "fusion_reference.npz"))


def reference_variables(reference, dtype):
    return unflatten_dict(
        {
            path: our_layout(reference[f"weights/{reference_name(path)}"], like.shape).astype(dtype)
            for path, like in flatten_dict(WORKSHOP.shapes()).items()
        }
    )


def test_float64_matches_the_authors_model(reference, float64):
    variables, audio = reference_variables(reference, float), reference["audio"].astype(float)
    assert_close(WORKSHOP.views_of(audio).spectrogram[..., 0], reference["log_mel"], 1e-6)
    views = Views(waveform=audio, spectrogram=reference["log_mel"].astype(float)[..., None])

    def loss(params):
        (logits, _), _ = WORKSHOP.apply({**variables, "params": params}, views, jax.random.key(0))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, reference["labels"])
        return losses.mean(), logits

    (value, logits), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(variables["params"])
    np.testing.assert_allclose(value, reference["train_loss"], atol=1e-5)
    np.testing.assert_allclose(logits, reference["train_logits"], atol=1e-5)
    named = {f"grads/{reference_name(p)}": x for p, x in flatten_dict({"params": grads}).items()}
    for name in (name for name in reference if name.startswith("grads/")):
        expected = our_layout(reference[name], named[name].shape)
        tolerance = 1e-5 * np.abs(expected).max() + 1e-12
        np.testing.assert_allclose(named[name], expected, rtol=0, atol=tolerance, err_msg=name)

    run = jax.jit(
        lambda v, views: WORKSHOP.module.apply(v, views, False, capture_intermediates=True)
    )
    (logits, _), state = run(variables, views)
    np.testing.assert_allclose(logits, reference["eval_logits"], atol=1e-5)
    for ours, theirs in (("waveform", "wave_latent"), ("spectrogram", "spec_latent")):
        (latent,) = state["intermediates"][ours]["__call__"]
        np.testing.assert_allclose(latent, reference[theirs], atol=1e-5)


@pytest.mark.parametrize(
    ("target", "precision", "tolerance"),
    [("cpu", "float32", 2e-3), ("cuda", "float32", 2e-3), ("cuda", "mixed", 0.1)],
)
def test_lower_precisions_match_the_authors_logits(reference, target, precision, tolerance):
    """The accelerators' formulas are run here too, on whatever hardware there is."""
    network = dataclasses.replace(WORKSHOP, precision=precision)
    run = jax.jit(lambda v, audio: network.apply(v, WORKSHOP.views_of(audio))[0][0])
    with backend.target(target):
        logits = run(reference_variables(reference, np.float32), reference["audio"])
    np.testing.assert_allclose(logits, reference["eval_logits"], atol=tolerance)


@pytest.mark.parametrize("kind", ["Sinc", "Gabor"])
def test_a_filterbank_block_is_its_layer_then_norm_activation_and_pooling(kind, float64):
    audio, key = np.random.default_rng(0).normal(size=(3, 600)), jax.random.key(0)
    block = getattr(layers, f"{kind}Block")(4, 8000, pool=6)
    variables = jax.tree.map(np.float64, jax.jit(block.init, static_argnums=2)(key, audio, False))
    variables["params"]["norm"]["scale"] = scale = np.array(
        [1, 2, 0.5, 1 if kind == "Gabor" else -1]
    )
    y = np.asarray(getattr(layers, kind)(4, 8000).apply(variables, audio))
    if kind == "Gabor":
        y = np.log(y.reshape(3, -1, 6, 4).max(2) + 1e-14).repeat(6, axis=1)
    y = scale * (y - y.mean((0, 1))) / np.sqrt(y.var((0, 1)) + 1e-5)
    ours, _ = jax.jit(lambda x: block.apply(variables, x, True, mutable=True))(audio)
    assert_close(ours, np.maximum(y, 0.01 * y).reshape(3, -1, 6, 4).max(2), 1e-8)
