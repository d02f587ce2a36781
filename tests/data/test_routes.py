"""One recording gives one timeline, whether it comes as a file, a pipe, a stream or an array."""

import contextlib
import fcntl
import functools
import io
import json
import os
import signal
import struct
import subprocess
import sys
import termios
import threading
import time

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from ascjax.audio import decoding, pcm, recording, segments
from tests.support import RATE, cli, peak_hz, scene, tone, write

FRAMING = segments.Framing(RATE, 2000, 1500)
TAGS = b"LIST" + struct.pack("<I", 30) + b"INFO".ljust(30, b"x")


def encoded(sound, rate=RATE, container="WAV", subtype=None):
    soundfile.write(buffer := io.BytesIO(), sound, rate, subtype, format=container)
    return buffer.getvalue()


@contextlib.contextmanager
def pipe_of(content, cuts=()):
    """A pipe that holds one chunk at a time, so that the reader meets every cut."""
    reader, writer = os.pipe()

    def send():
        with contextlib.suppress(OSError), io.FileIO(writer, "w") as file:
            for first, last in zip([0, *cuts], [*cuts, len(content)], strict=True):
                file.write(content[first:last])
                while fcntl.ioctl(reader, termios.FIONREAD, bytes(4)) != bytes(4):
                    time.sleep(1e-4)

    (sender := threading.Thread(target=send, daemon=True)).start()
    with os.fdopen(reader) as pipe:
        yield pipe
    sender.join()


def windows(source):
    return [np.concatenate(x) for x in zip(*segments.cut(source, FRAMING), strict=True)]


def samples(path):
    return np.concatenate(list(recording.resampled(decoding.from_file(str(path)), RATE)))


@st.composite
def sounds(draw):
    """Channels of one scene, which may start in silence and may be wired backwards."""
    rate, seed = draw(st.sampled_from([RATE, 11_025])), draw(st.integers(0, 99))
    signs = draw(st.lists(st.sampled_from([1, -1, 0]), min_size=1, max_size=3))
    sound = scene(seed, draw(st.floats(0.05, 2)), rate)[:, None] * signs
    return np.pad(sound, [(draw(st.sampled_from([0, rate])), 0), (0, 0)]), rate


@given(
    sound=sounds(),
    form=st.sampled_from(["WAV", "WAVEX", "RF64", "AIFF"]),
    subtype=st.sampled_from(["PCM_16", "PCM_24", "PCM_32", "FLOAT"]),
    stated=st.sampled_from([None, 0, 240, 2**32 - 1]),
    trailer=st.sampled_from([b"", TAGS]),
    shares=st.lists(st.floats(0, 1), max_size=6),
)
def test_any_audio_in_any_chunks_by_any_route_gives_the_same_windows(
    tmp_path_factory, sound, form, subtype, stated, trailer, shares
):
    content = encoded(*sound, form, subtype)
    truth, rate = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
    if form.startswith("WAV"):
        at = content.index(b"data") + 4
        size = content[at : at + 4] if stated is None else struct.pack("<I", stated)
        content = content[:at] + size + content[at + 4 :] + trailer
    (path := tmp_path_factory.getbasetemp() / "route").write_bytes(content)
    expected = windows(recording.from_array(truth, rate))
    chunks = np.split(truth, sorted(int(x * len(truth)) for x in shares))
    with pipe_of(content, sorted([5, 30, *(int(x * len(content)) for x in shares)])) as pipe:
        for source in (
            decoding.from_file(str(path)),
            decoding.from_pipe(pipe.fileno()),
            recording.mixed_down(rate, truth.shape[1], iter(chunks)),
        ):
            ours = windows(source)
            # A pad byte after an odd number of bytes is no whole frame, and so is never a sample.
            np.testing.assert_allclose(ours[0], expected[0], atol=1e-6)
            np.testing.assert_allclose(ours[1], expected[1])


def test_a_stale_size_in_a_very_short_file_is_not_taken_for_padding(tmp_path):
    content = bytearray(encoded(sound := scene(0, 0.2)))
    struct.pack_into("<I", content, content.index(b"data") + 4, 240)
    (tmp_path / "a.wav").write_bytes(content)
    np.testing.assert_allclose(samples(tmp_path / "a.wav"), sound, atol=1e-4)


def test_joined_files_and_raw_samples_through_a_pipe(tmp_path):
    first, second = encoded(scene(0, 1)), encoded(scene(1, 1, 16_000), 16_000, "RF64", "PCM_24")
    (tmp_path / "a.wav").write_bytes(first + second)
    assert len(samples(tmp_path / "a.wav")) == 2 * RATE
    with pipe_of(first + second, [len(first) + 2]) as pipe:
        piped = np.concatenate(list(decoding.from_pipe(pipe.fileno()).blocks))
    np.testing.assert_allclose(piped, samples(tmp_path / "a.wav"), atol=1e-6)
    with pipe_of(first[44:], [1, 4]) as pipe:
        raw = np.concatenate(list(decoding.from_pipe(pipe.fileno(), pcm.Layout(RATE, 1)).blocks))
    np.testing.assert_array_equal(raw, piped[:RATE])


