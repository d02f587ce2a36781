"""Users' own components, from the manual's examples, in files outside the checkout."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy

import ascjax
from ascjax import Study, UserError, Variant, components, recipes
from ascjax.export import onnx_rules
from ascjax.export.writing import export
from ascjax.inference.classifier import Classifier
from ascjax.inference.saved import load_model, save_model
from ascjax.training.features import FeatureCache
from ascjax.training.step import learner_of, programs
from ascjax.workflows.benchmark import CLASSES, random_batch
from ascjax.workflows.describe import describe, training_flops
from tests.support import RATE, assert_close, cli, flags, random_model, small, stepped, tone, write

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text("utf-8")
EXAMPLES = dict(
    zip(
        ("mine", "attention", "encoder"),
        re.findall(r"```python\n(.*?)```", PAGE, re.S),
        strict=False,
    )
)

pytestmark = pytest.mark.usefixtures("own_registry")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, code in EXAMPLES.items():
        (tmp_path / f"{name}.py").write_text(code)


def shrunk(name, **changes):
    dotted = {key.replace("__", "."): value for key, value in changes.items()}
    return small(name, {"train.learning_rate": 0.01} | dotted, ascjax.recipe(f"{name}.py"))


def config_of(name, **changes):
    return ascjax.recipe(f"{name}.py").override(shrunk(name, **changes))


def forget(*names):
    for registry in components._registry.values():
        for name in names:
            registry.pop(name, None)


def test_the_pages_commands_run_and_a_missing_plugin_is_named(tones, capsys):
    shutil.copytree(tones, "recordings")
    write(Path("street.wav"), tone(300))
    changes = flags(shrunk("mine"))
    for command in re.findall(r"^ascjax (.*)", PAGE, re.MULTILINE):
        forget("tiny")
        assert cli(*shlex.split(command), *changes * ("--config=" in command)) == 0, command
    assert "street.wav,low," in capsys.readouterr().out
    assert load_model("runs/mine-recordings").config.model.width == 32
    assert ascjax.load("runs/mine-recordings").predict(tone(300), RATE).embedding.shape == (8 * 32,)
    forget("tiny")
    assert cli("predict", "--model=runs/mine-recordings", "street.wav") == 1
    assert "needs the network 'tiny', which ascjax does not ship. Add --plugin=mine.py" in (
        capsys.readouterr().err
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mine", "attention"])
def test_an_example_resumes_exports_and_notices_an_edit(name, tones, tmp_path):
    def stop(line):
        raise KeyboardInterrupt

    short = {"train__epochs": 3, "train__balanced": False}
    config = config_of(name, train__checkpoint_seconds=0, **short)
    assert ascjax.train(config, tones, "whole")["clip"]["accuracy"] == 1
    with pytest.raises(KeyboardInterrupt):
        ascjax.train(config, tones, "resumed", on_epoch=stop)
    ascjax.train("resumed/config.json", tones, "resumed")
    first, second = (
        Path(x, "model/weights.safetensors").read_bytes() for x in ("whole", "resumed")
    )
    assert first == second

    model, audio = ascjax.load("whole"), np.stack([tone(hz, 0.24) for hz in (300, 600, 900, 2000)])
    expected = [x.probabilities for x in model.predict_many(audio, RATE)]
    for suffix in ("onnx", "stablehlo"):
        export(model, tmp_path / f"model.{suffix}")
    exported = onnxruntime.InferenceSession("model.onnx").run(None, {"audio": audio})[0]
    np.testing.assert_allclose(exported, expected, atol=1e-4)

    Path(f"{name}.py").write_text(EXAMPLES[name].replace("nn.gelu", "nn.relu"))
    edited = config_of(name, **short)
    with pytest.raises(UserError, match="trained with other code"):
        ascjax.load("whole")
    with pytest.raises(UserError, match="has been edited"):
        ascjax.train(edited, tones, "whole")


@pytest.mark.parametrize("name", ["mine", "attention"])
def test_one_device_and_two_give_the_same_update(name):
    config = config_of(name, train__optimizer="sgd", augment__mixup=1)
    batch = random_batch(config, 2)
    batch = batch._replace(gains=np.geomspace(1e-7, 1e-5, 8, dtype="f").reshape(batch.gains.shape))
    merged = jax.tree.map(lambda x: x.reshape(1, 1, 8, *x.shape[3:]), batch)
    one, two = stepped(config, merged), stepped(config, batch)
    assert max(np.abs(x).max() for x in jax.tree.leaves(one[0].optimizer)) > 0.01
    for a, b in zip(jax.tree.leaves(one), jax.tree.leaves(two), strict=True):
        assert_close(a, b, 1e-4)


def test_mixed_precision_reaches_stock_layers_but_not_the_first_or_the_head():
    def products(name, precision):
        network = config_of(name, train__precision=precision).network(3)
        views = jax.eval_shape(network.views_of, np.zeros((2, network.samples), "f"))
        text = str(jax.make_jaxpr(network.apply)(network.shapes(), views))
        return re.findall(r"(\w+)\[[\d,]*\] = (?:dot_general|conv_general)", text)

    assert products("attention", "mixed") == ["bf16"] * 4 + ["f32"] * 2 + ["bf16"] * 3 + ["f32"]
    assert products("attention", "float32") == ["f32"] * 10
    assert products("mine", "mixed") == ["f32", "f32"]


def test_macs_come_from_the_trace():
    conv, dense = 16 * 31 * 9 * 16, 8 * 16 * 10
    assert describe(config_of("mine"))["macs"] == conv + dense
    assert training_flops(config_of("mine")) == 4 * conv + 6 * dense
    rows = {x["name"]: x["macs"] for x in describe(config_of("attention"))["layers"]}
    assert rows["MultiHeadDotProductAttention_0"] == 2 * 3 * 3 * 32
    assert rows["MultiHeadDotProductAttention_0/query"] == 3 * 32 * 32


@pytest.mark.slow
def test_a_study_varies_a_setting_with_a_range_test_and_a_teacher(trained, tones):
    search = {"train.optimizer": "sgd", "train.learning_rate": None, "range_test.sweeps": 1}
    changes = shrunk("mine", train__epochs=1, train__teacher=str(trained)) | search
    variants = [Variant(f"width {n}", "mine.py", {"model.width": n}) for n in (2, 16)]
    rows = ascjax.run_study(Study(variants, [0]), tones, "study", changes=changes)
    assert [row["parameters"] for row in rows] == [36 * n + 3 for n in (2, 16)]
    ensemble = ascjax.load([trained, "study/width_2/seed0"]).predict(tone(300), RATE)
    assert ensemble.label == "low"


def test_frozen_parts_keep_their_weights_and_statistics_and_slow_ones_move_less():
    frozen = {
        "train__freeze": "Conv_0,Batch*",
        "train__slow": "Dense_0/bias",
        "train__slow_factor": 0.25,
    }
    plain, config = config_of("mine"), config_of("mine", **frozen)
    start = programs(learner_of(plain, CLASSES)).start(0).variables
    after = stepped(config, random_batch(config, 2))[0].variables
    jax.tree.map(np.testing.assert_array_equal, after["batch_stats"], start["batch_stats"])
    for name in ("Conv_0", "BatchNorm_0"):
        jax.tree.map(np.testing.assert_array_equal, after["params"][name], start["params"][name])
    # Adam's first step is as large as the rate, which starts at a 25th of its peak of 1.
    np.testing.assert_allclose(np.abs(after["params"]["Dense_0"]["bias"]), 0.25 / 25, rtol=1e-3)
    assert training_flops(config) < 0.7 * training_flops(plain)
    with pytest.raises(UserError, match="no part 'conv'.*Conv_0"):
        ascjax.train(
            config_of("mine", train__freeze="conv"), ascjax.from_arrays([[0.0]], "a", RATE)
        )


def test_a_model_needs_no_plugin_for_an_augmentation_and_records_none_that_is_off(tmp_path):
    recipes.load_plugin("attention.py")
    for name, chance in (("on", 0.5), ("off", 0)):
        config = ascjax.recipe("compact").override(small("compact") | {"augment.hum": chance})
        save_model(random_model(config), tmp_path / name)
    assert "hum" not in (tmp_path / "off/model.json").read_text()
    assert json.loads((tmp_path / "on/model.json").read_text())["config"]["augment"]["hum_hz"] == 50
    forget("hum")
    assert load_model("on").users_augmentations == ("hum",)


class Everything(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, views, train):
        x = nn.Conv(4, (3, 3), 2, kernel_dilation=2)(views.spectrogram / 10)
        x = nn.avg_pool(nn.silu(nn.GroupNorm(2)(x)), (2, 2), padding="SAME")
        x = nn.hard_swish(nn.Conv(4, (3, 3), feature_group_count=4, padding="REFLECT")(x))
        x = nn.gelu(x, approximate=False) * nn.sigmoid(x.mean((1, 2), keepdims=True))
        x = nn.softplus(nn.elu(x)).swapaxes(1, 2).reshape(len(x), x.shape[2], -1)
        token = jnp.tile(
            self.param("token", nn.initializers.ones, (1, 1, x.shape[2])), (len(x), 1, 1)
        )
        x = jnp.concatenate([token, x], 1)
        x = nn.RMSNorm()(x + nn.Embed(x.shape[1], x.shape[2])(jnp.arange(x.shape[1])))
        x = nn.MultiHeadDotProductAttention(2)(x, mask=nn.make_causal_mask(x[..., 0]))
        x = nn.max_pool(nn.RNN(nn.GRUCell(6))(x), (2,), (2,))
        spectrum = jnp.abs(jnp.fft.rfft(views.waveform[:, :32])) ** 1.5
        return nn.Dense(self.classes)(jnp.hstack([x[:, -1], x.max(1), jnp.arctan(spectrum)]))


def test_onnx_covers_ordinary_layers_names_what_it_lacks_and_takes_a_rule(tmp_path, monkeypatch):
    monkeypatch.delitem(onnx_rules.RULES, "atan", raising=False)
    ascjax.network("everything")(Everything)
    config = config_of("mine").override({"model.architecture": "everything"})
    model = Classifier([random_model(config)])
    with pytest.raises(UserError, match=r"to: atan\. Export"):
        export(model, tmp_path / "model.onnx")
    ascjax.onnx_rule("atan")(lambda graph, equation, x: graph.add("Atan", x))
    assert export(model, tmp_path / "model.onnx") < 1e-4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"tiny")', '"fusion")', "already defined by ascjax"),
        ('("tiny")', "", "needs a name"),
        ("width: int = 16", "width: int", "Give 'width' a default"),
        ("views.spectrogram", "views.spectogram", "Did you mean 'spectrogram'"),
        ('= "tiny"', '= "tiny"; config.model.widht = 3', "Did you mean 'model.width'"),
        ('= "tiny"', '= "tiny"; config.model.width = "wide"', "config.model.width: Expected `int`"),
        ("views, train: bool", "views, training=False", r"__call__\(self, views, train\)"),
        ("return nn.Dense(self.classes)(x)", "return nn.Dense(self.classes)(x), 0.1", "embedding"),
        (
            "        x = nn.max",
            "        self.sow('losses', 'l', x.sum()); x = nn.max",
            "losses/l is a tuple",
        ),
        ("nn.gelu", "nn.gelo", "line 13 gave AttributeError"),
        ("nn.Dense(self.classes)", "nn.Dense(7)", r"logits shaped \(batch, classes\)"),
    ],
)
def test_a_mistake_in_a_component_is_named(old, new, message):
    Path("mine.py").write_text(EXAMPLES["mine"].replace(old, new))
    with pytest.raises(UserError, match=message):
        describe(ascjax.recipe("mine.py"))


def test_two_files_cannot_give_one_name_two_meanings():
    shutil.copy("mine.py", "copy.py")
    ascjax.recipe("mine.py")
    with pytest.raises(UserError, match="'tiny' is already defined by .*mine.py"):
        ascjax.recipe("copy.py")


STYLES = """
from __future__ import annotations

