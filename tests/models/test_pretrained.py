"""YAMNet against LiteRT, and AST against `transformers`. Both oracles are in the `bench` extra."""

import csv
import io
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.signal
import soundfile
import soxr
from flax.traverse_util import flatten_dict

import ascjax
from ascjax.frontends.views import computed
from ascjax.machine import backend
from ascjax.models import transformer
from ascjax.models.yamnet import yamnet_mel
from ascjax.ops.depthwise import depthwise_convolve
from ascjax.training import transfer
from tests.support import assert_close, cli, tiny


def bark(real_data, rate=16_000):
    path = sorted(real_data.glob("esc10/001*/*.ogg"))[3]
    audio, own = soundfile.read(path, dtype="float32")
    return path, soxr.resample(audio, own, rate)[: round(0.975 * rate)]


@pytest.mark.parametrize("target", ["cpu", "plain"])
@pytest.mark.parametrize(("shape", "stride"), [((6, 4), 2), ((5, 3), 2), ((4, 5), 1)])
def test_depthwise_convolution_pads_as_tensorflow_does(shape, stride, target, float64):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(1, *shape, 2)), rng.normal(size=(3, 3, 1, 2))
    whole = [scipy.signal.correlate2d(x[0, ..., c], kernel[..., 0, c], "same") for c in range(2)]
    rows, columns = (slice((size - 1) % stride, None, stride) for size in shape)
    with backend.target(target):
        assert_close(
            depthwise_convolve(x, kernel, stride)[0], np.stack(whole, 2)[rows, columns], 1e-12
        )


def test_yamnet_matches_litert(yamnet, real_data):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    oracle = litert.Interpreter(str(yamnet), experimental_preserve_all_tensors=True)
    oracle.allocate_tensors()
    _, audio = bark(real_data)
    oracle.set_tensor(oracle.get_input_details()[0]["index"], audio)
    oracle.invoke()
    result = ascjax.load("yamnet").predict(audio, 16_000)
    assert_close(
        yamnet_mel(audio[None], sample_rate=16_000)[0, ..., 0], oracle.get_tensor(27)[0], 1e-4
    )
    embedding = oracle.get_tensor(115).ravel() + 128.0
    cosine = (
        embedding @ result.embedding / np.linalg.norm(embedding) / np.linalg.norm(result.embedding)
    )
    assert cosine > 0.995
    scores = oracle.get_tensor(oracle.get_output_details()[0]["index"])[0]
    assert_close(result.probabilities, scores, 0.05)


def test_yamnets_front_end_needs_no_resampling():
    audio = np.random.default_rng(0).normal(0, 0.1, 15_600).astype("f")
    low, high = (
        yamnet_mel(soxr.resample(audio, 16_000, rate)[None], sample_rate=rate)
        for rate in (16_000, 32_000)
    )
    assert np.abs(low - high).mean() < 0.005


def test_predict_with_yamnet_lists_the_top_classes(yamnet, real_data, capsys):
    path, _ = bark(real_data)
    assert cli("predict", "--model=yamnet", path) == 0
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert len(row) == 12 and "Dog" in [row[f"class_{rank}"] for rank in (1, 2, 3)]
    assert float(row["probability_1"]) > float(row["probability_5"])
    assert cli("predict", "--model=yamnet", "--top=0", "--format=json", "--timeline", path) == 0
    assert len(json.loads(capsys.readouterr().out)[0]["probabilities"]) == 521


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A random AST as `transformers` saves it, and that model."""
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.ASTForAudioClassification(
        transformers.ASTConfig(**sizes, intermediate_size=32)
    )
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder := tmp_path_factory.mktemp("ast"))
    return folder, model.eval(), transformers.ASTFeatureExtractor()


def test_ast_matches_transformers(checkpoint, tmp_path):
    folder, oracle, extractor = checkpoint
    audio = np.random.default_rng(0).normal(0, 0.05, 400 + 1023 * 160).astype("f")
    features = extractor(audio, sampling_rate=16_000, return_tensors="pt")["input_values"]
    expected = oracle.audio_spectrogram_transformer(features).pooler_output.detach().numpy()
    config = tiny("pretrained_ast", features__segment_rms=None)
    network = config.network()
    mel = computed(network.views[-1], audio[None], 16_000)
    assert_close(mel.mT, features.numpy(), 1e-4)
    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), network.shapes())
    taken = transfer.transplant(network, blank, "ab", transfer.load_donor(str(folder), tmp_path))
    assert all(x.any() for x in flatten_dict(taken["params"]["trunk"]).values())
    trunk = jax.jit(transformer.Trunk(8, 2, 2).apply)
    with jax.default_matmul_precision("highest"):
        assert_close(trunk({"params": taken["params"]["trunk"]}, mel)[1], expected, 1e-4)
    shallow = tiny("pretrained_ast", model__trunk_depth=1).network()
    with pytest.raises(ascjax.UserError, match="Raise model.trunk_depth"):
        transfer.transplant(
            shallow, shallow.shapes(), "ab", transfer.load_donor(str(folder), tmp_path)
        )


@pytest.mark.parametrize("seconds", [0.175, 3, 20])
def test_ast_takes_segments_of_any_length(seconds):
    shapes = tiny("pretrained_ast", audio__segment_seconds=seconds).network().shapes()
    assert shapes["params"]["trunk"]["position_embeddings"].shape == (1, 1214, 8)


def test_ast_reads_its_tensors_under_the_names_that_transformers_has_in_memory(
    checkpoint, tmp_path
):
    folder, oracle, _ = checkpoint
    module = tiny("pretrained_ast").network().module
    on_disk = module.import_weights(transfer.load_donor(str(folder), tmp_path).foreign, {})
    in_memory = module.import_weights({k: x.numpy() for k, x in oracle.state_dict().items()}, {})
    np.testing.assert_equal(in_memory, on_disk)


def test_the_revision_of_hub_weights_is_asked_for_recorded_and_kept(tmp_path, monkeypatch):
    def download(repository, revision):
        asked.append(revision)
        (path := tmp_path / (revision or "latest") / "model.safetensors").parent.mkdir()
        safetensors.numpy.save_file({"x": np.zeros(1)}, path)
        return path

    asked = []
    monkeypatch.setattr(transfer, "download", download)
    assert transfer.load_donor("hf:a/b", tmp_path).provenance.revision == "latest"
    assert transfer.load_donor("hf:a/b@v2", tmp_path).provenance.revision == "v2"
    transfer.load_donor("hf:a/b@main", tmp_path, revision="begun")
    transfer.load_donor(ascjax.recipe("resnext_imagenet").train.init_from, tmp_path)
    assert asked[:3] == [None, "v2", "begun"] and len(asked[3]) == 40
