import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ascjax import UserError
from ascjax.datasets import csv_text
from ascjax.datasets.dataset import label_names
from ascjax.datasets.layouts import load_dataset
from ascjax.tasks import SINGLE_LABEL

ROWS = [["a/1.wav", "NA"], ["b/2.wav", "007"], ["c/é.wav", "café/restaurant"]]
CLEAN = "filename,label\na/1.wav,NA\nb/2.wav,007\nc/é.wav,café/restaurant\n"


def load(folder, text):
    (folder / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_dataset(folder / "list.csv").clips


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "My recordings, spring\n,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", "\n,\n\n"),
        CLEAN.replace(",", " , ").replace("\n", ",,\n"),
        CLEAN.replace("filename,label", "File Name,Scene Label"),
        CLEAN.replace("a/1", ".\\a\\1"),
        CLEAN.replace("café", "cafe\u0301"),
        CLEAN.removeprefix("filename,label\n"),
        CLEAN + CLEAN,
    ],
)
def test_as_spreadsheets_save_it(tmp_path, text):
    assert load(tmp_path, text)[["filename", "label"]].to_numpy().tolist() == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
        ("name,kind\nx,y\n", "no header with a 'filename'"),
        ("filename,label\n", "lists no clips"),
        (CLEAN + "d.wav,\n", "line 5 .* has no label"),
        (CLEAN + "d.wav,cafe, bar\n", "line 5, has more values"),
        ("filename,label,fold\na.wav,x,1\na.wav,x,2\n", "line 2 .* other values"),
        (CLEAN.replace("NA", '"NA'), "line 2, opens a quote"),
        ("filename,label,split\na.wav,x,trian\n", "line 2 .* needs a split"),
        ("filename,label,label\na.wav,x,y\n", "more than one column"),
    ],
)
def test_an_ambiguous_manifest_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


def test_a_no_break_space_makes_no_second_class(tmp_path):
    clips = load(tmp_path, "filename,label\na.wav,dog bark\nb.wav,dog\xa0bark")
    assert label_names(clips, SINGLE_LABEL) == ("dog bark",)


def test_labels_that_differ_only_in_case_are_refused(tmp_path):
    with pytest.raises(UserError, match="'Park', 'park' differ only"):
        label_names(load(tmp_path, "filename,label\na.wav,Park\nb.wav,park"), SINGLE_LABEL)


def test_a_value_saved_in_two_ways_is_one_value(tmp_path):
    rows = "a.wav;1;1;Park;0.5", "b.wav;1.0;1.0;park;0.50", "c.wav;01;1,0;PARK;2.0"
    clips = load(tmp_path, "\n".join(["filename;label;fold;location;gain", *rows]))
    assert (clips["fold"].tolist(), clips["label"].tolist()) == (["1"] * 3, ["1", "1", "01"])
    assert clips["location"].nunique() == 1 and clips["gain"].tolist() == ["0.5", "0.50", "2.0"]


def test_the_row_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_text, "MAX_ROWS", 2)
    with pytest.raises(UserError, match="limit of 2 rows"):
        load(tmp_path, CLEAN)


@given(
    labels=st.lists(
        st.text("aZ0é,;\t\"'|#/ ", min_size=1).filter(str.strip), min_size=1, max_size=5
    ),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    label_first=st.booleans(),
)
def test_what_csv_writes_is_read_back(tmp_path_factory, labels, delimiter, quoting, label_first):
    path = tmp_path_factory.getbasetemp() / "property.csv"
    rows = [["filename", "label"], *([f"{i}.wav", label] for i, label in enumerate(labels))]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows(row[::-1] if label_first else row for row in rows)
    assert load_dataset(path).clips["label"].tolist() == [label.strip() for label in labels]
