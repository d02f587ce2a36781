import os
import struct

import av
import numpy as np
import pytest
import scipy.signal
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from ascjax.audio import decoding, recording, segments, silence
from ascjax.export.functions import band_filter
from tests.support import RATE, peak_hz, scene, tone, write


def decoded(path, rate=RATE):
    return np.concatenate(list(recording.resampled(decoding.from_file(str(path)), rate)))


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels", "tolerance"),
    [
        ("a.WAV", "PCM_24", RATE, 2, 1e-6),
        ("a.wav", "PCM_U8", RATE, 1, 1e-2),
        ("a.wav", "DOUBLE", 44_100, 6, 1e-4),
        ("é 1.flac", "PCM_16", 16_000, 1, 1e-4),
        ("a.aiff", "PCM_32", RATE, 1, 1e-6),
        ("a.ogg", "VORBIS", 32_000, 2, 2e-2),
        ("a.mp3", "MPEG_LAYER_III", 32_000, 1, 2e-2),
    ],
)
def test_one_sound_in_any_container(tmp_path, name, subtype, rate, channels, tolerance):
    sound = np.tile(tone(440, 1, rate, noise=0)[:, None], channels)
    result = decoded(write(tmp_path / name, sound, rate, subtype=subtype))
    assert len(result) == RATE
    np.testing.assert_allclose(result[400:-400], tone(440, 1, noise=0)[400:-400], atol=tolerance)


