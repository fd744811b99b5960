import os
import secrets
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import soundfile
from scipy.special import expit, logit

from birdnb.core.audio import write_wav
from birdnb.core.calibration import fit_threshold
from birdnb.core.card import read_card
from birdnb.core.errors import DataError
from birdnb.core.files import read_json
from birdnb.core.tables import write_csv
from birdnb.core.verdicts import add_verdict, read_verdicts
from birdnb.tools.cli import main
from birdnb.tools.review import Review, sample_clips

STORED = Path(__file__).parent / "stored"
MARKUP = "<i>'a\" $x^$</i>"


@pytest.fixture
def detections(tmp_path):
    write_wav(tmp_path / "card" / "<b>.wav", 0.3 * np.sin(np.arange(40 * 8000)), 8000)
    starts = np.arange(40)
    rows = pd.DataFrame({"file": "card/<b>.wav", "start": starts, "end": starts + 1, "species": MARKUP})
    rows["score"] = np.linspace(0.1, 0.99, 40)
    write_csv(pd.concat([rows, rows[:2].assign(species="wren")]), tmp_path / "detections.csv")
    return tmp_path / "detections.csv"


def press(review, *names):
    for name in names:
        review.panel.buttons[name].click()


def test_the_first_verdict_format_still_opens():
    rows = read_verdicts(STORED / "verdicts_v1.csv")
    assert list(rows) == ["file", "path", "start", "end", "species", "score", "verdict"]
    assert rows.drop(columns="path").to_numpy().tolist() == [
        ["marsh/20240501_053000.WAV", 5, 10, "NA", 0.25, "unsure"],
        ["wood/20240501_053000.WAV", 5, 10, "wren", 0.46300638, "no"],
        ['=étang, "nord".wav', 86395, 86397.25, "1139490", 1, "yes"],
        ["marsh/20240501_053000.WAV", 5, 10, "wren", 0.9132, "yes"],
    ]
    assert rows["path"][1] == "/surveys/2024/wood/20240501_053000.WAV"


def test_verdicts_find_their_audio_when_moved_alone_or_with_it(detections, tmp_path, tmp_path_factory):
    press(Review(detections), "yes")
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    moved = shutil.move(tmp_path / "verdicts.csv", elsewhere)
    assert read_verdicts(moved)["path"][0] == str(tmp_path / "card" / "<b>.wav")
    shutil.move(tmp_path / "card", elsewhere)
    assert read_verdicts(moved)["path"][0] == str(elsewhere / "card" / "<b>.wav")


def test_a_file_saved_by_a_spreadsheet_takes_more_verdicts(detections, tmp_path):
    saved = tmp_path / "verdicts.csv"
    saved.write_text("\ufeffFile;Start;End;Species;Score;Verdict;Notes\ncard/<b>.wav;0;1;wren;0,1;Y;far, faint\n")
    review = Review(detections)
    assert (review.panel.species.value, review.panel.count.value) == ("wren", "1 of 2 reviewed")
    press(review, "no")
    assert read_verdicts(saved)[["start", "verdict"]].to_numpy().tolist() == [[0, "yes"], [1, "no"]]
    assert '0.1,Y,"far, faint"' in saved.read_text()


def test_an_unknown_verdict_is_named(tmp_path):
    (tmp_path / "v.csv").write_text("file,start,end,species,score,verdict\na.wav,0,5,wren,0.5,maybe\n")
    with pytest.raises(DataError, match="line 2: verdict is 'maybe'"):
        read_verdicts(tmp_path / "v.csv")


def test_writers_at_the_same_time_lose_nothing(tmp_path):
    def judge(start):
        clip = {"file": "a.wav", "path": "/a.wav", "start": start, "end": start + 1, "species": "wren", "score": 0.5}
        add_verdict(tmp_path / "v.csv", pd.Series(clip), "yes")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(judge, range(12)))
    assert sorted(read_verdicts(tmp_path / "v.csv")["start"]) == list(range(12))


def test_a_slip_is_corrected_and_a_review_goes_on_where_it_stopped(detections):
    first = Review(detections)
    starts = first.queue.clips["start"].tolist()
    assert "score" not in first.panel.clip.value
    press(first, "yes", "yes", "back")
    assert "you said yes" in first.panel.clip.value
    press(first, "no")
    second = Review(detections)
    assert second.queue.clip["start"] == first.queue.clip["start"] == starts[2]
    press(second, "next", "unsure")
    press(first, "yes")
    assert (first.queue.clip["start"], first.panel.count.value) == (starts[4], "4 of 40 reviewed")
    verdicts = first.verdicts().set_index("start")["verdict"]
    assert verdicts[starts[:4]].tolist() == ["yes", "no", "yes", "unsure"]


def test_a_review_plays_the_chosen_channel(detections, tmp_path, monkeypatch):
    soundfile.write(tmp_path / "card" / "<b>.wav", np.tile([0.5, 0.25], (40 * 8000, 1)), 8000)
    played = []
    monkeypatch.setattr("birdnb.tools.review.player", lambda audio, *_, **__: played.append(np.median(audio)) or "")
    Review(detections, channel=1)
    assert played == pytest.approx([0.25], abs=1e-3)
    assert "no channel 2" in Review(detections, channel=2).panel.clip.value


def test_a_clip_that_cannot_be_heard_or_saved_gets_no_verdict(detections, tmp_path):
    review = Review(detections)
    (tmp_path / "verdicts.csv").write_text("a shopping list")
    press(review, "yes")
    assert "Saving failed" in review.panel.status.value
    assert (review.queue.place, (tmp_path / "verdicts.csv").read_text()) == (0, "a shopping list")
    shutil.move(tmp_path / "card", tmp_path / "disk")
    review = Review(detections, verdicts=tmp_path / "new.csv")
    press(review, "yes")
    assert "&lt;b&gt;.wav: no such file" in review.panel.clip.value
    assert review.thresholds().empty
    assert "<audio" in Review(detections, verdicts=tmp_path / "new.csv", audio=tmp_path / "disk").panel.clip.value