from typing import Any, Tuple

import ascjax
import flax.linen as nn
import neighbour


class Layer(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x, _):
        calls = self.variable("counts", "calls", lambda: 0 * x.sum())
        if self.train:
            calls.value += 1
        y = nn.BatchNorm(use_running_average=not self.train)(nn.Dense(4)(x))
        return neighbour.activation(y), None


@ascjax.network("styles")
class Styles(nn.Module):
    classes: int
    size: Tuple[int] = (3, 3)
    window: tuple = (2, 2)
    flag: Any = None

    @nn.compact
    def __call__(self, views, train):
        x = nn.WeightNorm(nn.Conv(4, self.size))(views.spectrogram / 10)
        stacked = dict.fromkeys(["params", "batch_stats", "counts"], 0)
        axes = {"variable_axes": stacked, "split_rngs": {"params": True}, "length": 2}
        x, _ = nn.scan(Layer, **axes)(train, name="stack")(x, None)
        return nn.remat(nn.Dense)(self.classes)(x.mean(2).reshape(len(x), -1))
"""


@pytest.mark.slow
def test_other_styles_of_flax_train_load_and_notice_a_changed_helper(tones, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "neighbour", raising=False)
    Path("neighbour.py").write_text("from flax.linen import relu as activation")
    Path("styles.py").write_text(STYLES)
    recipes.load_plugin("styles.py")
    changes = {"model.architecture": "styles", "model.window": "5,5", "model.flag": "false"}
    config = config_of("mine", train__freeze="stack", train__precision="mixed", train__epochs=1)
    ascjax.train(config.override(changes), tones, "run")
    (model,) = ascjax.load("run").members
    assert (model.config.model.window, model.config.model.flag) == ((5, 5), False)
    assert not model.variables["counts"]["stack"]["calls"].any()
    sys.modules["neighbour"].activation = nn.elu
    with pytest.raises(UserError, match="trained with other code"):
        ascjax.load("run")


def test_a_users_component_keeps_a_name_that_ascjax_took_later():
    @ascjax.augmentation("codec")
    def codec(key, audio):
        return -audio

    (part,) = (
        x
        for x in ascjax.Config().override({"augment.codec": 1}).augmentations()
        if x.name == "codec"
    )
    assert part(None, 3) == -3


@pytest.mark.slow
def test_an_edited_augmentation_is_refused_on_resuming(tones):
    def stop(line):
        raise KeyboardInterrupt

    changes = {"train__checkpoint_seconds": 0, "train__epochs": 3}
    with pytest.raises(KeyboardInterrupt):
        ascjax.train(config_of("attention", **changes), tones, "run", on_epoch=stop)
    Path("attention.py").write_text(EXAMPLES["attention"].replace("jnp.sin", "jnp.cos"))
    with pytest.raises(UserError, match="augmentation 'hum' has been edited"):
        ascjax.train(config_of("attention", **changes), tones, "run")


def test_annotations_may_name_what_only_a_type_checker_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "sized", raising=False)
    Path("sized.py").write_text(
        "from __future__ import annotations\n"
        "from typing import Literal\n"
        "import flax.linen as nn\n"
        "class Sized(nn.Module):\n"
        "    size: Literal['small', 'large'] = 'small'\n"
    )
    checked = "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from shapes import Shape\n"
    mine = EXAMPLES["mine"].replace("(nn.Module)", "(sized.Sized)")
    mine = mine.replace("classes: int", "classes: int = 2")
    mine = mine.replace("views, train: bool)", "views: Shape, train: bool) -> Shape")
    view = "@ascjax.view('raw')\ndef raw(audio: Shape, raw_gain: Shape = 1.0): return audio\n"
    Path("mine.py").write_text(f"import sized\n{checked}{mine}{view}")
    assert config_of("mine", model__size="large").model.size == "large"
    with pytest.raises(UserError, match="Choose from: small, large"):
        config_of("mine", model__size="huge")


def test_a_users_setting_named_bandwidth_leaves_the_shipped_augmentation_in_place():
    @ascjax.augmentation("notch")
    def notch(key, audio, bandwidth: float = 50.0):
        return audio

    assert "bandwidth" in [part.name for part in ascjax.recipe("compact").augmentations()]
    config = ascjax.Config().override({"augment.notch": 1})
    with pytest.raises(UserError, match="Rename yours, for instance to notch_bandwidth"):
        ascjax.train(config, ascjax.from_arrays([[0.0]], "a", RATE))


def test_a_users_frozen_encoder_is_imported_cached_and_exported(tones, tmp_path, monkeypatch):
    kernel = np.random.default_rng(0).normal(0, 0.1, (32, 1, 3, 3)).astype("f")
    tensors = {"conv.weight": kernel, "conv.bias": np.zeros(32, "f")}
    safetensors.numpy.save_file(tensors, "encoder.safetensors")
    fill, filled = FeatureCache._fill, []
    monkeypatch.setattr(FeatureCache, "_fill", lambda *given: filled.append(fill(*given)))
    ascjax.train(config_of("encoder"), tones, "run0")
    once, metrics = len(filled), ascjax.train(config_of("encoder", seed=1), tones, "run1")
    assert metrics["clip"]["accuracy"] == 1 and len(filled) == once
    trunk = load_model("run1").variables["params"]["trunk"]["conv"]["kernel"]
    np.testing.assert_allclose(trunk, kernel.transpose(2, 3, 1, 0), atol=1e-3)
    assert export(ascjax.load("run1"), tmp_path / "model.onnx", whole=True) < 1e-4
    for scale in (1, 2):  # The two programs differ only in an array that they close over.
        edit = f"(x * np.linspace(1, {scale}, 4096)[: x.shape[2], None]))"
        code = "import numpy as np\n" + EXAMPLES["encoder"].replace('"conv")(x))', '"conv")' + edit)
        Path("encoder.py").write_text(code)
        ascjax.train(config_of("encoder", train__epochs=1), tones, f"edited{scale}")
    assert len(filled) == 3 * once
    Path("edited2/metrics.json").unlink()
    safetensors.numpy.save_file(tensors | {"conv.weight": -kernel}, "encoder.safetensors")
    with pytest.raises(UserError, match="other weights in train.init_from"):
        ascjax.train(config_of("encoder", train__epochs=1), tones, "edited2")
