import jax
import numpy as np
import pytest

import ascjax
from ascjax.inference.engine import forward
from ascjax.machine import backend, runtime
from ascjax.training.range_test import peak_rate
from ascjax.training.step import initial_state, learner_of, programs
from ascjax.workflows.benchmark import CLASSES, random_batch
from tests.support import CONSTANTS, assert_close, stepped, tiny

ALWAYS = ("mixup", "mixstyle", "time_stretch", "pitch_shift", "noise", "time_mask", "spec_masks")
EVERYTHING = tiny(
    augment__gain_db=3, augment__recolour=1, augment__crop_seconds=0.21, model__fusion="mfb"
).override({f"augment.{name}": 1 for name in ALWAYS})


def test_one_device_and_two_give_the_same_update():
    batch = random_batch(EVERYTHING, 2)._replace(gains=np.full((2, 1, 4), 1e-5, np.float32))
    merged = jax.tree.map(lambda x: x.reshape(1, 1, 8, *x.shape[3:]), batch)
    one, two = stepped(EVERYTHING, merged), stepped(EVERYTHING, batch)
    before = (
        programs(learner_of(EVERYTHING, CLASSES)).start(0).variables["params"]["output"]["kernel"]
    )
    assert np.abs(one[0].variables["params"]["output"]["kernel"] - before).max() > 1e-3
    for a, b in zip(jax.tree.leaves(one), jax.tree.leaves(two), strict=True):
        assert_close(a, b, 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        EVERYTHING,
        tiny(model__first_layer="gabor", model__fusion="concat", train__precision="mixed"),
        tiny("waveform", features__min_max=True),
        tiny("resnext"),
    ],
    ids=["every augmentation", "gabor", "min-max", "resnext"],
)
def test_silent_clipped_and_constant_audio_stay_finite(config):
    batch = random_batch(config, 2)
    for pcm in (0 * batch.pcm, np.sign(batch.pcm) * 32_767, 0 * batch.pcm + 32_767):
        result = stepped(config, batch._replace(pcm=pcm, gains=batch.gains * 0 + 1 / 32_767))
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["fusion", "resnext", "texture"])
def test_full_size_steps_lower_for_accelerators(name, platform):
    config = ascjax.recipe(name).override({"train.batch_size": 4})
    learner = learner_of(config, CLASSES)
    with backend.target(platform):
        batches = random_batch(config, 2, runtime.steps_per_dispatch())
        state = jax.eval_shape(lambda: initial_state(learner, 0))
        predict = jax.jit(lambda variables, audio: forward(learner.network, variables, audio))
        audio = np.zeros((2, config.audio.segment_samples), np.float32)
        for traced in (
            jax.jit(programs(learner).steps).trace(state, batches, CONSTANTS, 1),
            predict.trace(state.variables, audio),
        ):
            text = traced.lower(lowering_platforms=(platform,)).as_text()
            assert "stablehlo.convolution" in text and "bf16" in text
            # A GPU waits for the host at each turn of a loop, except the one over the steps.
            assert platform == "tpu" or text.count("stablehlo.while") <= ("all_reduce" in text)


def test_label_smoothing_and_a_sweeps_settings_reach_the_update():
    # A zeroed output layer predicts chance, so its bias's gradient is chance less the mean target.
    config = tiny("texture", model__head=(), train__optimizer="sgd", augment__mixup=1)
    config.train.label_smoothing = 0.25
    batch = random_batch(config, 2)
    sweep = CONSTANTS._replace(peak_rate=np.float32(0.5), sweep=np.int32(0))
    state, _ = stepped(config, batch, sweep)
    expected = 0.5 * 0.75 * (batch.targets.mean((0, 1, 2)) - 1 / CLASSES)
    assert_close(state.variables["params"]["output"]["bias"], expected, 1e-6)


def test_the_peak_is_a_tenth_of_the_median_best_rate():
    sweeps = [[3, 1, 2], [3, 2, 1, 9], [1, 2], [3, 2, 1], [4, 3, 2, 1]]
    assert peak_rate(np.array([0.01, 0.1, 1.0, 10.0]), sweeps) == pytest.approx(0.1)
