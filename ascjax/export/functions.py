"""What an export computes, as JAX functions that are made of the engine and the scorer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ascjax.audio import silence
from ascjax.audio.segments import Framing
from ascjax.inference.engine import Results, forward
from ascjax.inference.model import Model
from ascjax.inference.ood import MEASURES
from ascjax.inference.scorer import UNJUDGED, Score, score
from ascjax.tasks import THRESHOLD

_FILTER_PERIODS = 64  # The resampler rings for fewer periods of its cutoff than this.

type Rows = Float[Array, "windows columns"]


def band_filter(framing: Framing) -> Float[np.ndarray, " taps"]:
    """What decoding does to audio above a model's cutoff, as the filter that it amounts to."""
    reach = _FILTER_PERIODS * framing.sample_rate // framing.cutoff if framing.cutoff else 0
    click = np.eye(1, 4 * reach + 1, 2 * reach, np.float32)[0]
    return framing.resampler(framing.sample_rate)(click, True)[reach : 3 * reach + 1][::-1].copy()


def rows_of(members: Sequence[Model], audio: Sequence[Float[Array, "windows samples"]]) -> Rows:
    """Each window's activity, and then each member's peak, logits and measures of its `audio`."""
    columns = [silence.exact_activity(audio[0], members[0].spec.framing.sample_rate)[:, None]]
    for member, heard in zip(members, audio, strict=True):
        results = forward(member.spec.network, member.variables, heard)
        columns += [results.peaks[:, None], results.logits]
        columns += (
            [member.detector.measures(results.embeddings, results.spectra)]
            if member.detector
            else []
        )
    return jnp.hstack(columns)


def _mean_score(members: Sequence[Model], rows: Rows, seconds: Array | float) -> Score:
    """The members' mean, with the largest ratio of each, and labels in the first one's order."""
    scores, rest = [], rows[:, 1:]
    for member in members:
        labels = member.spec.labels
        ends = np.cumsum([1, len(labels), MEASURES * bool(member.detector)])
        peaks, logits, measures, rest = jnp.split(rest, ends, axis=1)
        logits = logits[:, np.array([labels.index(x) for x in members[0].spec.labels])]
        found = score(
            member, Results(logits, None, None, peaks[:, 0], measures), rows[:, 0], seconds
        )
        scores.append(found._replace(ratios=found.ratios.max()))
    return jax.tree.map(lambda *parts: sum(parts[1:], parts[0]) / len(parts), *scores)


def segment_answers(
    members: Sequence[Model], audio: Float[Array, "batch samples"]
) -> dict[str, Array]:
    """Each segment's answer, as a row of a timeline would have it."""

    def in_band(framing: Framing) -> Array:
        taps = jnp.asarray(band_filter(framing)[None, None])
        return jax.lax.conv(audio[:, None], taps, (1,), "SAME")[:, 0] if framing.cutoff else audio

    rows = rows_of(members, [in_band(member.spec.framing) for member in members])
    found = _mean_score(members, rows, np.inf)
    answers = {"probabilities": found.window_probabilities}
    if any(member.detector for member in members):
        is_silent = (rows[:, 0] < silence.SOUND) & (not _knows_silence(members))
        answers["unfamiliarity"] = jnp.where(is_silent, UNJUDGED, found.window_unfamiliarity)
    return answers


def recording_answer(members: Sequence[Model], rows: Rows, seconds: Array) -> dict[str, Array]:
    found = _mean_score(members, rows, seconds)
    is_heard = (rows[:, 0].max() > silence.SILENT) | _knows_silence(members)
    # A multi-label model may find no class. NaN in the audio fails this test too.
    has_class = found.probabilities.sum() > 0
    if not members[0].spec.task.is_exclusive:
        has_class &= found.probabilities.max() > THRESHOLD
    answered = is_heard & has_class & (found.ratios <= 1)
    return {"probabilities": found.probabilities, "answered": answered}


def _knows_silence(members: Sequence[Model]) -> bool:
    return all(member.spec.knows_silence for member in members)
