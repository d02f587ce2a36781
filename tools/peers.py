"""The peers' side of each row.

In training, PyTorch's data and spectrograms are on its device beforehand. In prediction both sides
start from audio in the host's memory.
"""

import functools
import io
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import librosa
import numpy as np
import onnxruntime
import soundfile
import torch
from nnAudio import features as nnaudio
from torch import Tensor

from ascjax import Config
from ascjax.downloads.weights import YAMNET, weights_file
from ascjax.system import files
from ascjax.system.cores import THREADS
from tools import torch_models, torch_views
from tools.cases import CLASSES, Case, Contender, Contenders
from tools.torch_predict import DEVICE, classifier, log_mel

LAST = {"memory_format": torch.channels_last}
OWN_PRECISION = "bfloat16" if DEVICE == "cuda" else "float32"  # This is our default too.
_FILES_IN_A_BATCH = 20


class Pending:
    """A result that waits for its device, as a JAX array does."""

    def block_until_ready(self) -> None:
        if DEVICE == "cuda":
            torch.cuda.synchronize()


def contenders(case: Case, folder: Path, compiled: bool) -> Contenders:
    torch.backends.cudnn.benchmark = True
    config, audio = case.config(), folder / "audio"
    if case.work == "prepare":
        yield Contender("librosa", "float32", functools.partial(prepare, audio))
    elif case.work in ("mel", "cqt"):
        yield from front_ends(case, config)
    elif case.work in ("predict", "files"):
        yield from predictors(case, config, audio, compiled)
        if case.recipe == "yamnet":
            yield from litert(case)
    elif case.work == "evaluate":
        yield Contender(
            "PyTorch script", OWN_PRECISION, functools.partial(classifier(config), audio)
        )
    elif case.work == "command":
        command = [sys.executable, "-m", "tools.torch_predict", case.recipe, audio]
        run = functools.partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        yield Contender("PyTorch script", OWN_PRECISION, run)
    else:
        yield from networks(case, config, compiled)


def networks(case: Case, config: Config, compiled: bool) -> Contenders:
    is_step, precisions = case.work == "step", {OWN_PRECISION}
    if is_step and case.recipe == "fusion":
        precisions.add("bfloat16")
    for compiles, precision in itertools.product(sorted({False, compiled}), sorted(precisions)):
        name = "torch.compile" if compiles else "PyTorch eager"
        step = network(case, config, compiles, precision, live=False)
        yield Contender(name, precision, waited_for(case, step))
        if DEVICE == "cuda" and case.work in ("step", "resident", "streamed"):
            yield Contender(name, f"{precision}, as a CUDA graph", waited_for(case, captured(step)))
    if is_step and case.recipe != "fusion":
        name = "nnAudio + eager" if case.recipe == "resnext" else "torch.stft + eager"
        step = network(case, config, False, OWN_PRECISION, live=True)
        yield Contender(name, "with front end", waited_for(case, step))


def predictors(case: Case, config: Config, folder: Path, compiled: bool) -> Contenders:
    """PyTorch, and on a CPU ONNX Runtime on the same network, each behind PyTorch's front end."""
    model = torch_models.build(config, CLASSES).to(DEVICE, **LAST).eval()
    front_end, paths = spectrograms(config), sorted(folder.rglob("*.wav"))
    audio = case.audio()[: _FILES_IN_A_BATCH if paths else None]

    def batches() -> Iterator[np.ndarray]:
        if not paths:
            yield audio
        for first in range(0, len(paths), _FILES_IN_A_BATCH):
            some = paths[first : first + _FILES_IN_A_BATCH]
            yield np.stack([soundfile.read(path, dtype="float32")[0] for path in some])

    @torch.inference_mode()
    def predict(logits_of: Callable[..., Tensor]) -> None:
        for batch in batches():
            images = front_end(samples := torch.from_numpy(batch).to(DEVICE))
            with torch.autocast(DEVICE, torch.bfloat16, enabled=OWN_PRECISION == "bfloat16"):
                logits_of(samples, *images).float().softmax(1).cpu()

    runners = {"PyTorch eager": model} | (
        {"torch.compile": torch.compile(model)} if compiled else {}
    )
    if DEVICE == "cpu":
        example = torch.from_numpy(audio)
        runners["ONNX Runtime"] = onnx_runner(model, (example, *front_end(example)))
    for name, runner in runners.items():
        yield Contender(name, OWN_PRECISION, functools.partial(predict, runner))


