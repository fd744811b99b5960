from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from birdnb.core.align import Aligned
from birdnb.core.bootstrap import _resampled_cmaps, drop_silent_files, nested_bootstrap, paired_bootstrap
from birdnb.core.errors import DataError
from birdnb.core.metrics import cmap, row_f1
from birdnb.core.postprocess import PostProcess
from birdnb.core.thresholds import KINDS
from birdnb.core.tuning import Candidates, ablation, fit_postprocess


def soundscapes(skill, *, files=20, seed=0):
    truth = np.random.default_rng(0).random((files * 12, 5)) < 0.1
    scores = (1 - skill) * np.random.default_rng(seed + 1).random(truth.shape) + skill * truth
    file, window = np.divmod(np.arange(len(truth)), 12)
    rows = pd.DataFrame({"file": file.astype(str), "start": window * 5.0, "end": window * 5.0 + 5})
    return Aligned(list("abcde"), rows, truth, np.ones_like(truth), scores)


def test_silent_files_are_dropped():
    aligned = soundscapes(0.5, files=3)
    aligned.truth[12:24] = False
    assert drop_silent_files(aligned).rows["file"].tolist() == ["0"] * 12 + ["2"] * 12


@pytest.mark.parametrize("kind", KINDS)
def test_a_perfect_model_always_scores_one(kind):
    result = nested_bootstrap(soundscapes(0.9), kind=kind, value=None, seed=0)
    assert (len(result.scores), result.min, result.std, result.left_out) == (500, 1, 0, 1)


def test_the_samples_spread_round_the_score_and_follow_the_seed():
    aligned = soundscapes(0.4)
    first, again, other = (nested_bootstrap(aligned, kind="fixed", value=0.55, seed=seed) for seed in (1, 1, 2))
    assert first.min < first.median < first.max
    assert first.mean == pytest.approx(row_f1(aligned.truth, aligned.scores >= 0.55), abs=0.01)
    assert first.nocall == np.mean(~aligned.truth.any(axis=1))
    assert first.mean == again.mean != other.mean


def test_one_file_has_no_spread_and_none_is_refused():
    aligned = soundscapes(0.4, files=1)
    result = nested_bootstrap(aligned)
    assert result.min == result.max and result.left_out is None
    with pytest.raises(DataError, match="no labelled rows"):
        nested_bootstrap(aligned.select(np.zeros(12, bool)))


def test_only_the_step_that_gains_is_kept():
    aligned = soundscapes(0.9)
    bird = aligned.truth.any(axis=1).astype(float)
    aligned = aligned.with_scores(np.where(bird[:, None], aligned.scores, 0.95))  # fooled by every silent row
    every = Candidates(aligned.scores, aligned.rows["file"].to_numpy(), 5, bird)
    fitted = fit_postprocess(aligned, every)
    assert fitted == PostProcess(detector=0.5)
    assert fit_postprocess(aligned, replace(every, bird=None, steps=["detector"])) == PostProcess()
    gains = ablation(aligned, replace(every, steps=["place", "detector"]), fitted).set_index("step")
    assert gains.index.tolist() == ["none", "detector"]
    assert gains.loc["none", "row_f1"] < 0.9 and gains.loc["detector"].tolist() == [0.5, 1, 1]
    assert nested_bootstrap(aligned, candidates=every).min == 1


def test_resampled_cmap_is_the_cmap_of_the_repeated_rows():
    aligned, rng = soundscapes(0.3, files=4), np.random.default_rng(0)
    arrays = aligned.truth, aligned.scores.round(1), rng.random(aligned.truth.shape) < 0.9
    files, counts = np.arange(48) // 12, rng.multinomial(4, [0.25] * 4, 20).T
    expected = [cmap(*(array.repeat(sample[files], axis=0) for array in arrays)) for sample in counts.T]
    assert _resampled_cmaps(*arrays, files, counts) == pytest.approx(expected)


def test_the_paired_bootstrap_tells_skill_from_noise():
    clear = paired_bootstrap(soundscapes(0.2), soundscapes(0.4, seed=1), seed=0)
    assert clear.more_than_noise and clear.low < clear.difference < clear.high < 0
    assert not paired_bootstrap(soundscapes(0.3), soundscapes(0.3, seed=1), seed=0).more_than_noise
    assert not paired_bootstrap(soundscapes(0.1, files=2), soundscapes(0.9, files=2), seed=0).more_than_noise


def test_the_paired_bootstrap_matches_rows_and_classes_by_key():
    a = soundscapes(0.3)
    b = Aligned(a.classes[::-1], a.rows[::-1], np.flip(a.truth), a.known, np.flip(a.scores))
    same = paired_bootstrap(a, b, seed=0)
    assert (same.difference, same.low, same.high) == (0, 0, 0)
    with pytest.raises(DataError, match="0 at 0-5 s"):
        paired_bootstrap(a, a.select(np.arange(240) > 0), seed=0)
    with pytest.raises(DataError, match="different labels"):
        paired_bootstrap(a, replace(a, truth=~a.truth), seed=0)
