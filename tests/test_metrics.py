import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from birdnb.core.metrics import average_precisions, cmap, macro_auc, nocall_f1, padded_cmap, row_f1, row_f1s

seeded = settings(derandomize=True, deadline=None, max_examples=25)


@st.composite
def tables(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    shape, levels = (draw(st.integers(1, 30)), draw(st.integers(1, 4))), draw(st.sampled_from([1, 3, 1000]))
    return rng.random(shape) < 0.3, rng.integers(0, levels + 1, shape) / levels, rng.random(shape) < 0.85


@seeded
@given(tables())
def test_ranking_agrees_with_scikit_learn(table):
    truth, scores, known = table
    pairs = [(t[k], s[k]) for t, s, k in zip(truth.T, scores.T, known.T, strict=True)]
    precisions = [average_precision_score(t, s) if t.any() else np.nan for t, s in pairs]
    areas = [roc_auc_score(t, s) for t, s in pairs if t.any() and not t.all()]
    assert average_precisions(truth, scores, known) == pytest.approx(precisions, nan_ok=True)
    assert macro_auc(truth, scores, known) == pytest.approx(np.mean(areas) if areas else np.nan, nan_ok=True)
    if (truth & known).any():
        assert cmap(truth, scores, known) == pytest.approx(np.nanmean(precisions))


@seeded
@given(tables())
def test_padded_cmap_agrees_with_scikit_learn(table):
    truth, scores, _ = table
    ones = np.ones((5, truth.shape[1]))
    expected = average_precision_score(np.vstack([truth, ones]), np.vstack([scores, ones]))
    assert padded_cmap(truth, scores) == pytest.approx(expected)


@seeded
@given(tables())
def test_row_f1_agrees_with_scikit_learn(table):
    truth, scores, _ = table
    with_nocall = [np.column_stack([mask, ~mask.any(axis=1)]) for mask in (truth, scores > 0.7)]
    assert row_f1(truth, scores > 0.7) == pytest.approx(f1_score(*with_nocall, average="samples"))
    assert nocall_f1(truth) == pytest.approx(np.mean(~truth.any(axis=1)))


def test_an_unsure_species_is_neither_hit_nor_false_alarm():
    truth, known = np.array([[True, False], [False, False]]), np.array([[True, False], [False, True]])
    assert row_f1s(truth, np.array([[True, True], [True, False]]), known).tolist() == [1, 1]
