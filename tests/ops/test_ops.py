"""Each fast path against its plain formula, in values and gradients, in float64."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from ascjax.frontends import learnable
from ascjax.inference import staging
from ascjax.machine import backend
from ascjax.ops import scheduling
from ascjax.ops.conv import convolve, plain_convolve
from ascjax.ops.convolver import convolver
from ascjax.ops.direct import pool_directly
from ascjax.ops.framing import frame
from ascjax.ops.halving import halving_max_pool
from ascjax.ops.moments import filtered_moments
from ascjax.ops.pooling import pool, pool_with_moments
from ascjax.system.cores import largest_divisor
from tests.support import assert_close

few = settings(max_examples=6)


def assert_same_function(fast, plain, *shapes, tolerance=1e-10):
    rng = np.random.default_rng(0)
    with jax.enable_x64():
        inputs = [rng.normal(size=shape) for shape in shapes]
        grads = jax.tree.map(lambda x: rng.normal(size=x.shape), jax.eval_shape(plain, *inputs))

        def both(function):
            output, pull_back = jax.vjp(function, *inputs)
            return jax.tree.leaves((output, pull_back(grads)))

        for actual, expected in zip(*jax.jit(lambda: (both(fast), both(plain)))(), strict=True):
            assert_close(actual, np.asarray(expected), tolerance)


def sum_over_taps(x, kernel, stride=1):
    """Convolution by its definition, with none of XLA's convolutions in it."""
    (rows, columns, per_group, outputs), (_, height, width, _) = kernel.shape, x.shape
    padded = jnp.pad(x, [(0, 0), (rows // 2,) * 2, (columns // 2,) * 2, (0, 0)])
    at = [
        np.arange(0, n, stride)[:, None] + np.arange(k)
        for n, k in ((height, rows), (width, columns))
    ]
    patches = padded[:, at[0][:, None, :, None], at[1][None, :, None, :]]
    patches = patches.reshape(*patches.shape[:5], -1, per_group)
    grouped = kernel.reshape(rows, columns, per_group, patches.shape[5], -1)
    y = jnp.einsum("bhwijgc,ijcgo->bhwgo", patches, grouped)
    return y.reshape(*y.shape[:3], outputs)


@pytest.mark.parametrize(
    ("size", "stride", "channels", "groups"),
    [
        (1, 1, 4, 1),
        (1, 2, 4, 1),
        (3, 1, 36, 9),
        (3, 2, 48, 12),
        (3, 2, 6, 6),
        (3, 1, 48, 3),
        (7, 2, 2, 1),
    ],
)
def test_convolve(size, stride, channels, groups):
    assert_same_function(
        lambda x, k: convolve(x, k, (stride, stride)),
        lambda x, k: sum_over_taps(x, k, stride),
        (2, 6, 9, channels),
        (size, size, channels // groups, 2 * channels),
    )


@few
@given(height=st.integers(1, 9), width=st.integers(1, 40))
@pytest.mark.parametrize(
    ("size", "inputs"), [((3, 3), 1), ((3, 3), 2), ((3, 3), 3), ((1, 7), 3), ((5, 5), 3)]
)
def test_convolver(size, inputs, height, width):
    assert_same_function(
        lambda x, k: convolver(k, jnp.float64, width)(x),
        sum_over_taps,
        (2, height, width, inputs),
        (*size, inputs, 2),
    )


def plain_pool(y, sign, window, bands=1):
    rows = y.reshape(len(y), bands, -1, y.shape[-1])
    moments = jnp.stack([rows.mean(2), (rows * rows).mean(2)])
    return sign * nn.max_pool(y * sign, window, window), moments


@pytest.mark.parametrize(("width", "window"), [(120, 6), (120, 5), (131, 6)])
def test_mirrored_kernels_pool_to_the_same_values(width, window):
    sign = np.array([1.0, -1.0])

    def fast(x, k):
        layer = convolver(k + k[:, ::-1], jnp.float64, width, window)
        return pool_with_moments(layer, x, sign, (1, window))

    def plain(x, k):
        return plain_pool(plain_convolve(x, k + k[:, ::-1]), sign, (1, window))

    assert_same_function(fast, plain, (2, 1, width, 1), (1, 251, 1, 2))


@few
@given(height=st.integers(2, 9), width=st.integers(3, 12))
def test_pooling(height, width):
    bands = largest_divisor(height, 3)
    sign = np.array([1.0, -1.0, 1.0])
    assert_same_function(
        lambda y: (
            pool_with_moments(lambda x: x, y, sign, (2, 3), bands),
            pool(lambda x: x, y, sign, (2, 3)),
            halving_max_pool(y),
        ),
        lambda y: (
            plain_pool(y, sign, (2, 3), bands),
            plain_pool(y, sign, (2, 3))[0],
            nn.max_pool(y, (3, 3), (2, 2), [(1, 1)] * 2),
        ),
        (2, height, width, 3),
    )


@few
@given(samples=st.integers(1, 300), reach=st.integers(1, 30))
def test_filtered_moments(samples, reach):
    def plain(x, taps):
        y = plain_convolve(x[:, None, :, None], taps[None, :, None])
        return y.mean((0, 1, 2)), (y * y).mean((0, 1, 2))

    assert_same_function(filtered_moments, plain, (2, samples), (2 * reach + 1, 3))


def test_filtered_moments_keep_the_weakest_band_of_real_scenes(real_data):
    taps = learnable.sinc_taps(*learnable.sinc_start(32, 48_000), 48_000)
    for path in (real_data / "tau").glob("*.wav"):
        audio = soundfile.read(path, 48_000, dtype="float32", always_2d=True)[0].mean(axis=1)
        exact = scipy.signal.fftconvolve(audio[:, None].astype(float), np.array(taps, float))
        _, squares = jax.jit(filtered_moments)(audio[None], taps)
        np.testing.assert_allclose(squares, (exact[125:-125] ** 2).mean(0), rtol=1e-3)


@pytest.mark.parametrize(("size", "inputs"), [((3, 3), 2), ((1, 251), 1), ((1, 7), 3)])
def test_the_accelerators_convolver(size, inputs):
    with backend.target("cuda"):
        assert_same_function(
            lambda x, k: convolver(k, jnp.float64, 70)(x),
            lambda x, k: jax.lax.conv(x.swapaxes(1, 3), k.T, (1, 1), "SAME").swapaxes(1, 3),
            (2, size[0], 70, inputs),
            (*size, inputs, 2),
        )


def test_bound_weights_leave_only_the_work_on_the_input():
    def function(weights, x):
        return {"y": jnp.tanh(weights["a"] @ weights["b"]) @ x + jnp.arange(2.0), "b": weights["b"]}

    weights, x = {"a": np.ones((2, 5), "f") / 9, "b": np.eye(5, 3, dtype="f")}, np.ones(3, "f")
    prepare, finish = staging.split(function, weights, x)
    jax.tree.map(np.testing.assert_allclose, finish(prepare(weights), x), function(weights, x))
    assert "tanh" not in str(jax.make_jaxpr(finish)(prepare(weights), x))


@few
@given(length=st.integers(1, 200), hop=st.integers(1, 50), count=st.integers(1, 5))
def test_frame(length, hop, count):
    x = np.arange(1.0, 151)
    padded = np.pad(x, (0, length + hop * count))
    expected = [padded[i * hop : i * hop + length] for i in range(count)]
    np.testing.assert_array_equal(jax.jit(lambda x: frame(x, length, hop, count))(x), expected)


def test_mixed_precision_keeps_the_weakest_sinc_filter_clean(real_data):
    taps = learnable.sinc_taps(*learnable.sinc_start(32, 48_000), 48_000)
    for path in (real_data / "tau").glob("*.wav"):
        audio = soundfile.read(path, 24_000, dtype="float32", always_2d=True)[0].mean(axis=1)
        with backend.target("cuda"):
            layer = convolver(taps[None, :, None], jnp.bfloat16, len(audio))
            ours = np.asarray(layer(audio[None, None, :, None])[0, 0], float)
        exact = scipy.signal.fftconvolve(audio[:, None].astype(float), np.array(taps, float))
        error = ours - exact[125:-125]
        assert (10 * np.log10(exact.var(axis=0) / error.var(axis=0))).min() > 45


def test_mixed_precision_filter_gradients_match_float32():
    rng = np.random.default_rng(0)
    x, kernel = (
        rng.normal(size=(2, 1, 200, 1)).astype("f"),
        rng.normal(size=(1, 251, 1, 2)).astype("f"),
    )
    weights = np.asarray(jnp.asarray(rng.normal(size=(2, 1, 200, 2)), jnp.bfloat16), "f")

    def gradient(dtype):
        return jax.jit(jax.grad(lambda k: (convolver(k, dtype, 200)(x) * weights).sum()))(kernel)

    with backend.target("cuda"):
        mixed = gradient(jnp.bfloat16)
    assert_close(mixed, np.asarray(gradient(jnp.float32)), 1e-4)


@few
@given(height=st.integers(2, 9), width=st.integers(3, 12))
def test_pooling_directly(height, width):
    bands, sign = largest_divisor(height, 3), np.array([1.0, -1.0])
    with backend.target("cuda"):
        assert_same_function(
            lambda x, k: pool_directly(x, k, sign, (2, 3), bands, jnp.float64),
            lambda x, k: plain_pool(sum_over_taps(x, k), sign, (2, 3), bands),
            (2, height, width, 1),
            (3, 3, 1, 2),
        )


def test_an_accelerator_changes_the_chosen_examples_and_computes_few_others():
    chosen, x = np.random.default_rng(0).random(64) < 0.1, jnp.arange(64.0)
    with backend.target("cuda"):
        run = jax.jit(
            lambda c, x: scheduling.where_chosen(c, 0.1, lambda k, v: k + jnp.sin(v), x, x)
        )
        np.testing.assert_allclose(run(chosen, x), np.where(chosen, x + np.sin(x), x), rtol=1e-6)
        assert "f32[20] = sin" in str(jax.make_jaxpr(run)(chosen, x))
