"""Recorders' clocks, Raven tables and counts by the hour."""

import csv
import io
import json
import struct
from datetime import datetime, timedelta

import crowsetta
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from ascjax.audio.clock import start_time
from ascjax.datasets.dataset import audio_clips
from ascjax.datasets.layouts import load_dataset
from ascjax.inference.counts import counts_of
from ascjax.inference.events import Event, Found
from tests.support import PITCHES, RATE, cli, tone, write


def wav(path, name=b"JUNK", body=b"  "):
    """A short WAV with one more chunk before its samples."""
    soundfile.write(file := io.BytesIO(), tone(300), RATE, format="WAV")
    whole = file.getvalue()
    rest = whole[8:36] + name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)
    rest += whole[36:]
    path.write_bytes(b"RIFF" + struct.pack("<I", len(rest)) + rest)
    return str(path)


def audiomoth(zone):
    text = f"Recorded at 23:58:07 04/05/2026 (UTC{zone}) by AudioMoth 0FE081F80FE081F0".encode()
    return b"LIST", b"INFOICMT" + struct.pack("<I", 384) + text.ljust(384, b"\0")


def bext(text):
    return b"bext", (bytes(320) + text).ljust(602, b"\0")


@pytest.mark.parametrize(
    ("name", "chunk", "expected"),
    [
        ("20260504_235807.WAV", audiomoth(""), "2026-05-04T23:58:07+00:00"),
        ("a.wav", audiomoth("+10"), "2026-05-04T23:58:07+10:00"),
        ("a.wav", audiomoth("-0:30"), "2026-05-04T23:58:07-00:30"),
        ("a.wav", audiomoth("-3:30"), "2026-05-04T23:58:07-03:30"),
        ("20260504_235807T.WAV", audiomoth(""), None),
        (
            "S4A_20260504_000000.wav",
            (b"guan", b"GUANO|Version: 1.0\nTimestamp: 2026-05-04T06:30:00-04:30\n\n"),
            "2026-05-04T06:30:00-04:30",
        ),
        ("a.wav", (b"guan", b"GUANO|Version: 1.0\nTimestamp: soon\n\n"), None),
        ("SMM01_20260504_063000.wav", bext(b"2027-01-0112:00:00"), "2026-05-04T06:30:00"),
        ("20260504T063000+1000_dawn.wav", (), "2026-05-04T06:30:00+10:00"),
        ("20260504T063000Z.wav", (), "2026-05-04T06:30:00+00:00"),
        ("20260504_063000-0001.wav", (), "2026-05-04T06:30:00"),
        ("20260504_063000-0100.wav", (), "2026-05-04T06:30:00"),
        ("ZOOM0001.WAV", bext(b"2026:05:0406-30-00"), "2026-05-04T06:30:00"),
        ("ZOOM0001.WAV", bext(b""), None),
        ("20261399_063000.wav", (), None),
        ("120260504_063000.wav", (), None),
    ],
)
def test_a_recording_begins_when_its_recorder_says(tmp_path, name, chunk, expected):
    found = start_time(wav(tmp_path / name, *chunk))
    assert (found and found.isoformat()) == expected


@given(
    recordings=st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 1500)), max_size=4),
    unit=st.sampled_from(["hour", "day"]),
)
def test_counts_are_those_of_going_through_each_minute(recordings, unit):
    first, length = datetime(2026, 5, 4), {"hour": 60, "day": 1440}[unit]
    found, events, minutes = [], np.zeros(99), np.zeros(99)
    for start, count in recordings:
        barks = [Event(60.0 * x, 60.0 * x + 90, "dog", 1.0) for x in range(0, count, 7)]
        found.append(Found("", barks, 60.0 * count, first + timedelta(minutes=start)))
        np.add.at(minutes, (start + np.arange(count)) // length, 1)
        np.add.at(events, (start + np.arange(0, count, 7)) // length, 1)
    assert list(counts_of(found, ["cat", "dog"], unit)) == [
        (
            first + timedelta(minutes=length * int(n)),
            label,
            events[n] * (label == "dog"),
            minutes[n],
        )
        for n in np.flatnonzero(minutes)
        for label in ("cat", "dog")
    ]


def test_times_counts_and_raven_tables_of_a_recorders_card(trained, tmp_path, capsys):
    card = tmp_path / "card"
    sound = np.concatenate([tone(PITCHES[x], 2.4) for x in ("low", "high")])
    for name in ("20260504_235959.wav", "20260505_010000.wav"):
        write(card / name, sound)
    predict = "predict", f"--model={trained}", card, "--always_answer", "--min_seconds=1"

    assert cli(*predict, "--events", f"--output={tmp_path}/events.csv") == 0
    rows = list(csv.DictReader((tmp_path / "events.csv").read_text().splitlines()))
    assert [(x["label"], x["time"][8:]) for x in rows] == [
        ("low", "04T23:59:59.000"),
        ("high", "05T00:00:01.400"),
        ("low", "05T01:00:00.000"),
        ("high", "05T01:00:02.400"),
    ]

    assert cli(*predict, "--events", "--format=raven", f"--output={tmp_path}/found.txt") == 0
    table = crowsetta.formats.bbox.Raven.from_file(tmp_path / "found.txt", "Common Name")
    assert [(x.onset, x.label) for x in table.to_bbox()][1:3] == [(2.4, "high"), (4.8, "low")]
    as_csv, as_raven = (load_dataset(tmp_path / x) for x in ("events.csv", "found.txt"))
    assert audio_clips(as_raven.clips, "filename") == audio_clips(as_csv.clips, "filename")
    assert list(as_raven.clips["label"]) == list(as_csv.clips["label"])

    capsys.readouterr()
    assert cli(*predict, "--counts=day", "--format=json", f"--plot={tmp_path}/counts.png") == 0
    counts = [tuple(x.values()) for x in json.loads(capsys.readouterr().out) if x["events"]]
    assert counts == [
        ("2026-05-04T00:00:00", "low", 1, 0.017),
        ("2026-05-05T00:00:00", "high", 2, 0.143),
        ("2026-05-05T00:00:00", "low", 1, 0.143),
    ]
    assert (tmp_path / "counts.png").read_bytes().startswith(b"\x89PNG")

    write(card / "unnamed.wav", sound)
    assert cli(*predict, "--counts=hour") == 1
    assert "unnamed.wav" in capsys.readouterr().err
