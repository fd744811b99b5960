import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from birdnb.core.align import align, concatenate
from birdnb.core.annotations import Labels
from birdnb.core.errors import DataError


def labels(kind, *rows):
    return Labels(pd.DataFrame(rows, columns=["file", "start", "end", "labels", "unsure"]), kind)


def scores(*rows):
    return pd.DataFrame(rows, columns=["file", "start", "end", "wren"])


TABLE = scores(("x/b.ogg", 0, 5, 0.3), ("x/a.ogg", 10, 12, 0.4), ("x/a.ogg", 0, 5, 0.1), ("x/a.ogg", 5, 10, 0.9))


def test_a_file_takes_its_best_window():
    aligned = align(TABLE, labels("files", ("a.ogg", 0, np.inf, "wren;NA", ""), ("b.ogg", 0, np.inf, "", "wren;owl")))
    assert (aligned.classes, aligned.missing_classes) == (["wren", "NA"], ["NA"])
    assert aligned.scores.tolist() == [[0.9, 0], [0.3, 0]]
    assert aligned.truth.tolist() == [[True, True], [False, False]]
    assert aligned.known.tolist() == [[True, True], [False, True]]


def test_rows_are_matched_by_key_and_the_last_window_may_be_short():
    aligned = align(TABLE, labels("rows", ("a", 10, 15, "", ""), ("b", 0, 5, "", ""), ("a", 0, 5, "", "")))
    assert aligned.scores[:, 0].tolist() == [0.4, 0.3, 0.1]


@pytest.mark.parametrize(
    ("length", "hop", "expected"), [(3, 3, [3, 6, 12]), (5, 2.5, [0, 5, 10]), (10, 10, [0, 0, 10]), (1, 1, [4, 9, 14])]
)
def test_other_windows(length, hop, expected):
    table = scores(*[("a", start, start + length, start) for start in np.arange(0, 15, hop)])
    aligned = align(table, labels("rows", *[("a", start, start + 5, "", "") for start in (0, 5, 10)]))
    assert aligned.scores[:, 0].tolist() == expected


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 29), st.integers(1, 12)), min_size=1, max_size=4), st.sampled_from([2.5, 5]))
def test_a_call_labels_the_windows_that_it_overlaps(calls, hop):
    table = scores(("other", 0, 5, 0.5), *[("a", start, start + 5, 0.5) for start in np.arange(0, 30, hop)[::-1]])
    aligned = align(table, labels("events", *[("a", start, start + length, "wren", "") for start, length in calls]))
    expected = [any(at < start + 5 and at + length > start for at, length in calls) for start in table["start"][1:]]
    assert aligned.truth[:, 0].tolist() == expected


def test_point_labels_and_annotated_silence():
    aligned = align(TABLE, labels("events", ("a.txt", 5, 5, "wren", ""), ("b.txt", 0, 0, "", "")))
    assert aligned.scores[aligned.truth].tolist() == [0.9] and len(aligned.rows) == 4


@pytest.mark.parametrize(
    ("table", "kind", "row", "message"),
    [
        (TABLE, "files", ("c.ogg", 0, np.inf), r"files have no scores: c\.ogg"),
        (TABLE, "rows", ("b", 5, 10), "rows have no scores: b at 5-10 s"),
        (TABLE, "events", ("b", 20, 21), "calls: b at 20-21 s"),
        (pd.concat([TABLE, TABLE[:1]]), "rows", ("b", 0, 5), r"twice: x/b\.ogg"),
        (TABLE.assign(wren=np.nan), "rows", ("b", 0, 5), "not a number"),
    ],
)
def test_what_is_missing_is_named(table, kind, row, message):
    with pytest.raises(DataError, match=message):
        align(table, labels(kind, (*row, "wren", "")))


def test_selected_and_joined_parts_can_be_realigned():
    first = align(TABLE, labels("files", ("b", 0, np.inf, "", ""), ("a", 0, np.inf, "owl", "")))
    second = align(TABLE, labels("rows", ("a", 0, 5, "tit;wren", "")))
    joined = concatenate([first.select(np.array([False, True])), second])
    assert joined.classes == ["wren", "owl", "tit"] and joined.known.all()
    assert joined.truth.tolist() == [[False, True, False], [True, False, True]]
    assert joined.with_scores(np.arange(8.0)[:, None]).scores.tolist() == [[3, 0, 0], [6, 0, 0]]
