import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ascjax import UserError
from ascjax.datasets import splits
from ascjax.datasets.layouts import load_dataset
from ascjax.training.order import Order, balancing_weights, capped_weights


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def columns(data, *names):
    return load_dataset(data).clips[list(names)].to_numpy().tolist()


def test_clutter_is_neither_class_nor_clip(tmp_path):
    clutter = "README.md", ".DS_Store", "a/._1.wav", "__MACOSX/a/1.wav", "docs/x.txt", ".git/1.wav"
    touch(tmp_path, "a/1.WAV", "b/deep/2.flac", *clutter)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert columns(tmp_path, "filename", "label") == [["a/1.WAV", "a"], ["b/deep/2.flac", "b"]]


def test_split_folders_and_a_scene_named_train(tmp_path):
    touch(tmp_path, "x/Train/train/1.wav", "x/test/bus/2.wav", "y/train/1.wav", "y/bus/2.wav")
    assert columns(tmp_path / "x", "label", "split") == [["train", "train"], ["bus", "test"]]
    assert columns(tmp_path / "y", "label") == [["bus"], ["train"]]


def test_loose_and_unlabelled_audio(tmp_path):
    touch(tmp_path, "x/a/1.wav", "x/2.wav", "y/audio/0.wav")
    with pytest.raises(UserError, match=r"no class folder: 2\.wav"):
        load_dataset(tmp_path / "x")
    with pytest.raises(UserError, match="has no labels"):
        load_dataset(tmp_path / "y").require_labels()


def test_tut_2017s_headerless_folds(tmp_path):
    setup = touch(tmp_path, "evaluation_setup/x") / "evaluation_setup"
    one, two = "audio/a001_0_10.wav\tcafe/restaurant", "audio/b002_0_10.wav\tbus"
    (tmp_path / "meta.txt").write_text(f"{one}\ta001\n{two}\tb002\n")
    for name, row in {"fold1_train": one, "fold1_evaluate": two, "fold2_evaluate": one}.items():
        (setup / f"{name}.txt").write_text(row)
    assert columns(tmp_path, "label", "split", "fold", "location") == [
        ["cafe/restaurant", "train", "2", "a001"],
        ["bus", "test", "1", "b002"],
    ]


def test_names_give_locations_despite_a_stray_and_not_by_chance(tmp_path):
    touch(tmp_path, "x/a/park-lyon-1-2.wav", "x/a/mine.wav", "y/a/park-rec-2024-001.wav")
    assert columns(tmp_path / "x", "location") == [[""], ["lyon-1"]]
    assert "location" not in load_dataset(tmp_path / "y").clips


def test_a_manifests_own_split_holds_whatever_its_name(tmp_path):
    rows = "filename,label,split\na.wav,x,test\nb.wav,x,unused\ncaf\u00e9.wav,x,train"
    (touch(tmp_path, "cafe\u0301.wav") / "split1.csv").write_text(rows, "utf-8")
    assert columns(tmp_path / "split1.csv", "split") == [["test"], ["train"]]
    assert Path(load_dataset(tmp_path / "split1.csv").paths()[1]).exists()


@pytest.mark.parametrize("large", range(5))
def test_a_large_recording_stays_in_training(large):
    groups = np.repeat(np.arange(5), [80 if group == large else 5 for group in range(5)])
    lots = np.where(np.arange(5) == large, 0, 0.5)
    assert splits.drawn_groups(0 * groups, groups, lots, 0.2).sum() == 5


def made_split(folder, **columns):
    clips = splits.given_split(load_dataset(folder), None).assign(**columns)
    return splits.complete_split(clips, 0.1).set_index("filename")["split"]


@pytest.mark.parametrize(
    "form",
    [
        "rec{:03}_{:03}",
        "Take {} ({})",
        "walk{}-part{}",
        "rec{0}_0{1}0_0{1}9",
        "r{}_{}.5s",
        "rec{}/chunk_{}",
        "rec{}/{}",
        "rec{}_{}_{}",
    ],
)
def test_pieces_of_one_recording_stay_on_one_side(tmp_path, form):
    names = {
        f"{'ab'[take % 2]}/{form.format(take, piece, 'ab'[take % 2])}.wav": take
        for take in range(24)
        for piece in range(1, 6)
    }
    sides = made_split(touch(tmp_path, *names))
    assert (sides.groupby(names).nunique() == 1).all()
    assert {name[0] for name in sides.index[sides == "test"]} == {"a", "b"}


def test_numbered_clips_still_split_and_keep_their_sides_as_more_come(tmp_path):
    names = [f"{label}/{label}_{n:03}.wav" for label in ("dog", "cat") for n in range(400)]
    before = made_split(touch(tmp_path, *names, "dog/other_1.wav", "dog/stray.wav"))
    assert (before == "test").mean() == pytest.approx(0.2, abs=0.04)
    after = made_split(touch(tmp_path, "cat/a.wav", "dog/dog_400.wav", "ant/1.wav", "ant/2.wav"))
    assert after[before.index].equals(before)


