"""A window has the labels of the spans that cover it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ascjax
from ascjax import UserError
from ascjax.datasets.coverage import window_labels
from ascjax.datasets.layouts import load_dataset
from ascjax.tasks import MULTI_LABEL, SINGLE_LABEL
from tests.support import RATE, tiny, tone, write

ROWS = st.tuples(st.sampled_from("xy"), st.integers(0, 12), st.integers(1, 9), st.integers(0, 2))


@given(
    st.lists(ROWS, min_size=1, max_size=6, unique_by=lambda row: row[:3]),
    st.sampled_from([SINGLE_LABEL, MULTI_LABEL]),
)
def test_the_labels_are_those_that_a_search_of_every_span_finds(rows, task):
    rows = [(name, start / 4, (start + size) / 4, "abc"[n]) for name, start, size, n in rows]
    frame = pd.DataFrame(rows, columns=["filename", "start", "end", "label"])
    clips = load_dataset(frame).clips
    rows = clips[["filename", "span_start", "span_end", "label"]].to_numpy()
    rows = [(name, float(start), float(end), label) for name, start, end, label in rows]
    windows = [
        (owner, at, min(at + 0.5, end - start))
        for owner, (_, start, end, _) in enumerate(rows)
        for at in np.arange(0, end - start, 0.5)
    ]
    owners, spans = np.array(windows)[:, 0].astype(int), np.array(windows)[:, 1:]
    found = window_labels(clips, "abc", task, owners, spans)
    for owner, (first, last), ours in zip(owners, spans, found, strict=True):
        first, last = rows[owner][1] + first, rows[owner][1] + last
        covering = [
            (end - start, -start, "abc".index(label))
            for name, start, end, label in rows
            if name == rows[owner][0]
            and min(end, last) - max(start, first) >= min(end - start, last - first) / 2
        ]
        expected = {x[2] for x in covering} if task is MULTI_LABEL else {min(covering)[2]}
        assert set(ours[ours >= 0]) == expected


def test_a_sound_inside_a_scene_has_both_labels_and_is_in_its_files_answer(tmp_path):
    def take(number, seconds=1.92):
        sound = tone((300, 900)[number % 2], seconds, seed=number)
        sound[5760:9600] += tone(2400, 0.48, seed=number + 50)
        return sound

    rows = ["filename,start,end,label"]
    for number in range(12):
        write(tmp_path / f"take{number}x.wav", take(number))
        rows += [f"take{number}x.wav,0,1.92,{('low', 'mid')[number % 2]}"]
        rows += [f"take{number}x.wav,0.72,1.2,call"]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    config = tiny("compact", train__multi_label=True, train__min_steps=150)
    metrics = ascjax.train(config, tmp_path / "labels.csv", tmp_path / "run")
    assert metrics["segment"]["log_loss"] < 0.15
    result = ascjax.load(tmp_path / "run", always_answer=True).predict(take(20, 9.6), RATE)
    assert result.timeline.probabilities[3:5, :2].min() > 0.8
    assert set(result.label.split(";")) == {"call", "low"}


def test_two_labels_on_one_span_need_the_setting_that_the_message_names(tmp_path):
    write(tmp_path / "walk.wav", tone(300, 2))
    (tmp_path / "walk.txt").write_text("0\t1\tbus\n0\t1\tspeech\n1\t2\tbeach\n")
    assert load_dataset(tmp_path).clips["label"].tolist() == ["bus;speech", "beach"]
    with pytest.raises(UserError, match="train.multi_label=true"):
        ascjax.train(tiny(), tmp_path, tmp_path / "run")


def test_a_class_that_other_spans_cover_is_refused_and_not_dropped(tmp_path):
    for number in range(4):
        write(tmp_path / f"take{number}x.wav", tone(300, 3, seed=number))
        (tmp_path / f"take{number}x.txt").write_text("0\t1\tbus\n1\t3\tbird\n1.05\t3\tcar\n")
    with pytest.raises(UserError, match="nearly all of 'bird'.*multi_label=true"):
        ascjax.train(tiny(), tmp_path, tmp_path / "run")