def test_an_aiff_with_a_stale_size_and_mp3s_of_two_rates_are_read_whole(tmp_path):
    aiff = bytearray(encoded(scene(0, 3), container="AIFF"))
    struct.pack_into(">I", aiff, aiff.index(b"COMM") + 10, RATE)
    struct.pack_into(">I", aiff, aiff.index(b"SSND") + 4, 2 * RATE + 8)
    (tmp_path / "a.aiff").write_bytes(aiff)
    np.testing.assert_allclose(samples(tmp_path / "a.aiff"), scene(0, 3), atol=1e-4)
    parts = (encoded(tone(hz, 3, rate), rate, "MP3") for hz, rate in [(440, 44_100), (900, 32_000)])
    (tmp_path / "a.mp3").write_bytes(b"".join(parts))
    both = samples(tmp_path / "a.mp3")
    assert len(both) / RATE == pytest.approx(6, abs=0.2)
    assert [peak_hz(x) for x in np.array_split(both, 2)] == pytest.approx([440, 900], abs=1)


def write_mp4(path, tracks, default=0):
    """Each track maps a start in seconds to the pitch of two seconds of tone."""
    with av.open(path, "w") as box:
        streams = [box.add_stream("aac", rate=16_000, layout="mono") for _ in tracks]
        for index, stream in enumerate(streams):
            stream.disposition = int(index == default)
        for stream, pieces in zip(streams, tracks, strict=True):
            for start, hz in pieces.items():
                for index, block in enumerate(tone(hz, 2.048, 16_000).reshape(-1, 1, 1024)):
                    frame = av.AudioFrame.from_ndarray(block, "fltp", "mono")
                    frame.sample_rate, frame.pts = 16_000, 16_000 * start + 1024 * index
                    box.mux(stream.encode(frame))
            box.mux(stream.encode(None))
    return path


def test_a_containers_clock_and_its_default_track_hold(tmp_path):
    gapped = samples(write_mp4(tmp_path / "gap.mp4", [{0: 440, 10: 900}]))
    assert len(gapped) / RATE == pytest.approx(12, abs=0.2)
    assert np.abs(gapped[3 * RATE : 9 * RATE]).max() < 1e-5
    assert peak_hz(gapped[int(10.2 * RATE) :]) == pytest.approx(900, abs=1)
    second = write_mp4(tmp_path / "two.mp4", [{0: 440}, {0: 900}], default=1)
    assert peak_hz(samples(second)) == pytest.approx(900, abs=1)


def test_predict_gives_a_pipe_the_files_rows_or_one_message(trained, tmp_path, monkeypatch, capsys):
    sound = np.r_[np.zeros((RATE, 2)), tone(930, 1)[:, None] * [1, -1]]
    path, command = write(tmp_path / "a.wav", sound), ("predict", f"--model={trained}")
    assert cli(*command, "--timeline", path) == 0
    expected = capsys.readouterr().out
    assert expected.count(",mid,") >= 4
    raw, layout = path.read_bytes()[44:], (f"--sample_rate={RATE}", "--channels=2")
    (tmp_path / "a.pcm").write_bytes(raw)
    assert cli(*command, "--timeline", *layout, tmp_path / "a.pcm") == 0
    assert capsys.readouterr().out == expected.replace("a.wav", "a.pcm")
    for content, flags in ((path.read_bytes(), ()), (raw, layout)):
        with pipe_of(content) as pipe:
            monkeypatch.setattr(sys, "stdin", pipe)
            assert cli(*command, *flags, "-") == 0
        assert capsys.readouterr().out == expected.replace(str(path), "stdin")
    for container in ("MP3", "OGG", "FLAC"):
        with pipe_of(encoded(sound, container=container)) as pipe:
            monkeypatch.setattr(sys, "stdin", pipe)
            assert cli(*command, "-") == 1
        assert "-f wav" in capsys.readouterr().err
    assert cli(*command, tmp_path / "a.pcm") == 1 and "--sample_rate" in capsys.readouterr().err


@pytest.mark.slow
def test_a_stalled_pipe_has_its_rows_flushed_and_stops_at_ctrl_c(trained):
    flags = f"--model={trained}", "--format=json", f"--sample_rate={RATE}"
    command = [sys.executable, "-m", "ascjax.main", "predict", *flags, "-"]
    # A shell starts a background job with Ctrl-C ignored, and a child would inherit that.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, preexec_fn=heed, **pipes) as process:
        try:
            process.stdin.write(encoded(tone(930, 0.24))[44:])
            process.stdin.flush()
            assert json.loads(process.stdout.readline()[1:])["label"] == "mid"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()


def test_samples_that_are_padded_to_four_bytes_stay_aligned(tmp_path):
    content = bytearray(encoded((tone(440, 1) * 2**23).astype(np.int32), subtype="PCM_32"))
    struct.pack_into("<H", content, 34, 24)
    (tmp_path / "a.wav").write_bytes(content)
    assert np.corrcoef(samples(tmp_path / "a.wav"), tone(440, 1))[0, 1] > 0.999


def test_a_compressed_wav_that_goes_on_past_its_header_is_refused(tmp_path):
    content, path = encoded(scene(0, 4), subtype="IMA_ADPCM"), tmp_path / "a.wav"
    at = content.index(b"data") + 4
    for damaged in (2 * content, content[:at] + struct.pack("<I", 1024) + content[at + 4 :]):
        path.write_bytes(damaged)
        with pytest.raises(recording.BadAudioError, match="more than its header says"):
            samples(path)
    path.write_bytes(content + b"LIST" + struct.pack("<I", 9000) + bytes(9000))
    assert len(samples(path)) == pytest.approx(4 * RATE, rel=0.02)


def test_an_aiffs_later_chunks_are_no_audio(tmp_path):
    chunks = b"(c) \0\0\0\4mine" + b"APPL" + struct.pack(">I", 9000) + b"z" * 9000
    (tmp_path / "a.aiff").write_bytes(encoded(scene(0, 1), container="AIFF") + chunks)
    assert len(samples(tmp_path / "a.aiff")) == RATE