@pytest.mark.parametrize(
    "stem", ["{label}", "esc50", "0{number}", "clip", "{label}_16k", "rec01{number}"]
)
def test_one_stem_for_a_whole_class_is_numbering_unless_it_names_a_recording(
    tmp_path, stem, capsys
):
    for number, label in enumerate(("m1", "m2")):
        name = stem.format(label=label.upper(), number=number)
        touch(tmp_path, *(f"{label}/{name}_{n}.wav" for n in range(20)))
    assert 2 <= (made_split(tmp_path) == "test").sum() <= 20
    assert ("optimistic" in capsys.readouterr().err) == stem.startswith("rec")


def test_clips_that_a_donor_knows_train_and_the_others_test(tmp_path):
    touch(tmp_path, *(f"{label}/{n:02}.wav" for label in ("known", "new") for n in range(20)))
    sides = made_split(tmp_path, seen=np.arange(40) < 16)
    assert (sides[:20] == "test").tolist() == [False] * 16 + [True] * 4
    assert 1 <= (sides[20:] == "test").sum() <= 10


def test_no_clip_or_class_swamps_the_rest():
    owners = np.repeat(np.arange(119), [10_800] + [10] * 118)
    weights = capped_weights(owners[:, None] % 4, owners)
    assert weights[owners == 0].sum() == pytest.approx(50) and (weights[owners > 0] == 1).all()
    labels = np.repeat([0, 1, 2], [900, 10, 20])
    weights = capped_weights(labels[:, None], np.arange(930))
    assert np.bincount(labels, weights) == pytest.approx([100, 10, 20])


def test_tau_2020(real_data):
    dataset = load_dataset(real_data / "listings/tau2020-mobile")
    counts = dataset.clips["split"].value_counts().to_dict()
    assert counts == {"train": 13_962, "test": 2968, "unused": 6105}
    assert (dataset.clips["city"].nunique(), dataset.clips["device"].nunique()) == (10, 9)
    for city in dataset.clips["city"].unique():
        assert splits.straddling(splits.given_split(dataset, f"City={city.upper()}")) == []


def test_tau_audio_visual(real_data):
    clips = load_dataset(real_data / "listings/tau2021-av").clips
    assert clips["split"].value_counts().to_dict() == {"train": 8646, "test": 3645}
    assert "device" not in clips and splits.straddling(clips) == []


def test_other_published_lists(real_data):
    heads = real_data / "listings/heads"
    first = columns(heads / "tau2022-mobile/split5.csv", "split", "city", "device")
    assert first[0] == ["train", "barcelona", "a"]
    assert sorted(row[0] for row in first) == ["test"] * 199 + ["train"] * 199
    assert columns(heads / "esc50", "filename", "label", "fold", "recording")[0] == (
        ["audio/1-100032-A-0.wav", "dog", "1", "100032"]
    )
    assert ["audio/fold5/100032-3-0-0.wav", "dog_bark"] in columns(
        heads / "urbansound8k", "filename", "label"
    )
    assert len(columns(heads / "tut2017", "location")) == 200


def test_audioset_keeps_the_clips_that_are_there(real_data, tmp_path, capsys):
    for path in (real_data / "listings/heads/audioset").iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    touch(tmp_path, "clips/Y--PJHxphWEs.wav", "clips/--ZhevVpy1s_50.000_60.000.flac", "clips/x.wav")
    assert columns(tmp_path, "label") == [["Toothbrush"], ["Speech|Gush"]]
    assert "195 listed ones are missing" in capsys.readouterr().err


def test_a_made_split_is_stratified_and_keeps_recordings_together(real_data):
    clips = splits.complete_split(splits.given_split(load_dataset(real_data / "esc10"), None), 0.1)
    assert splits.straddling(clips) == []
    assert clips[clips["split"] == "test"].groupby("label").size().between(2, 16).all()
    assert (clips["split"] == "test").mean() == pytest.approx(0.2, abs=0.05)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=1), st.floats(0.05, 0.9))
def test_groups_stay_whole_and_every_class_keeps_a_training_clip(rows, fraction):
    labels, groups = np.array(rows).T
    labels, groups = (np.unique(x, return_inverse=True)[1] for x in (labels, groups))
    lots = np.random.default_rng(0).random(groups.max() + 1)
    chosen = splits.drawn_groups(labels, groups, lots, fraction)
    assert not set(groups[chosen]) & set(groups[~chosen])
    assert set(labels[~chosen]) == set(labels)


@given(count=st.integers(1, 50), size=st.integers(2, 9))
def test_an_epoch_repeats_a_segment_only_to_fill_one_batch(count, size):
    order = Order(count, size, (0,))
    epoch = np.concatenate([order[step] for step in range(order.steps_per_epoch)])
    assert len(set(epoch)) == (count if count < size else count - count % size)


def test_balanced_sampling_evens_out_the_classes():
    labels = np.array([[0, -1]] * 950 + [[1, -1]] * 50)
    assert (
        0.45
        < labels[Order(1000, 1000, (0,), balancing_weights(labels, np.ones(1000)))[0], 0].mean()
        < 0.55
    )
