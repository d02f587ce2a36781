import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ascjax import UserError
from ascjax.audio import clips
from ascjax.audio.clips import Clip, read_clips
from ascjax.audio.recording import BadAudioError, Recording
from ascjax.datasets.dataset import audio_clips
from ascjax.datasets.layouts import load_dataset
from ascjax.datasets.splits import group_ids

EXPECTED = [("a.wav", 0, 1.5, "dog bark"), ("a.wav", 62.25, 3600, "café")]
RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tAnnotation\n"


def spans_of(data):
    table = load_dataset(data).clips
    found = audio_clips(table.assign(path=table["filename"]))
    return [(*clip, label) for clip, label in zip(found, table["label"], strict=True)]


def saved(folder, name, text):
    (folder / "a.wav").touch()
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("start;end", "0;1.5", "62.25;3600"),
        ("Start Time;End Time", "0,0;1,5", "62,25;3600"),
        ("onset;offset", "0;1.5", "62.25;3,600.0"),
        ("start_time;end_time", "0:00;0:01.5", "01:02.25;1:00:00"),
        ("Begin Time (s);End Time (s)", "0.0;1.50", "62.25;3.6E+03"),
        ("offset;duration", "0;1.5", "62.25;3537.75"),
        ("start_ms;end_ms", "0;1500", "62250;3600000"),
        ("clip_start;clip_end", "0;1.5", "62.25;3600"),
        ("tmin;tmax;start_freq;end_freq", "0;1.5;1;2", "62.25;3600;1;2"),
        ("Start (mm:ss);End (mm:ss)", "0:00;0:01.5", "1:02.25;60:00"),
        ("start_msec;end_msec", "0;1500", "62250;3600000"),
        ("startTime;stop;start_sample", "0;1.5;7", "62.25;3600;9"),
    ],
)
def test_a_manifests_times_however_they_are_written(tmp_path, header, first, second):
    text = f"filename;{header};label\na.wav;{second};café\na.wav;{first};dog bark\n"
    assert spans_of(saved(tmp_path, "list.csv", text)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "0.000000\t1.500000\tdog bark\n\\\t10.0\t900.0\n62.25\t3600.0\tcafé\n"),
        ("A.wav.TXT", "\ufeffMy walk\r\n0,0\t1,5\tdog bark\t\r\n\t\t\r\n62,25\t3600\tcafé"),
        ("a_labels.txt", 'start,end,label\n"0","1.5","dog bark"\n62.25,3.6e3,café'),
        ("a.txt", "0 1.5 dog bark\n62.25  3600 café"),
        (
            "a.Table.1.selections.txt",
            RAVEN + "1\tWaveform 1\t1\t0\t1.5\t0\tdog bark\n"
            "1\tSpectrogram 1\t1\t0\t1.5\t90\tdog bark\n2\tWaveform 1\t1\t62.25\t3600\t0\tcafé\n",
        ),
    ],
)
def test_tracks_beside_their_audio(tmp_path, name, text):
    (tmp_path / "unlabelled.wav").touch()
    assert spans_of(saved(tmp_path, name, text)) == spans_of(tmp_path) == EXPECTED


def test_a_raven_table_of_several_files_uses_each_files_own_times(tmp_path):
    (tmp_path / "b.wav").touch()
    header = "Selection\tBegin Time (s)\tEnd Time (s)\tBegin File\tSpecies\tFile Offset (s)\n"
    text = header + "1\t1\t2\ta.wav\towl\t1\n2\t65\t67\tb.wav\twren\t5\n"
    assert spans_of(saved(tmp_path, "t.txt", text))[1] == ("b.wav", 5, 7, "wren")
    assert spans_of(saved(tmp_path, "a.Table.1.selections.txt", text).parent)[1][0] == "b.wav"
    with pytest.raises(UserError, match="File Offset"):
        load_dataset(saved(tmp_path, "t.txt", text.replace("File Offset (s)", "x")))


