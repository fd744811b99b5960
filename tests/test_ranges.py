import json

import numpy as np
import pandas as pd
import pytest

from birdnb.core.errors import DataError
from birdnb.core.ranges import Ranges


def ranges(*groups):
    rows = [row for count, *row in groups for _ in range(count)]
    built = Ranges.from_recordings(pd.DataFrame(rows, columns=["labels", "latitude", "longitude", "month"]))
    return Ranges.from_json(json.loads(json.dumps(built.to_json())))


def allowed(known, latitude, longitude, month=None):
    return bool(known.allowed(["a"], latitude=latitude, longitude=longitude, month=month)[0])


def test_place():
    known = ranges((30, "a;b", 10.49, 179.9, 0))
    assert allowed(known, 14.5, 179.9) and allowed(known, 10, -179, month=3)  # 446 km north; over the date line
    assert not allowed(known, 16, 179.9)


def test_too_few_located_recordings_never_filter():
    assert allowed(ranges((29, "a", 10, 10, 5), (50, "a", np.nan, np.nan, 5), (50, "a", 0, 0, 5)), -50, -50, 11)
    assert allowed(ranges(), 0, 0)


def test_the_season_wraps_round_the_year():
    known = ranges((30, "a", 50, 0, 12))
    assert [month for month in range(1, 13) if allowed(known, 50, 0, month)] == [1, 11, 12]
    assert allowed(known, 50, 0, None)


def test_the_season_is_judged_by_dated_recordings_nearby():
    known = ranges((40, "a", 50, 0, 6), (40, "a", 0, 20, 1), (5, "a", 30, 10, 4), (40, "a", 30, 10, 0))
    assert not allowed(known, 50, 0, 1)
    assert allowed(known, 30, 10, 9)


def test_many_recordings_stay_small():
    rng, count = np.random.default_rng(0), 100_000
    place = {"latitude": rng.uniform(-60, 70, count), "longitude": rng.uniform(-180, 180, count), "month": 5}
    table = pd.DataFrame({"labels": rng.integers(0, 400, count).astype(str), **place})
    assert len(json.dumps(Ranges.from_recordings(table).to_json())) < 700_000


@pytest.mark.parametrize("value", [[], {"cells": {}}, {"radius_km": 1, "cells": {"a": "AAAA"}}])
def test_damaged_data_is_refused(value):
    with pytest.raises(DataError, match="damaged"):
        Ranges.from_json(value)