def test_another_models_scores_are_noticed(detections):
    press(Review(detections), "yes")
    write_csv(pd.read_csv(detections).assign(score=0.01), detections)
    assert "another model" in Review(detections).panel.status.value


def test_the_sample_is_even_and_ignores_the_order_of_rows():
    rows = pd.DataFrame({"file": "a", "start": np.arange(2000), "end": 0, "score": np.linspace(0, 1, 2000) ** 5})
    sample = sample_clips(rows, 50)
    assert np.histogram(sample["score"][:20], 10, (0, 1))[0].tolist() == [2] * 10
    assert sample.equals(sample_clips(rows[::-1], 50))


def test_the_threshold_does_not_depend_on_how_scores_were_sampled():
    rng = np.random.default_rng(0)
    for scores in (rng.uniform(0.05, 0.99, 4000), rng.beta(1, 3, 4000)):
        right = rng.random(4000) < expit(1 + 2 * logit(scores))
        assert fit_threshold(scores, right, 0.9)[0] == pytest.approx(expit((logit(0.9) - 1) / 2), abs=0.03)


def test_no_threshold_goes_beyond_the_evidence():
    scores = np.linspace(0.3, 0.9, 40)
    assert fit_threshold(scores, scores > 0, 0.9)[0] == 0.3
    assert 0.6 < fit_threshold(scores, scores > 0.6, 0.9)[0] < 0.7
    for kept, right, precision, note in [
        (scores[:19], scores[:19] > 0, 0.9, "too few"),
        (scores, scores > 0, 0.999, "not reached"),
        (scores, scores < 0, 0.9, "not reached"),
        (scores, scores < 0.6, 0.9, "not reached"),
        (scores * 0 + 0.5, scores > 0, 0.9, "all the same"),
    ]:
        threshold, said = fit_threshold(kept, right, precision)
        assert np.isnan(threshold)
        assert note in said


def test_thresholds_go_into_a_copy_of_the_model_and_sift_the_detections(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    card = read_json(Path(shutil.copy(STORED / "model_v1.json", "model/model.json")))
    for network in card["members"] + card["detectors"]:
        Path("model", network["weights"]).write_text("weights")
    reviewed, other = card["classes"][:2]
    rows = pd.DataFrame({"file": "a.wav", "start": range(40), "end": range(1, 41), "species": reviewed})
    rows = pd.concat([rows, rows.assign(species=other)]).assign(score=[*np.linspace(0.1, 0.99, 40)] * 2)
    write_csv(rows.assign(site="Pond"), Path("all.csv"))
    write_csv(rows.assign(verdict=np.where(rows["score"] > 0.7, "yes", "no"))[:45], Path("v.csv"))
    command = ["thresholds", "v.csv", "--model", "model", "--filter", "all.csv", "kept.csv", "--out"]
    assert main([*command, "new"]) == 0
    assert "too few" in capsys.readouterr().out
    new = read_card(Path("new")).thresholds
    assert 0.7 < new[reviewed] < 0.85
    assert new == card["thresholds"] | {reviewed: new[reviewed]}
    expected = rows[rows["score"] >= rows["species"].map(new)]
    kept = pd.read_csv("kept.csv")[["start", "species", "site"]].to_numpy().tolist()
    assert kept == expected[["start", "species"]].assign(site="Pond").to_numpy().tolist()
    for refused in (
        [*command, "model"],
        [*command, "model/new"],
        ["thresholds", "v.csv", "--filter", "all.csv", "all.csv"],
        ["thresholds", "v.csv", "--filter", "all.csv", "v.csv"],
        ["thresholds", "v.csv", "--precision", "90"],
    ):
        assert main(refused) == 2
    assert read_json(Path("model/model.json")) == card


@pytest.fixture
def lab(tmp_path):
    """The address of a JupyterLab of our own, with `review.ipynb` open."""
    home, token = tmp_path / ".jupyter", secrets.token_hex()
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    environment = os.environ | dict.fromkeys(folders, str(home)) | {"JUPYTER_TOKEN": token}
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment)
    try:
        while not list(home.glob("jpserver-*-open.html")):
            assert server.poll() is None
            time.sleep(0.2)
        yield f"{read_json(next(home.glob('jpserver-*.json')))['url']}lab/tree/review.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait()


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_a_review_in_jupyterlab(detections, tmp_path, lab):
    playwright = pytest.importorskip("playwright.sync_api")
    nbformat.write(nbformat.read(Path(__file__).parent.parent / "nbs" / "review.ipynb", 4), tmp_path / "review.ipynb")
    with playwright.sync_playwright() as driver:
        flags = ["--disable-background-networking", "--disable-gpu"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1200, "height": 1500})
        page.set_default_timeout(120_000)
        page.goto(lab)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status=='idle'"
        )
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        widget = page.locator(".widget-vbox")
        for button, clip in [("Yes", 2), ("Unsure", 3), ("Back", 2), ("No", 3)]:
            widget.get_by_role("button", name=button, exact=True).click()
            widget.get_by_text(f"Is {MARKUP} in this clip? Clip {clip}").wait_for()
        page.wait_for_function("document.querySelector('.widget-vbox audio').currentTime > 0")
        widget.locator("select").select_option(index=1)
        widget.get_by_text("0 of 2 reviewed").wait_for()
    assert read_verdicts(tmp_path / "verdicts.csv")["verdict"].tolist() == ["yes", "no"]
