import hashlib
import importlib.util
import os
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch

from birdnb.core.cnn14 import CHECKPOINT_NAME, cached_checkpoint, fetch_checkpoint, load_tagger
from birdnb.core.errors import BirdnbError, DataError


@pytest.fixture(scope="module")
def reference():
    """The authors' network with random weights. Their package's __init__ downloads a file, so it is not run."""
    spec = importlib.util.find_spec("panns_inference")
    assert spec, "install the dev extra"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "panns_inference", importlib.util.module_from_spec(spec))
        models = importlib.import_module("panns_inference.models")
    torch.manual_seed(0)
    network = models.Cnn14(16_000, 512, 160, 64, 50, 8_000, 527)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            torch.nn.init.uniform_(layer.weight, 0.5, 1.5)
            torch.nn.init.normal_(layer.bias, std=0.2)
    with torch.no_grad():
        network(waveforms())  # fits the batch norms, so that the output depends on the input
    return network.eval()


def waveforms():
    noise = torch.randn(3, 16_000, generator=torch.Generator().manual_seed(1))
    chirp = torch.sin(torch.linspace(0, 130, 16_000) ** 2)
    audio = noise * torch.tensor([[0.2], [0.01], [0.001]])
    audio[1] += 0.3 * chirp
    audio[2, 8_000:] = 0
    return audio


@pytest.fixture(scope="module")
def tagger(reference, tmp_path_factory):
    path = tmp_path_factory.mktemp("cnn14") / "weights.pth"
    sampler = {"indexes": [np.arange(4)], "pointer": np.int64(3), "weights": np.ones(2, np.float32)}
    torch.save({"iteration": 1, "model": reference.state_dict(), "sampler": sampler}, path)
    loaded = load_tagger(path)
    path.unlink()
    return loaded


def test_parameter_count(reference, tagger):
    learnt = sum(weights.numel() for weights in reference.parameters() if weights.requires_grad)
    assert sum(weights.numel() for weights in tagger.parameters()) == learnt == 80_753_615


@torch.no_grad()
def test_parity_with_panns_inference_and_torchlibrosa(reference, tagger):
    audio = waveforms()
    mels = reference.logmel_extractor(reference.spectrogram_extractor(audio))[:, 0].transpose(1, 2)
    torch.testing.assert_close(tagger.front_end(audio), mels, atol=0.01, rtol=0)
    expected = reference(audio)["clipwise_output"]
    assert (expected[0] - expected[1]).abs().mean() > 0.01
    torch.testing.assert_close(tagger(audio), expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@torch.no_grad()
def test_trunk_traces(tagger):
    traced = torch.jit.trace(tagger.trunk, torch.randn(1, 1, 64, 64), check_trace=False)
    mels = torch.randn(2, 1, 64, 101)
    features = tagger.trunk.forward_features(mels)
    assert features.shape == (2, tagger.trunk.num_features, 2, 3)
    torch.testing.assert_close(traced(mels), features)


def test_arrays_pickled_by_numpy_1_are_allowed_and_missing_weights_are_named(tmp_path):
    path = tmp_path / "old.pth"
    checkpoint = {"model": {"logmel_extractor.melW": torch.zeros(257, 64)}, "sampler": [np.arange(3), np.int64(1)]}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    assert b"numpy._core" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    with pytest.raises(DataError, match=r"old\.pth.*lacks bn0\.weight"):
        load_tagger(path)


def test_the_32_khz_checkpoint_is_refused(tmp_path):
    torch.save({"model": {"logmel_extractor.melW": torch.zeros(513, 64)}}, tmp_path / "32k.pth")
    with pytest.raises(DataError, match=r"\(513, 64\), not \(257, 64\)"):
        load_tagger(tmp_path / "32k.pth")


def test_code_in_a_checkpoint_does_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": MakesFolder()}, tmp_path / "code.pth")
    with pytest.raises(DataError, match="plain weights"):
        load_tagger(tmp_path / "code.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [None, b"", b"<html>Not found</html>"])
def test_unreadable_checkpoint(tmp_path, content):
    if content is not None:
        (tmp_path / "bad.pth").write_bytes(content)
    with pytest.raises(DataError, match=r"bad\.pth"):
        load_tagger(tmp_path / "bad.pth")


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("BIRDNB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "weights").write_bytes(b"weights")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fetch_downloads_once(site, tmp_path):
    fetch = partial(fetch_checkpoint, url=f"{site}/weights", sha256=hashlib.sha256(b"weights").hexdigest())
    assert cached_checkpoint() is None
    path = fetch()
    assert path == cached_checkpoint() == tmp_path / "cache" / CHECKPOINT_NAME
    (tmp_path / "weights").unlink()
    assert fetch().read_bytes() == b"weights"


@pytest.mark.parametrize(("name", "cause"), [("weights", "does not match"), ("missing", "404")])
def test_failed_fetch_leaves_nothing(site, tmp_path, name, cause):
    with pytest.raises(BirdnbError, match=cause):
        fetch_checkpoint(url=f"{site}/{name}")
    assert not list((tmp_path / "cache").iterdir())