def litert(case: Case) -> Contenders:
    """Google's own file, in int8. It takes one patch at a time, so it is also run once a core."""
    from ai_edge_litert.interpreter import Interpreter

    path, audio = str(weights_file(YAMNET, files.cache_root())), case.audio()

    def run(interpreter: Interpreter, patches: np.ndarray) -> None:
        (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
        for patch in patches:
            interpreter.set_tensor(source["index"], patch)
            interpreter.invoke()
            interpreter.get_tensor(result["index"])

    shared, *own = (Interpreter(path, num_threads=n) for n in (THREADS, *[1] * THREADS))
    for interpreter in (shared, *own):
        interpreter.allocate_tensors()
    pool, shares = ThreadPoolExecutor(THREADS), np.array_split(audio, THREADS)
    yield Contender("LiteRT", "int8", functools.partial(run, shared, audio))
    yield Contender(
        "LiteRT", "int8, an interpreter a core", lambda: list(pool.map(run, own, shares))
    )


def onnx_runner(model: torch.nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Tensor]:
    file, names = io.BytesIO(), [f"input{index}" for index in range(len(inputs))]
    torch.onnx.export(model, inputs, file, input_names=names, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise spin on the cores while PyTorch computes the front end.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file.getvalue(), options)

    def run(*tensors: Tensor) -> Tensor:
        given = dict(zip(names, tensors, strict=True))
        feed = {x.name: given[x.name].contiguous().numpy() for x in session.get_inputs()}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def waited_for(case: Case, step: Callable[[], None]) -> Callable[[], Pending]:
    return lambda: ([step() for _ in range(case.items // case.batch)], Pending())[1]


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """The whole step as one CUDA graph, which takes Python out of PyTorch's time altogether."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda owner=step: graph.replay()  # The step owns the tensors that the graph reads.


def nnaudio_layer(config: Config, kind: str) -> torch.nn.Module:
    common = {"sr": config.audio.sample_rate, "hop_length": config.features.hop_length}
    if kind == "mel":
        return nnaudio.MelSpectrogram(**common, n_fft=2048, n_mels=128, verbose=False).to(DEVICE)
    scale = {"fmin": 55, "n_bins": 128, "bins_per_octave": 16}
    return nnaudio.CQT1992v2(**common, **scale, verbose=False).to(DEVICE)


def spectrograms(config: Config) -> Callable[[Tensor], list[Tensor]]:
    features, rate = config.features, config.audio.sample_rate
    if config.model.architecture == "yamnet":
        patches = torch_views.yamnet_mel(rate)
        return lambda x: [patches(x)]
    if config.caches_features:
        return torch_views.ensemble_inputs(config)
    if config.model.architecture == "resnext":
        layers = [nnaudio_layer(config, kind) for kind in features.kinds]
        return lambda x: [torch.stack([layer(x).log() for layer in layers], 1).contiguous(**LAST)]
    mels = [log_mel(rate, features.n_fft, features.hop_length, features.n_bins)]
    if config.model.architecture == "texture":
        size = features.transient_n_fft
        mels.append(log_mel(rate, size, size // 2, features.transient_bins))
    return lambda x: [mel(x)[:, None].contiguous(**LAST) for mel in mels]


def network(
    case: Case, config: Config, compiles: bool, precision: str, live: bool
) -> Callable[[], None]:
    """With `live`, the spectrograms are made inside the step, as ours are."""
    model = torch_models.build(config, CLASSES).to(DEVICE, **LAST)
    run = torch.compile(model) if compiles else model
    resident, front_end = torch.from_numpy(case.audio()).to(DEVICE), spectrograms(config)
    labels, ready = torch.randint(CLASSES, (case.batch,), device=DEVICE), front_end(resident)
    optimizer: torch.optim.Optimizer
    if config.train.optimizer == "adam":
        capturable = DEVICE == "cuda"
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=capturable)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)

    def step() -> None:
        images = front_end(resident) if live else ready
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bfloat16"):
            logits = run(resident, *images).float()
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(logits, labels)).backward()
        optimizer.step()
        if case.work == "range":
            loss.item()

    return step


def front_ends(case: Case, config: Config) -> Contenders:
    audio, rate, hop = case.audio(), config.audio.sample_rate, config.features.hop_length
    tensor, layer = torch.from_numpy(audio).to(DEVICE), nnaudio_layer(config, case.work)
    if case.work == "cqt":
        scale = {"sr": rate, "hop_length": hop, "fmin": 55, "n_bins": 128, "bins_per_octave": 16}
        yield Contender("librosa", "float32", lambda: np.abs(librosa.cqt(audio, **scale)))
        yield Contender("nnAudio", "float32", lambda: (layer(tensor), Pending()))
        return
    with_stft = log_mel(rate, 2048, hop, 128)
    yield Contender("librosa", "float32", lambda: librosa_log_mel(audio, rate, hop))
    yield Contender("nnAudio", "float32", lambda: (layer(tensor).log(), Pending()))
    yield Contender("torch.stft", "float32", lambda: (with_stft(tensor), Pending()))


def librosa_log_mel(audio: np.ndarray, rate: int, hop: int) -> np.ndarray:
    return np.log(librosa.feature.melspectrogram(y=audio, sr=rate, hop_length=hop))


def prepare(folder: Path) -> None:
    """As the fusion authors prepare data: load each clip, then a mel for each second."""
    for path in folder.rglob("*.wav"):
        audio, rate = librosa.load(path, sr=48_000)
        for segment in audio.reshape(-1, rate):
            librosa_log_mel(segment, rate, 256)
