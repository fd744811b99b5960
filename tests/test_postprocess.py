import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from birdnb.core.errors import SettingError
from birdnb.core.postprocess import PostProcess, boost_by_file_mean, smooth_neighbours


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 300), st.floats(0, 10), st.floats(0, 0.5), st.floats(0, 1))
def test_scores_stay_scores_and_files_stay_apart(windows, file_mean, neighbours, detector):
    rng = np.random.default_rng(windows)
    scores, bird = rng.random((windows, 3), dtype=np.float32).round(1), rng.random(windows)
    files, before, steps = rng.choice(["a", "b"], windows), scores.copy(), PostProcess(file_mean, neighbours, detector)
    result = steps.apply_table(scores, files, window_s=5, bird=bird)
    alone = steps.apply(scores[files == "a"], window_s=5, bird=bird[files == "a"])
    assert ((result >= 0) & (result <= 1)).all() and alone.dtype == np.float32
    assert np.array_equal(result[files == "a"], alone) and np.array_equal(scores, before)


def test_a_long_file_is_boosted_by_the_surrounding_ten_minutes():
    scores = np.zeros((720, 1))
    scores[300] = 0.6
    boosted = boost_by_file_mean(scores, 1, window_s=5)[:, 0]
    assert np.flatnonzero(boosted).tolist() == list(range(241, 361))
    assert boosted[250] == pytest.approx(0.6 / 120)


def test_edges_keep_their_level():
    assert smooth_neighbours(np.array([[1.0], [0.0]]), 0.2)[:, 0] == pytest.approx([0.8, 0.2])
    assert smooth_neighbours(np.array([[0.7]]), 0.2)[0, 0] == pytest.approx(0.7)


def test_a_last_scrap_changes_no_other_window():
    steps, scores, bird = PostProcess(1, 0.2, 0.5), np.array([[0.3], [0.9], [0.0]]), np.array([0.5, 1.0, 0.0])
    without = steps.apply(scores[:2], window_s=5, bird=bird[:2])
    assert steps.apply(scores, window_s=5, bird=bird).tolist() == [*without.tolist(), [0]]
    assert not steps.apply(np.zeros((2, 1)), window_s=5, bird=bird[:2]).any()


def test_the_steps_run_in_order():
    result = PostProcess(1, 0.1, 0.5).apply(np.array([[0.6], [0.2]]), window_s=5, bird=np.array([1.0, 0.0]))
    assert result[:, 0] == pytest.approx([0.9 * 0.76 + 0.1 * 0.52, (0.1 * 0.76 + 0.9 * 0.52) / 2])


def test_a_strength_out_of_range_is_refused():
    with pytest.raises(SettingError, match="neighbours"):
        PostProcess(neighbours=0.6)
