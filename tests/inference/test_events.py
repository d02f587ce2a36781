import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ascjax
from ascjax import UserError
from ascjax.datasets.layouts import load_dataset
from ascjax.datasets.times import SPAN
from ascjax.inference import event_tables
from ascjax.inference.events import Event, Found, best_paths
from ascjax.inference.prediction import Prediction
from ascjax.inference.timeline import Timeline
from ascjax.tasks import MULTI_LABEL, SINGLE_LABEL
from tests.support import RATE, cli, tone, write


def prediction(text, task=SINGLE_LABEL):
    """A window for each letter. A space is silence, and ? is unfamiliar."""
    rows = {"a": [0.9, 0.1], "b": [0.1, 0.9], "x": [0.9, 0.9], ".": [0.1, 0.1]}
    values, letters = np.array([rows.get(x, [0.9, 0.1]) for x in text]), np.array(list(text))
    spans = np.arange(len(text))[:, None] + [0.0, 1]
    timeline = Timeline(spans, values, np.where(letters == " ", 0, 2), 2.0 * (letters == "?"))
    return Prediction(("a", "b"), values.mean(0), timeline, np.zeros(0), task)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("aaaabaaaabbbbbbb", [(0, 9, "a"), (9, 16, "b")]),
        ("aaaaa   aaaa", [(0, 5, "a"), (8, 12, "a")]),
        ("aa aa aa  aa", [(0, 12, "a")]),
        ("aaaa?aaaa???????bbbb", [(0, 9, "a"), (16, 20, "b")]),
        ("  a  ", [(2, 3, "a")]),
        ("a   bbb", [(4, 7, "b")]),
        ("bb", [(0, 2, "b")]),
    ],
)
def test_events_pass_over_odd_windows_and_leave_gaps(text, expected):
    assert [event[:3] for event in prediction(text).events(3)] == expected


def test_a_multi_label_models_events_overlap():
    events = prediction(".aaxxbb.a", MULTI_LABEL).events(1)
    assert events == [(1, 5, "a", 0.9), (3, 7, "b", 0.9), (8, 9, "a", 0.9)]
    assert prediction(".. .", MULTI_LABEL).events(1) == []


@given(st.integers(0, 999), st.integers(1, 6), st.integers(1, 3))
def test_the_decoder_finds_the_best_of_all_labellings(seed, count, least):
    scores = np.random.default_rng(seed).normal(size=(count, 1, 3))

    def total(path):
        runs = [(state, len(list(run))) for state, run in itertools.groupby(path) if state < 2]
        is_allowed = all(length >= least for _, length in runs)
        return scores[range(count), 0, path].sum() - 0.7 * len(runs) if is_allowed else -np.inf

    best = max(total(list(path)) for path in itertools.product(range(3), repeat=count))
    assert total(best_paths(scores, least, 0.7)[:, 0]) == pytest.approx(best)


@pytest.mark.parametrize("name", ["out/events.csv", "events.json", "walk.txt"])
def test_events_are_read_back_as_data_and_corrections_are_kept(
    name, trained, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "walk.wav", np.concatenate([tone(310, 2.4), np.zeros(9600), tone(930, 2.4)]))
    command = "predict", f"--model={trained}", "walk.wav", "--events", "--min_seconds=1"
    assert cli(*command, f"--output={name}", "--plot=walk.png") == 0
    dataset = load_dataset(name)
    assert all((tmp_path / "walk.wav").samefile(path) for path in dataset.paths())
    assert dataset.clips["label"].tolist() == ["low", "mid"]
    spans = dataset.clips[SPAN].astype(float)
    np.testing.assert_allclose(spans, [[0, 2.4], [3.6, 6]])
    assert cli(*command, f"--output={name}") == 0
    corrected = (tmp_path / name).read_text().replace("low", "high")
    (tmp_path / name).write_text(corrected)
    assert cli(*command, f"--output={name}") == 1 and (tmp_path / name).read_text() == corrected


@pytest.mark.parametrize(("rate", "overlap"), [(RATE, 0), (11_025, 0.5)])
def test_a_stream_gives_the_files_timeline_whatever_its_chunks(trained, rate, overlap):
    model, rng = ascjax.load([trained, trained]), np.random.default_rng(0)
    mono = np.concatenate([tone(310, 1, rate), np.zeros(rate), tone(930, 0.8, rate)])
    audio = (20_000 * np.c_[mono, -mono]).astype(np.int16)
    stream, windows = model.stream(rate, overlap=overlap), []
    for chunk in np.split(audio, [0, 1, 3, *np.sort(rng.integers(3, len(audio), 30))]):
        windows += stream.push(chunk)
    assert len(windows) > 8
    expected = model.predict(audio, rate, overlap=overlap).windows()
    for ours, theirs in zip(windows + stream.close(), expected, strict=True):
        assert (ours.start, ours.end, ours.label) == (theirs.start, theirs.end, theirs.label)
        np.testing.assert_allclose(ours.probabilities, theirs.probabilities, atol=1e-4)
    with pytest.raises(UserError, match="closed"):
        stream.push(audio)


def test_a_stream_answers_with_a_windows_last_sample_and_refuses_bad_audio(trained):
    stream, audio = ascjax.load(trained).stream(RATE), tone(310, 0.24)
    assert stream.push(audio[:-1]) == [] and [x.label for x in stream.push(audio[-1:])] == ["low"]
    with pytest.raises(UserError, match="NaN"):
        stream.push([np.nan])


def test_dropouts_do_not_end_an_event_and_a_short_clip_has_one(trained):
    model, sound = ascjax.load(trained), tone(930, 14.4)
    sound.reshape(-1, 6 * 1920)[:, 5 * 1920 :] = 0
    assert [x[:3] for x in model.predict(sound, RATE).events(10)] == [(0, 14.16, "mid")]
    assert [x[:3] for x in model.predict(tone(930), RATE).events(10)] == [(0, 0.72, "mid")]


def test_the_shortest_event_follows_the_training_clips(trained):
    sound = np.concatenate([tone(310, 2.4), tone(2450, 0.72), tone(310, 2.4)])
    events = ascjax.load(trained).predict(sound, RATE).events()
    assert [x.label for x in events] == ["low", "high", "low"]


def test_a_recording_with_no_answer_has_no_events():
    timeline = prediction("aaaaaa").timeline
    barely = dataclasses.replace(timeline, unfamiliarity=np.full(6, 0.9))
    declined = dataclasses.replace(prediction("aaaaaa"), timeline=barely, unfamiliarity=1.2)
    assert declined.label is None and declined.events(1) == []


@given(
    labels=st.lists(st.text("-=+@'\"a(, é", min_size=1), min_size=1, max_size=3),
    form=st.sampled_from(["csv", "json", "audacity", "raven"]),
)
def test_events_read_back_as_they_were_written(tmp_path_factory, labels, form):
    labels = [label.strip() or "a" for label in labels]
    folder = tmp_path_factory.mktemp("events")
    (folder / "-a.wav").touch()
    path = folder / ("-a.txt" if form in ("audacity", "raven") else f"events.{form}")
    with path.open("w", encoding="utf-8", newline="") as file:
        found = [Found("-a.wav", [Event(n, n + 0.5, x, 0.9) for n, x in enumerate(labels)], 99)]
        if form == "audacity":
            event_tables.write_audacity(file, found)
        elif form == "raven":
            event_tables.write_raven(file, found, 8000)
        else:
            event_tables.write_events(file, form, found, has_times=True)
    clips = load_dataset(path).clips
    assert clips["label"].tolist() == labels and set(clips["filename"]) == {"-a.wav"}
