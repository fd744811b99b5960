import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from birdnb.core.errors import DataError, SettingError
from birdnb.core.folds import assign_folds, fold_notes


def table(count, **columns):
    return pd.DataFrame({"file": [f"{number}.ogg" for number in range(count)], **columns})


def split(rows, count):
    folds = assign_folds(rows, count)
    return folds, fold_notes(rows, folds)


def test_species_and_unlabelled_rows_are_spread_evenly():
    rows = table(60, labels=["a"] * 30 + ["b"] * 10 + [""] * 20)
    folds, notes = split(rows, 5)
    assert pd.crosstab(rows["labels"], folds).to_numpy().tolist() == [[4] * 5, [6] * 5, [2] * 5]
    assert notes.empty
    assert (assign_folds(rows, 5, seed=1) != folds).any()


def test_noise_needs_only_files():
    assert np.bincount(assign_folds(table(12), 4)).tolist() == [3] * 4
    assert assign_folds(table(0), 4).shape == (0,)


@pytest.mark.parametrize("count", [2, 5])
def test_fold_0_takes_the_smaller_side(count):
    folds, notes = split(table(7, labels="a", recordist=["Jo"] * 5 + ["JO", "Al"]), count)
    assert folds.tolist() == [1] * 6 + [0]
    assert notes.empty


def test_rare_species():
    folds, notes = split(table(6, labels=["a"] * 5 + ["b"], recordist="Jo"), 5)
    assert sorted(folds[:5]) == [0, 1, 2, 3, 4] and folds[5] == -1
    assert notes["label"].tolist() == ["a", "b"]
    assert notes["note"][0].startswith("Optimistic") and "only trained on" in notes["note"][1]


def test_own_folds_stand_but_twins_stay_together():
    rows = table(5, labels=list("aaaab"), fold=[0, 1, 1, -1, 2], key=["x", "y", "x", "z", "w"])
    folds, notes = split(rows, 5)
    assert folds.tolist() == [0, 1, 0, -1, 2]
    assert notes["label"].tolist() == ["b"]


def test_refusals():
    with pytest.raises(SettingError, match="from 2"):
        assign_folds(table(3), 1)
    with pytest.raises(DataError, match="one fold"):
        assign_folds(table(3, fold=0), 2)


row = st.fixed_dictionaries(
    {
        "file": st.integers(0, 60).map(str),
        "labels": st.lists(st.sampled_from("abcde"), max_size=2, unique=True).map(";".join),
        "recordist": st.sampled_from(["", "Jo", "Al", "Su", "Ed"]),
        "source_id": st.sampled_from([""] * 8 + ["XC1"]),
        "key": st.integers(0, 200).map(str),
    }
)


@settings(derandomize=True, deadline=None)
@given(st.lists(row, min_size=1, max_size=40), st.integers(2, 5))
def test_no_leak_whatever_the_rows(records, count):
    rows = pd.DataFrame(records)
    folds, notes = split(rows, count)
    assert folds.min() >= -1 and folds.max() < count
    assert assign_folds(rows[::-1], count).tolist() == folds[::-1].tolist()
    rows["held"] = folds
    for key in ("file", "source_id", "key"):
        assert (rows[rows[key] != ""].groupby(key)["held"].nunique() == 1).all()
    said = dict(notes.to_numpy().tolist())
    for label in "abcde":
        own = rows[rows["labels"].str.contains(label)]
        if len(own):
            assert all((own["held"] != fold).any() for fold in range(count))
            leaks = (own[own["recordist"] != ""].groupby("recordist")["held"].nunique() > 1).any()
            assert leaks == ("Optimistic" in said.get(label, ""))
            assert (own["held"] == 0).any() or label in said
