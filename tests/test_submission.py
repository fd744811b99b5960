import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from birdnb.core import pace
from birdnb.core.audio import write_wav
from birdnb.core.card import Card
from birdnb.core.competition import find_competition, read_competition, split_bird_rows
from birdnb.core.detections import FileScores
from birdnb.core.errors import DataError, SettingError
from birdnb.core.sites import Place
from birdnb.core.submission import submit

MEMBER = SimpleNamespace(sample_rate=100)
CARD = Card(classes=["owl", "NA"], window_s=5, members=[MEMBER], thresholds={"owl": 0.5, "NA": 0.8})
SCORES = np.array([[0.6, 0.1], [0.2, 0.7], [0.1, 0.9]], np.float32)


@dataclass
class Stub:
    """A model that gives every file `SCORES`, on a clock of its own."""

    card: Card = CARD
    compile_s: float = 0
    member_s: float = 0
    read_s: float = 0
    log: dict = field(default_factory=lambda: {"now": 1000.0, "compiled": 0, "members": [], "places": []})

    def with_members(self, count):
        return replace(self, card=replace(self.card, members=self.card.members[:count]))

    @property
    def engine(self):
        self.log["now"] += self.compile_s * max(len(self.card.members) - self.log["compiled"], 0)
        self.log["compiled"] = max(len(self.card.members), self.log["compiled"])

    def scan(self, files, place_of=None):
        for file in map(str, files):
            self.log["now"] += self.read_s + self.member_s * len(self.card.members)
            self.log["members"].append(len(self.card.members))
            self.log["places"].append(place_of and place_of(file))
            if Path(file).is_file() and not Path(file).stat().st_size:
                yield FileScores.unreadable(file, "the file is empty.")
            else:
                yield FileScores(file, np.arange(0, 15, 5), np.arange(5, 20, 5), SCORES, np.ones(3))


def competition(folder, sample, sounds=(), test=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sample_submission.csv").write_text("\n".join(sample.split()))
    if test:
        (folder / "test.csv").write_text("\n".join(test.split()))
    for name, seconds in dict(sounds).items():
        write_wav(path := folder / "test_soundscapes" / name, np.zeros(round(1000 * seconds)), 1000)
        if not seconds:
            path.write_bytes(b"")
    return folder


def lines(folder, model=None, **options):
    submit(model or Stub(), folder, folder / "out.csv", **options)
    return (folder / "out.csv").read_text().splitlines()


def test_2020_takes_its_rows_from_the_test_table_and_site_3_is_a_whole_file(tmp_path):
    test = "site,row_id x,site_1_aa_5 x,site_1_aa_10 x,site_1_aa_20 x,site_3_bb x,site_2_gone_5"
    competition(tmp_path, "row_id,birds site_1_aa_5,nocall", {"aa.mp3": 15, "bb.mp3": 15}, test)
    (tmp_path / "test_soundscapes").rename(tmp_path / "test_audio")
    expected = ["site_1_aa_5,owl", "site_1_aa_10,nocall", "site_1_aa_20,nocall", "site_3_bb,owl NA"]
    assert lines(tmp_path) == ["row_id,birds", *expected, "site_2_gone_5,nocall"]


@pytest.mark.parametrize(
    ("threshold", "birds"),
    [
        ("", ["owl", "nocall", "NA"]),
        (0.65, ["nocall", "NA", "NA"]),
        ("birds_per_row:0.33", ["nocall", "nocall", "NA"]),  # the unheard rows are not counted
        ("quantile:0.5", ["owl", "NA", "NA"]),
    ],
)
def test_2021_with_each_kind_of_threshold(tmp_path, threshold, birds):
    rows = " ".join(f"{name}_{end},nocall" for name in ("7_COR", "8_COR") for end in (5, 10, 15))
    competition(tmp_path, f"row_id,birds {rows}", {"7_COR_20190904.ogg": 15, "8_COR_20190904.ogg": 0})
    assert [line.split(",")[1] for line in lines(tmp_path, threshold=threshold)[1:]] == birds + 3 * ["nocall"]


def test_2021_sites_reach_a_model_that_has_a_place_filter(tmp_path):
    competition(tmp_path, "row_id,birds 7_COR_5,nocall", {"7_COR_20190904.ogg": 15})
    (tmp_path / "test_soundscapes" / "COR_recording_location.txt").write_text("Latitude: 10.12\nLongitude: -84.51\n")
    for ranges, place in [({}, Place(10.12, -84.51, 9)), (None, None)]:
        lines(tmp_path, model := Stub(replace(CARD, ranges=ranges)))
        assert model.log["places"] == [place]


def test_2022_answers_for_each_bird_and_says_no_for_one_it_lacks(tmp_path, capsys):
    ids = ["s_1_owl_5", "s_1_owl_15", "s_1_NA_5", "s_1_NA_15", "s_1_emu_5", "s_1_emu_15"]
    competition(tmp_path, "row_id,target " + " ".join(f"{one},False" for one in ids), {"s_1.ogg": 15})
    said = ["True", "False", "False", "True", "False", "False"]
    assert lines(tmp_path)[1:] == [f"{one},{answer}" for one, answer in zip(ids, said, strict=True)]
    assert "lacks 1 of the 3 classes, which score 0: emu." in capsys.readouterr().out


def test_scores_follow_the_samples_columns_and_a_short_sample_grows(tmp_path, capsys):
    competition(tmp_path, "row_id,NA,007,owl b_5,1,1,1", {"a.ogg": 0, "b.ogg": 15.02})
    scored = ["b_5,0.1,0.0,0.6", "a_5,0.0,0.0,0.0", "a_10,0.0,0.0,0.0", "a_15,0.0,0.0,0.0"]
    assert lines(tmp_path) == ["row_id,NA,007,owl", *scored, "b_10,0.7,0.0,0.2", "b_15,0.9,0.0,0.1"]
    assert "a.ogg: Skipped" in capsys.readouterr().out


def test_a_complete_sample_is_followed_exactly(tmp_path):
    competition(tmp_path, "row_id,owl b_10,1 a_5,1 gone_5,1", {"a.ogg": 15, "b.ogg": 15})
    assert lines(tmp_path) == ["row_id,owl", "b_10,0.2", "a_5,0.6", "gone_5,0.0"]


@pytest.mark.parametrize(("column", "blank"), [("birds", "nocall"), ("target", "False"), ("owl", "0.0")])
def test_no_audio_still_gives_the_samples_rows_and_compiles_the_model(tmp_path, column, blank):
    competition(tmp_path, f"row_id,{column} a_owl_5,1")
    threshold = "quantile:0.9"
    assert lines(tmp_path, model := Stub(), threshold=threshold) == [f"row_id,{column}", f"a_owl_5,{blank}"]
    assert model.log["compiled"] == 1


@pytest.mark.parametrize(
    ("sample", "message"),
    [("row_id,owl", "at least one row"), ("row_id,owl a,1", "line 2"), ("row_id,target a_5,1", "file_bird_second")],
)
def test_a_sample_that_cannot_be_followed_is_named(tmp_path, sample, message):
    with pytest.raises(DataError, match=rf"sample_submission\.csv.*{message}"):
        read_competition(competition(tmp_path, sample))


@pytest.mark.parametrize("options", [{"minutes": -1}, {"minutes": math.nan}, {"threshold": "high"}])
def test_bad_options_are_refused_before_any_work(tmp_path, options):
    with pytest.raises(SettingError):
        submit(Stub(), tmp_path, tmp_path / "out.csv", **options)


@pytest.mark.parametrize("mount", ["", "competitions", "datasets/host"])
def test_a_competition_is_found_at_any_mount(tmp_path, mount):
    with pytest.raises(DataError, match="Attach it"):
        find_competition(tmp_path)
    folder = competition(tmp_path / mount / "birdclef-2026", "row_id,owl a_5,1")
    assert find_competition(tmp_path) == folder
    competition(tmp_path / mount / "birdclef-2025", "row_id,owl a_5,1")
    assert find_competition(tmp_path, "birdclef-2026") == folder
    with pytest.raises(DataError, match="Name the competition"):
        find_competition(tmp_path)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.text("ab_1", min_size=1), st.text("ab1", min_size=1), st.integers(1, 9999))
