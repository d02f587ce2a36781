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
from ascjax.ops import backend
from ascjax.ops.conv import convolve, plain_convolve
from ascjax.ops.convolver import convolver
from ascjax.ops.framing import frame
from ascjax.ops.pooling import halving_max_pool, pool_with_moments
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


@pytest.mark.parametrize(
    ("size", "stride", "channels", "groups"),
    [(1, 1, 4, 1), (1, 2, 4, 1), (3, 1, 32, 8), (3, 2, 48, 12), (3, 2, 6, 6), (7, 2, 2, 1)],
)
def test_convolve(size, stride, channels, groups):
    assert_same_function(
        lambda x, k: convolve(x, k, (stride, stride)),
        lambda x, k: plain_convolve(x, k, (stride, stride)),
        (2, 6, 9, channels),
        (size, size, channels // groups, 2 * channels),
    )


@few
@given(height=st.integers(1, 9), width=st.integers(1, 40))
@pytest.mark.parametrize(("size", "inputs"), [((3, 3), 1), ((3, 3), 2), ((3, 3), 3), ((1, 7), 3)])
def test_convolver(size, inputs, height, width):
    assert_same_function(
        lambda x, k: convolver(k, jnp.float64, width)(x),
        plain_convolve,
        (2, height, width, inputs),
        (*size, inputs, 2),
    )


def plain_pool(y, sign, window):
    return sign * nn.max_pool(y * sign, window, window), y.mean((1, 2)), (y * y).mean((1, 2))


@pytest.mark.parametrize(("width", "pool"), [(120, 6), (120, 5), (131, 6)])
def test_mirrored_kernels_pool_to_the_same_values(width, pool):
    sign = np.array([1.0, -1.0])

    def fast(x, k):
        layer = convolver(k + k[:, ::-1], jnp.float64, width, pool)
        return pool_with_moments(layer, x, sign, (1, pool))

    def plain(x, k):
        return plain_pool(plain_convolve(x, k + k[:, ::-1]), sign, (1, pool))

    assert_same_function(fast, plain, (2, 1, width, 1), (1, 251, 1, 2))


@few
@given(height=st.integers(2, 9), width=st.integers(3, 12))
def test_pooling(height, width):
    sign = np.array([1.0, -1.0, 1.0])
    assert_same_function(
        lambda y: (pool_with_moments(lambda x: x, y, sign, (2, 3)), halving_max_pool(y)),
        lambda y: (plain_pool(y, sign, (2, 3)), nn.max_pool(y, (3, 3), (2, 2), [(1, 1)] * 2)),
        (2, height, width, 3),
    )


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

    assert_close(gradient(jnp.bfloat16), np.asarray(gradient(jnp.float32)), 1e-4)
