"""Real processes: killed, interrupted, and joined over loopback."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

import ascjax
from tests.support import flags, small, tiny

CHANGES = small("spectrogram") | {
    "train.epochs": 10,
    "train.validation_fraction": 0.2,
    "train.checkpoint_seconds": 0,
}
# At a high rate, training amplifies the rounding that differs between device counts.
GENTLE = CHANGES | {"train.learning_rate": 0.002}
SEARCH = {"train.learning_rate": None, "range_test.sweeps": 1, "range_test.max_rate": 0.1}


def start(data, workdir, changes, *more, devices=2):
    command = [sys.executable, "-m", "ascjax.main", "--config=spectrogram", *flags(changes), *more]
    return subprocess.Popen(
        [*command, f"--data={data}", f"--workdir={workdir}"],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == status and "Traceback" not in output, output
    return output


def wait_for_a_save(process, workdir, whole):
    """Returns when a new checkpoint is being written, or with `whole`, when one is complete."""
    before = set(workdir.glob("checkpoints/*"))
    while not any(p.name.isdigit() == whole for p in set(workdir.glob("checkpoints/*")) - before):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.002)


def weights(workdir):
    return load_file(workdir / "model/weights.safetensors")


@pytest.mark.slow
def test_kills_and_signals_resume_to_the_very_same_weights(tones, tmp_path):
    changes = CHANGES | SEARCH
    seldom_saved = tiny("spectrogram").override(changes | {"train.checkpoint_seconds": 600})
    ascjax.train(seldom_saved, tones, tmp_path / "whole")
    workdir, rng, output = tmp_path / "broken", random.Random(0), ""
    for number, whole, status in [
        (signal.SIGKILL, False, -9),
        (signal.SIGTERM, True, 143),
        (signal.SIGKILL, True, -9),
        (signal.SIGINT, True, 130),
        (signal.SIGKILL, False, -9),
    ]:
        process = start(tones, workdir, changes)
        wait_for_a_save(process, workdir, whole)
        time.sleep(rng.uniform(0, 0.05 if whole else 0.01))
        process.send_signal(number)
        output += finish(process, status)
    output += finish(start(tones, workdir, changes))
    assert output.count("The range test picked") == 1 and output.count("Resuming") >= 4
    for name, array in weights(tmp_path / "whole").items():
        np.testing.assert_array_equal(weights(workdir)[name], array)
    assert len((workdir / "history.jsonl").read_text().splitlines()) == 10


@pytest.mark.slow
def test_two_processes_match_one_and_resume_on_one_device(tones, tmp_path):
    expected = ascjax.train(tiny("spectrogram").override(GENTLE), tones, tmp_path / "one")

    def start_pair():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            place = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"
        return [
            start(tones, tmp_path / "two", GENTLE, *place, f"--process_id={index}", devices=1)
            for index in range(2)
        ]

    pair = start_pair()
    wait_for_a_save(pair[0], tmp_path / "two", whole=True)
    pair[1].terminate()  # one host is pre-empted, and both must stop
    assert all("Stopped at step" in finish(process, 143) for process in pair)
    shutil.copytree(tmp_path / "two", tmp_path / "moved")
    for process in [*start_pair(), start(tones, tmp_path / "moved", GENTLE, devices=1)]:
        assert "Resuming" in finish(process)
    for folder in (tmp_path / "two", tmp_path / "moved"):
        for name, array in weights(tmp_path / "one").items():
            np.testing.assert_allclose(weights(folder)[name], array, atol=1e-3, err_msg=str(folder))
        metrics = ascjax.files.read_json(folder / "metrics.json")
        assert metrics["segment"] == pytest.approx(expected["segment"], abs=1e-3)