def test_a_bird_row_splits_into_its_parts(file, bird, end):
    windows, birds = split_bird_rows(pd.DataFrame({"id": [f"{file}_{bird}_{end}"]}), "id")
    assert (windows[0], birds[0]) == (f"{file}_{end}", bird)


def paced(members, files, limit_s, **costs):
    model = Stub(replace(CARD, members=CARD.members * members), **costs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pace, "time", lambda: model.log["now"])
        lengths = {f"{number}.ogg": 60 for number in range(files)}
        scored = [one.file for one in pace.scan_within(model, lengths, began=1000, limit_s=limit_s)]
    assert scored == list(lengths)[: len(scored)]
    return model.log["members"], model.log["now"] - 1000


@pytest.mark.parametrize("limit_s", [620, math.inf])
def test_every_member_is_kept_when_there_is_time(limit_s, capsys):
    assert paced(5, 100, limit_s, compile_s=10, member_s=1) == ([5] * 100, 550)
    assert not capsys.readouterr().out


def test_members_are_dropped_to_end_in_time(capsys):
    members, spent_s = paced(5, 100, 400, compile_s=10, member_s=1)
    assert (members, spent_s) == ([5] * 7 + [2] * 93, 271)
    assert "the last 93 recordings get 2 of the 5 members" in capsys.readouterr().out


def test_members_that_there_is_no_time_to_compile_are_left_out(capsys):
    assert paced(54, 10, 300, compile_s=20, member_s=1)[0] == [4] * 10
    assert "no time to compile all 54 members. Going on with 4." in capsys.readouterr().out


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 54), st.integers(50, 300), st.floats(0, 20), st.floats(0.01, 2), st.floats(0, 20))
def test_the_limit_is_kept_and_files_are_given_up_last(members, files, compile_s, member_s, read_s):
    used, spent_s = paced(members, files, 3000, compile_s=compile_s, member_s=member_s, read_s=read_s)
    assert spent_s < 3000 and used == sorted(used, reverse=True)
    assert len(used) == files or used[-1] == 1


def test_out_of_time_the_rest_is_filled(tmp_path, capsys):
    competition(tmp_path, "row_id,owl a_5,1", {"a.ogg": 10, "b.ogg": 5})
    assert lines(tmp_path, minutes=1, began=1) == ["row_id,owl", "a_5,0.0", "a_10,0.0", "b_5,0.0"]
    assert "2 of the 2 recordings were not scored" in capsys.readouterr().out
