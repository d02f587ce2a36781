"""Real processes: killed, interrupted, and joined over loopback."""

import json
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
from ascjax.training.workdir import locked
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


def start_pair(data, workdir, *more):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2", *more
    return [start(data, workdir, GENTLE, *place, f"--process_id={n}", devices=1) for n in range(2)]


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
    pair = start_pair(tones, tmp_path / "two")
    wait_for_a_save(pair[0], tmp_path / "two", whole=True)
    pair[1].terminate()  # one host is pre-empted, and both must stop
    assert all("Stopped at step" in finish(process, 143) for process in pair)
    shutil.copytree(tmp_path / "two", tmp_path / "moved")
    for process in [
        *start_pair(tones, tmp_path / "two"),
        start(tones, tmp_path / "moved", GENTLE, devices=1),
    ]:
        assert "Resuming" in finish(process)
    for folder in (tmp_path / "two", tmp_path / "moved"):
        for name, array in weights(tmp_path / "one").items():
            np.testing.assert_allclose(weights(folder)[name], array, atol=1e-3, err_msg=str(folder))
        metrics = json.loads((folder / "metrics.json").read_text())
        assert metrics["segment"] == pytest.approx(expected["segment"], abs=1e-3)


@pytest.mark.slow
def test_an_error_on_the_first_host_alone_stops_the_others(tones, tmp_path):
    with locked(tmp_path):  # Only the first host takes this lock.
        for process in start_pair(tones, tmp_path):
            assert "Another job is using" in finish(process, 1)


@pytest.mark.slow
def test_a_late_host_is_waited_for_and_an_early_sigterm_is_not_swallowed(tones, tmp_path):
    (plugin := tmp_path / "late.py").write_text(
        "import pathlib, time, jax\n"
        "index = jax.process_index()\n"
        f"pathlib.Path({str(tmp_path)!r}, f'joined{{index}}').touch()\n"
        "time.sleep(40 * index)\n"
    )
    pair = start_pair(tones, tmp_path / "stopped", f"--plugin={plugin}")
    while not (tmp_path / "joined1").exists():
        assert pair[1].poll() is None
        time.sleep(0.05)
    for process in pair:
        process.terminate()
    for process in pair:
        finish(process, -signal.SIGTERM)
    for process in start_pair(tones, tmp_path / "run", f"--plugin={plugin}"):
        finish(process)
    assert (tmp_path / "run/metrics.json").is_file()


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_written_is_one_message_and_the_run_resumes(tones, tmp_path):
    (plugin := tmp_path / "limit.py").write_text(
        "import resource\n"
        "from ascjax.training.checkpoints import Checkpoints\n"
        "save = Checkpoints.save\n"
        "def limited(self, state, *rest):\n"
        "    if state.step > 2:\n"
        "        self._orbax.wait()\n"
        "        resource.setrlimit(resource.RLIMIT_FSIZE, (900, 900))\n"
        "    save(self, state, *rest)\n"
        "Checkpoints.save = limited\n"
    )
    output = finish(start(tones, tmp_path / "run", CHANGES, f"--plugin={plugin}"), 1)
    assert "Could not write a checkpoint" in output and len(output.splitlines()) < 12
    assert "Resuming" in finish(start(tones, tmp_path / "run", CHANGES))
