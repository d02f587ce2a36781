"""The accelerators' formulas and scheduling, executed on CPU devices."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import ascjax
from ascjax import UserError
from ascjax.datasets.layouts import load_dataset
from ascjax.inference.engine import Engine, Results
from ascjax.machine import backend, hosts, runtime, sharded_rows
from ascjax.system.cores import usable_cores
from tests.support import RATE, tiny, tone

SEARCH = {"train.learning_rate": None, "range_test.sweeps": 2, "range_test.steps": 10}
SEARCH |= {
    "range_test.min_rate": 0.01,
    "range_test.max_rate": 0.3,
    "train.validation_fraction": 0.2,
}
ON_FOUR_DEVICES = """
import sys, ascjax, json
from ascjax.machine import backend
from tests.support import RATE, tone

with backend.target("cuda"):
    ascjax.train(*sys.argv[1:])
    print(json.dumps(ascjax.load(sys.argv[3]).predict(tone(600), RATE).probabilities.tolist()))
"""


def losses(run):
    lines = (run / "history.jsonl").read_text().splitlines()
    return [json.loads(line)["train_loss"] for line in lines]


@pytest.mark.slow
def test_float32_trains_resumes_and_predicts_as_a_cpu_does(trained, tones, tmp_path):
    def stop(line):
        raise KeyboardInterrupt

    config = tiny(train__precision="float32", train__checkpoint_seconds=0)
    with backend.target("cuda"):
        ascjax.train(config, tones, tmp_path / "whole")
        with pytest.raises(KeyboardInterrupt):
            ascjax.train(config, tones, tmp_path / "resumed", on_epoch=stop)
        ascjax.train(
            config.override({"train.data_location": "stream"}), tones, tmp_path / "resumed"
        )
        ours = ascjax.load(tmp_path / "whole").predict(tone(600), RATE)
    expected = ascjax.load(trained).predict(tone(600), RATE)
    np.testing.assert_allclose(ours.probabilities, expected.probabilities, atol=5e-3)
    np.testing.assert_allclose(losses(tmp_path / "whole"), losses(trained), atol=5e-3)
    whole, resumed = (tmp_path / x / "model/weights.safetensors" for x in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()


@pytest.mark.slow
def test_mixed_precision_and_a_vmapped_range_test_on_four_devices(tones, tmp_path):
    ascjax.train(tiny().override(SEARCH), tones, cpu := tmp_path / "cpu")
    result = subprocess.run(
        [sys.executable, "-c", ON_FOUR_DEVICES, cpu / "config.json", tones, tmp_path / "four"],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "on 4 × cpu" in result.stderr, result.stderr
    assert "The range test runs 2 sweeps at a time" in result.stderr
    sweeps = [json.loads((x / "range_test.json").read_text()) for x in (tmp_path / "four", cpu)]
    np.testing.assert_allclose(sweeps[0]["losses"], sweeps[1]["losses"], atol=0.08)
    np.testing.assert_allclose(losses(tmp_path / "four"), losses(cpu), atol=0.08)
    expected = ascjax.load(cpu).predict(tone(600), RATE).probabilities
    np.testing.assert_allclose(json.loads(result.stdout), expected, atol=0.08)


def test_nearly_every_row_is_real_for_many_files_of_any_length(trained, monkeypatch):
    def counted(self, parts, size):
        batches.append((sum(len(rows[0]) for rows in parts), size))
        return lambda: Results(*(np.ones((size, *x)) for x in ([3], [1], [1], [], [0])))

    with backend.target("cuda"):
        sizes = runtime.inference_batches(48_000, True)
    monkeypatch.setattr(runtime, "inference_batches", lambda *_: sizes)
    monkeypatch.setattr(Engine, "job", counted)
    for lengths in ([100] * 1000, np.random.default_rng(0).integers(100, 30_000, 1000)):
        batches, sound = [], tone(300, 4)
        ascjax.load(trained).predict_many([sound[:n] for n in lengths], RATE)
        real, run = np.sum(batches, axis=0)
        assert real >= 1000 and run - real < sizes[0]  # Only the last batch is padded.


@pytest.mark.slow
def test_a_run_finds_its_large_programs_compiled_by_other_threads(tones, tmp_path, monkeypatch):
    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and fun_name in ("jit(_call)", "jit(_fun)"):
            threads.append(threading.current_thread().name)

    monkeypatch.setattr(runtime, "inference_batches", lambda *_: (4, 4))
    config, threads = tiny(model__head=(11,), train__epochs=1), []  # No other test has this width.
    config = config.override(SEARCH | {"range_test.chunk_size": 2})
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        ascjax.train(config, tones, tmp_path, robustness=False)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert len(threads) >= 3 and all(x.startswith("ascjax-compiler") for x in threads), threads


def test_sharded_rows_load_in_pieces_and_reach_any_device(monkeypatch):
    monkeypatch.setattr(sharded_rows, "_PIECE_BYTES", 48)
    table = np.arange(69, dtype=np.int16).reshape(23, 3)
    rows = np.random.default_rng(0).integers(0, 23, (2, 8, 9))
    np.testing.assert_array_equal(
        sharded_rows.ShardedRows(table.__getitem__, 23, 2).take(rows), table[rows]
    )


def test_accelerators_refuse_a_batch_that_does_not_divide(monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: 2)
    with backend.target("cuda"), pytest.raises(UserError, match="batch_size=12"):
        runtime.devices_for(11)
    with backend.target("cuda"):
        assert runtime.devices_for(11, ascjax.recipe("compact").caches_features) == 1


@pytest.mark.parametrize(
    ("tasks", "node", "task", "visible", "expected"),
    [
        ("1(x4)", 3, 0, 8, list(range(8))),
        ("8(x2)", 1, 5, 8, [5]),
        ("4(x2),2", 2, 1, 8, [4, 5, 6, 7]),
        ("4", 0, 3, 2, [0, 1]),
    ],
)
def test_slurm_tasks_share_all_of_a_nodes_gpus(tasks, node, task, visible, expected):
    environment = {
        "SLURM_STEP_TASKS_PER_NODE": tasks,
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": str(task),
        "SLURM_GPUS_ON_NODE": "8",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(visible))),
    }
    assert hosts.slurm_devices(environment) == expected and hosts.slurm_devices({}) is None


def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for quota, cores in (("150000 100000", 2), ("max 100000", 64)):
        (tmp_path / "cpu.max").write_text(quota)
        assert usable_cores(tmp_path / "cpu.max") == cores


@pytest.mark.slow
def test_a_panel_is_fine_tuned_in_mixed_precision_on_several_labels(tones, tmp_path):
    clips = load_dataset(tones)
    labels = clips.clips["label"].replace("mid", "high;low")
    data = pd.DataFrame({"filename": clips.paths(), "label": labels})
    config = tiny("pretrained", train__fine_tune=True, train__multi_label=True)
    with backend.target("cuda"):
        metrics = ascjax.train(config, data, tmp_path)
        result = ascjax.load(tmp_path, always_answer=True).predict(tone(930), RATE)
    assert metrics["clip"]["mean_average_precision"] == 1
    assert set(result.label.split(";")) == {"high", "low"}
