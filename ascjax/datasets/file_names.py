"""What file names say about clips: their city, device and fold, and which were cut from one."""

import collections
import re
import sys

import numpy as np
import pandas as pd

_CITIES = (
    "amsterdam|barcelona|helsinki|lisbon|london|lyon|madrid|milan|paris|prague|stockholm|vienna"
)
# File names that carry metadata. A pattern counts only if it is common in the set.
_COMMON = 0.1
_NAME_PATTERNS = (
    # TAU: scene-city-location-segment[-second]-device, or with a known city and no device.
    r"[a-z_]+-(?P<location>(?P<city>[a-z_]+)-\d+)-\d+(?:-\d)?-(?P<device>[a-z]\d*)",
    rf"[a-z_]+-(?P<location>(?P<city>{_CITIES})-\d+)-\d+(?:-\d)?",
    r"(?P<recording>[ab]\d{3})_\d+_\d+",  # TUT 2016 and 2017
    r"(?P<fold>[1-5])-(?P<recording>\d+)-[a-z](?:-\d+)?",  # ESC
    r"(?P<recording>\d+)-\d-\d+-\d+",  # UrbanSound8K
)
# A stem and a piece's number, as in rec015_000, "rec015 (2)", rec015-part3 or rec015_12.5s.
_PIECE = re.compile(
    r"(.*?)(?:^|[\s_.-]+\(?|[\s_.-]*(?:part|seg(?:ment)?|chunk|piece|slice|clip)[\s_.-]*)"
    r"(\d+(?:\.\d+)?)m?s?\)?"
)
# BirdNET puts a score and a rank before the recording's name, and the piece's times after it.
_SCORED_PIECE = re.compile(r"[01]\.\d+_\d+_(.+)_(\d+\.\d+)s_\d+\.\d+s")


def with_name_metadata(clips: pd.DataFrame) -> pd.DataFrame:
    """Adds the city, location, device, recording or fold, where names give them and lists don't."""
    sample = clips["filename"].iloc[:: 1 + len(clips) // 1000]
    for pattern in _NAME_PATTERNS:
        fits = re.compile(rf"^(?:.*/)?{pattern}\.\w+$", re.IGNORECASE)
        if np.mean([bool(fits.match(name)) for name in sample]) >= _COMMON:
            found = clips["filename"].str.extract(fits).fillna("").map(str.lower)
            listed = clips.reindex(columns=found.columns, fill_value="")
            clips = clips.assign(**listed.where(listed != "", found))
    return clips


def with_pieces(clips: pd.DataFrame) -> pd.DataFrame:
    """Adds `piece_of`, the stem of each numbered file whose recording is not known otherwise.

    A stem that makes up half of its class is mere numbering, as in dog_001 to dog_400, unless it
    looks like the name of one recording.
    """
    is_known = (clips.reindex(columns=["location", "recording"], fill_value="") != "").any(axis=1)
    labels = clips["label"][~is_known]
    stems = pd.Series(_stems(clips["filename"][~is_known], labels), labels.index, object)
    shares = stems.groupby(labels).value_counts(normalize=True)
    dominant = shares[shares >= 0.5]
    classes_led = collections.Counter(stem for _, stem in dominant.index)
    is_numbering = pd.MultiIndex.from_arrays([labels, stems]).isin(
        [
            (label, stem)
            for (label, stem), share in dominant.items()
            if not _names_a_recording(stem, label, share, classes_led[stem])
        ]
    )
    stems = stems[(stems != "") & ~is_numbering]
    return clips.assign(piece_of=stems.reindex(clips.index, fill_value="")) if len(stems) else clips


def _names_a_recording(stem: str, label: str, share: float, classes_led: int) -> bool:
    plain_stem, plain_label = (re.sub(r"[\W_]", "", text.casefold()) for text in (stem, label))
    if not re.search(r"\d", stem) or plain_stem == plain_label:
        return False
    # One stem for a whole class may also describe the class, number it, or name the data set.
    is_of_class = plain_label in plain_stem or re.fullmatch(r"(class)?\d{1,3}", plain_stem)
    return share < 1 or (classes_led == 1 and not is_of_class)


def _stems(paths: pd.Series, labels: pd.Series) -> list[str]:
    stems = [sys.intern(stem) for stem, _ in map(_stem_and_number, paths, labels, strict=False)]
    counts = collections.Counter(stems)

    def widened(stem: str, path: str, label: str) -> str:
        """In rec015_10_20, no other file has the stem rec015_10, since 10 is the piece's start."""
        if not (counts[stem] == 1 and (outer := _PIECE.fullmatch(stem)) and outer[1]):
            return stem
        return outer[1] if float(outer[2]) < float(_stem_and_number(path, label)[1]) else stem

    return list(map(widened, stems, paths, labels, strict=False))


def _stem_and_number(path: str, label: str) -> tuple[str, str]:
    folders, _, name = path.casefold().rpartition("/")
    name = name.rpartition(".")[0]
    if (unlabelled := name.removesuffix(label.casefold())).endswith(("_", "-", " ")):
        name = unlabelled[:-1]
    if not (piece := _SCORED_PIECE.fullmatch(name) or _PIECE.fullmatch(name)):
        return "", ""
    # A bare number, as in rec015/001 or rec015/chunk_001, is a piece of what its folder names.
    return piece[1] or folders.rpartition("/")[2], piece[2]