def test_a_note_beside_a_clip_is_no_track_and_a_stray_track_is_ambiguous(tmp_path):
    for label in "xy":
        (tmp_path / label).mkdir()
        saved(tmp_path / label, "a.txt", "Recorded at 5 in the café".encode("cp1252"))
    assert load_dataset(tmp_path).clips["label"].tolist() == ["x", "y"]
    saved(tmp_path / "x", "a.txt", "0\t1\tdog")
    with pytest.raises(UserError, match="none for y/a.wav"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.csv", "filename,label,start\na.wav,x,1", "needs both a start and an end"),
        ("m.csv", "filename,label,start,end\na.wav,x,1,", "line 2 .* both a start"),
        ("m.csv", "filename,label,start,end\na.wav,x,2,1", "line 2 .* must end after"),
        ("m.csv", "filename,label,start,end\na.wav,x,-1,1", "line 2 .* starts before its file"),
        ("m.csv", "filename,label,start,end\na.wav,x,2024-05-01,9", "rename the column"),
        ("m.csv", "filename;label;start;end\na.wav;x;0;1,500", "decimals or thousands"),
        ("m.csv", "filename;label;start;end\na.wav;x;2,5;1.500", "decimals or thousands"),
        ("m.csv", "filename,label,start_sample,end_sample\na.wav,x,0,9", "in seconds"),
        ("m.csv", "filename,fold,start,end\na.wav,1,0,1\na.wav,2,0.0,1", "other values"),
        ("a.txt", "0\t1\tdog\n5\t5\tpoint", "line 2 .* must end after"),
        ("a.txt", "n/a\t1\tdog\n5\t6\tcat", "line 1 .* needs seconds"),
        ("a.txt", "0\t1\tdog\n1 250\t1 300\tcat", "line 2 .* needs seconds"),
        ("a.txt", "0\t1\tdog\n5\t6\t", "line 2 .* has no label"),
        ("a.txt", "0\t1\tdog".encode("utf-16"), "not UTF-8"),
    ],
)
def test_times_that_could_be_misread_are_refused(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        load_dataset(saved(tmp_path, name, text))


@pytest.mark.parametrize(
    ("header", "cells"), [("from,to", "Oslo,Bergen"), ("stop", "4"), ("start", "2024-05-01")]
)
def test_columns_that_only_sound_like_times_are_left_alone(tmp_path, header, cells):
    text = f"filename,category,event_label,{header}\na.wav,x,y,{cells}"
    assert spans_of(saved(tmp_path, "m.csv", text)) == [("a.wav", 0, np.inf, "x")]


def test_a_files_spans_are_one_recording(tmp_path):
    text = "filename,label,start,end\na.wav,x,0,1\na.wav,y,1,2\nb.wav,x,,"
    table = load_dataset(saved(tmp_path, "m.csv", text)).clips
    assert group_ids(table).tolist() == [0, 0, 1]


def ramp(seconds, block, opened):
    def from_file(_):
        opened.append(True)
        starts = range(0, 1000 * seconds, block)
        ends = (min(start + block, 1000 * seconds) for start in starts)
        return Recording(1000, 1, map(np.arange, starts, ends, strict=False))

    return from_file


@given(
    spans=st.lists(st.tuples(st.integers(0, 220), st.integers(1, 150)), min_size=1, max_size=8),
    block=st.integers(700, 90_000),
)
def test_any_spans_give_the_samples_that_slicing_gives(spans, block):
    wanted = [Clip("a", start, start + length) for start, length in spans]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clips, "from_file", ramp(200, block, []))
        results = read_clips(lambda x: np.concatenate(list(x.blocks)), wanted)
    for (_, start, end), result in zip(wanted, results, strict=True):
        if end > 200:
            assert isinstance(result, BadAudioError) and "which is at 200 s" in str(result)
        else:
            assert np.array_equal(result, np.arange(1000 * start, 1000 * end))


def test_an_hour_with_360_spans_is_decoded_once_in_flat_memory(monkeypatch):
    monkeypatch.setattr(clips, "from_file", ramp(3600, 7000, opened := []))
    wanted = [Clip("a", start, start + 10) for start in range(0, 3600, 10)]
    tracemalloc.start()
    counts = list(clips.each_clip("", lambda x: sum(map(len, x.blocks)), wanted))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts == [10_000] * 360 and len(opened) == 1 and peak < 3_600_000 * 8 / 20


@pytest.mark.parametrize(
    ("name", "columns", "cells"),
    [
        ("a.Table.1.selections.txt", "Class\tSpecies", "A\tbus"),
        ("a.Table.1.selections.txt", "Species\tAnnotation", "\tbus"),
        ("a.BirdNET.selection.table.txt", "Common Name\tSpecies Code\tConfidence", "bus\tb1\t0.9"),
    ],
)
def test_a_raven_tables_label_is_its_species(tmp_path, name, columns, cells):
    text = f"Selection\tBegin Time (s)\tEnd Time (s)\t{columns}\n1\t0\t9\t{cells}\n"
    assert spans_of(saved(tmp_path, name, text).parent) == [("a.wav", 0, 9, "bus")]


def test_a_raven_table_labels_the_one_file_that_it_names(tmp_path):
    header = "Selection\tBegin Time (s)\tEnd Time (s)\tBegin File\tFile Offset (s)\tSpecies\n"
    saved(tmp_path, "a.Table.1.selections.txt", header + "1\t0\t9\tlater.wav\t0\tbus\n")
    with pytest.raises(UserError, match="labels later.wav, which is not beside it"):
        load_dataset(tmp_path)
    (tmp_path / "later.wav").touch()
    assert spans_of(tmp_path) == [("later.wav", 0, 9, "bus")]


def test_audacitys_quotes_are_text_and_a_start_just_before_zero_is_zero(tmp_path):
    path = saved(tmp_path, "a.txt", '-0.002\t10\t"far" bus\n10\t20\t"beach\n')
    assert spans_of(path) == [("a.wav", 0, 10, '"far" bus'), ("a.wav", 10, 20, '"beach')]