def test_a_long_mp3_has_no_seams(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_VALUES", 5000)
    path = write(tmp_path / "a.mp3", tone(440, 3, 32_000), 32_000)
    np.testing.assert_allclose(decoded(path, 32_000), soundfile.read(path)[0], atol=1e-6)


def test_a_header_that_overstates_the_length_is_not_believed(tmp_path):
    path = write(tmp_path / "a.mp3", tone(440, 2, 32_000), 32_000)
    data = bytearray(path.read_bytes())
    at = max(data.find(b"Xing"), data.find(b"Info")) + 8
    data[at : at + 4] = (100_000).to_bytes(4, "big")
    path.write_bytes(data)
    assert decoding.header_of(str(path)).seconds > 1000
    assert len(decoded(path)) == pytest.approx(2 * RATE, rel=0.05)


def test_a_header_that_understates_the_length_is_not_believed(tmp_path):
    sound = np.concatenate([tone(440, 1, 32_000, noise=0.2), tone(440, 9, 32_000, noise=0)])
    data = write(tmp_path / "a.mp3", sound, 32_000).read_bytes()
    at = data.find(b"Xing")
    for content, seconds in {
        data[:at] + b"none" + data[at + 4 :]: 10,
        data[: at + 8] + (50).to_bytes(4, "big") + data[at + 12 :]: 10,
        data + data: 20,
        data + bytes(9000): 10,
    }.items():
        (tmp_path / "b.mp3").write_bytes(content)
        assert len(decoded(tmp_path / "b.mp3")) / RATE == pytest.approx(seconds, abs=0.2)


def test_each_kind_of_bad_file_gets_its_reason(tmp_path):
    whole = write(tmp_path / "whole.flac", tone(440, 5)).read_bytes()
    for name, content in {
        "cut.flac": whole[:9000],
        "empty.wav": b"",
        "a.m4a": b"x",
        "text.ogg": b"hi" * 99,
    }.items():
        (tmp_path / name).write_bytes(content)
    write(tmp_path / "nan.wav", np.array([0, np.nan]), subtype="FLOAT")
    write(tmp_path / "none.wav", np.zeros(0))
    write(tmp_path / "slow.wav", np.zeros(9), 10)
    write(tmp_path / "wide.wav", np.zeros((9, 65)))
    for name, reason in {
        "cut.flac": "cut short",
        "empty.wav": "is empty",
        "a.m4a": "not audio",
        "text.ogg": "not audio",
        "nan.wav": "NaN",
        "none.wav": "no samples",
        "slow.wav": "10 Hz",
        "wide.wav": "65 channels",
        "absent.wav": "does not exist",
    }.items():
        with pytest.raises(decoding.BadAudioError, match=reason):
            decoded(tmp_path / name)


def fingerprint(path):
    watcher = recording.Fingerprint()
    list(watcher.watch(decoding.from_file(str(path))).blocks)
    return watcher.value


def stating(wav, size):
    at = wav.index(b"data") + 4
    return wav[:at] + struct.pack("<I", size) + wav[at + 4 :]


TAGS = b"LIST" + struct.pack("<I", 9000) + b"INFO".ljust(9000, b"x")


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT", "PCM_U8"])
@pytest.mark.parametrize(
    "trailer",
    [b"", TAGS + b"TAG".ljust(128, b"y"), b"ID3\3\0\0\0\0\x40\0".ljust(8202, b"z")],
    ids=len,
)
@pytest.mark.parametrize("stated", [0, 1200, 2**32 - 1, None])
def test_a_wav_is_read_whole_whatever_size_it_states(tmp_path, subtype, trailer, stated):
    path = write(tmp_path / "a.wav", np.c_[tone(440, 1), tone(900, 1)], subtype=subtype)
    expected, wav = decoded(path), path.read_bytes()
    path.write_bytes((wav if stated is None else stating(wav, stated)) + trailer)
    np.testing.assert_array_equal(decoded(path), expected)


@pytest.mark.slow
def test_a_wav_whose_size_wrapped_at_4_gib(tmp_path):
    path = write(tmp_path / "a.wav", np.zeros((10, 8)), subtype="DOUBLE")
    with path.open("r+b") as file:
        file.seek(2**32, 2)  # a hole, which takes no room on the disk
        file.write(TAGS)
    assert sum(map(len, decoding.from_file(str(path)).blocks)) == 10 + 2**32 // 64


@pytest.mark.parametrize(("name", "tag"), [("a.ogg", b""), ("a.wav", b""), ("a.wav", b"TAG" * 43)])
def test_files_joined_end_to_end_are_both_read(tmp_path, name, tag):
    second = np.c_[tone(900, 1, 16_000), tone(900, 1, 16_000)]
    parts = [write(tmp_path / name, *x).read_bytes() for x in ((tone(440, 1),), (second, 16_000))]
    (tmp_path / name).write_bytes(tag.join([*parts, parts[0]]))
    peaks = [peak_hz(third) for third in decoded(tmp_path / name).reshape(3, RATE)]
    assert peaks == pytest.approx([440, 900, 440], abs=1)


def test_a_channel_wired_backwards_is_turned_over_and_others_are_not(tmp_path):
    one, other = tone(440, 10), tone(900, 10)
    for channels, expected in [
        ((one, -one), one),
        ((one, 0.1 * other - one), one - 0.05 * other),
        ((0 * one, one, -one), one * 2 / 3),
        ((one, -other), (one - other) / 2),
    ]:
        path = write(tmp_path / "a.wav", np.stack(channels, 1), subtype="FLOAT")
        np.testing.assert_allclose(decoded(path), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "codec"),
    [(f"a.{suffix}", "aac") for suffix in ("m4a", "aac", "MP4", "3gp", "mov")]
    + [("a.webm", "libopus"), ("a.mkv", "ac3")],
)
def test_phone_and_video_formats(tmp_path, name, codec):
    sound = np.tile(tone(440, 3, 48_000, noise=0), (2, 1))
    with av.open(tmp_path / name, "w") as container:
        container.metadata["title"] = "cafe-tag"
        stream = container.add_stream(codec, 48_000)
        frame = av.AudioFrame.from_ndarray(sound, "fltp", "stereo")
        frame.sample_rate, frame.pts = 48_000, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    latin = (tmp_path / name).read_bytes().replace(b"cafe-tag", b"caf\xe9-tag")
    (tmp_path / name).write_bytes(latin)
    assert decoding.find_files(tmp_path) == [name]
    result = decoded(tmp_path / name)
    assert (len(result) / RATE, result.std()) == pytest.approx((3, sound.std()), rel=0.03)
    assert peak_hz(result) == pytest.approx(440, abs=1)
    assert decoding.header_of(str(tmp_path / name)).seconds == pytest.approx(3, rel=0.5)
    if name in ("a.webm", "a.mkv", "a.m4a"):
        os.truncate(tmp_path / name, (tmp_path / name).stat().st_size // 2)
        with pytest.raises(decoding.BadAudioError):
            decoded(tmp_path / name)


def test_an_inverted_channel_is_found_after_a_quiet_start():
    hiss = np.random.default_rng(0).normal(0, 3e-5, (2**19, 2))
    both = np.r_[hiss, tone(440, 20)[:, None] * [1, -1]]
    result = np.concatenate(list(recording.from_array(both.tolist(), RATE).blocks))
    np.testing.assert_allclose(result[2**19 + RATE :], tone(440, 20)[RATE:], atol=1e-6)


def test_a_playlist_does_not_open_other_files(tmp_path):
    write(tmp_path / "b.wav", tone(440))
    (tmp_path / "a.m4a").write_text("ffconcat version 1.0\nfile b.wav\n")
    with pytest.raises(decoding.BadAudioError, match="not audio"):
        decoded(tmp_path / "a.m4a")


def test_silence_is_told_from_quiet_sound_and_from_a_click():
    rows = np.zeros((6, RATE), np.float32)
    rows[1], rows[2, 7], rows[3, :80] = 2.4e-4, 0.5, tone(440, 0.01)
    rows[4], rows[5, :2000] = 2e-4 * tone(440, 1), tone(440, 0.25)
    assert silence.activity(rows, RATE).tolist() == [0, 0, 1, 1, 2, 2]
    activities, owners = np.array([2, 1, 0, 1, 0, 0], np.int8), np.array([0, 0, 0, 1, 1, 2])
    assert silence.non_silent(activities, owners).tolist() == [1, 0, 0, 1, 0, 1]


def test_a_fingerprint_follows_the_samples_and_not_the_file(tmp_path):
    sound = (tone(440) * 30_000).astype(np.int16)
    paths = write(tmp_path / "a.wav", sound), write(tmp_path / "b.flac", np.stack([sound] * 2, 1))
    first, second = (fingerprint(path) for path in paths)
    assert first == second != fingerprint(write(tmp_path / "c.wav", sound[1:]))


def cut(total, block, length, hop):
    ramp = np.arange(total, dtype=np.float32)
    blocks = (ramp[i : i + block] for i in range(0, total, block))
    groups = list(
        segments.cut(decoding.Recording(1000, 1, blocks), segments.Framing(1000, length, hop))
    )
    for each in groups:
        np.testing.assert_allclose(1000 * each.spans[:, 0], each.audio[:, 0])
    return np.concatenate([group.audio for group in groups])


@pytest.mark.parametrize(
    ("total", "starts"),
    [(297, [0, 100, 197]), (300, [0, 100, 200]), (303, [0, 100, 200]), (250, [0, 100, 150])],
)
def test_no_segment_is_lost_or_near_empty(total, starts):
    assert cut(total, 64, 100, 100)[:, 0].tolist() == starts


def test_a_short_clip_is_looped():
    assert cut(3, 2, 8, 8).tolist() == [[0, 1, 2, 0, 1, 2, 0, 1]]


@given(st.integers(20, 300), st.integers(1, 90), st.integers(1, 20))
def test_segments_cover_the_clip_however_it_is_read(total, block, hop):
    result = cut(total, block, 20, hop)
    np.testing.assert_array_equal(result, cut(total, total, 20, hop))
    assert (np.diff(result, axis=1) == 1).all()
    assert result[0, 0] == 0 and total - 1 - result[-1, -1] <= 0.1 * hop
    assert ((np.diff(result[:, 0]) > 0) & (np.diff(result[:, 0]) <= hop)).all()


@given(st.floats(-8, 2))
def test_rounding_twice_changes_nothing(exponent):
    sound = np.float32(10**exponent) * tone(440)[None]
    pcm, gains = segments.quantize(sound)
    assert np.abs(pcm).max() == 32_767
    np.testing.assert_array_equal(segments.quantize(pcm * gains)[0], pcm)


@given(st.integers(1, 9000), st.integers(1, 3000))
def test_cutting_the_band_is_one_filter_to_the_very_ends(total, block):
    framing, sound = segments.Framing(RATE, 1, 1, 1800), scene(0, 1.2)[:total]
    resample, chunks = framing.resampler(RATE), np.split(sound, range(block, total, block))
    ours = np.concatenate([*(resample(x, False) for x in chunks), resample(sound[:0], True)])
    expected = scipy.signal.correlate(sound, band_filter(framing), "same")
    np.testing.assert_allclose(ours, expected, atol=1e-5)
