"""Downloading the speaker encoder's weights. Only loopback is ever contacted."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from lockstep.frontend.errors import DataError
from lockstep.frontend.speaker import weights
from lockstep.frontend.speaker.campplus import untrained_state
from lockstep.frontend.speaker.encoder import SpeakerEncoder


@pytest.fixture(autouse=True)
def hub_at(monkeypatch, tmp_path):
    """Clears modelscope's settings and caches. Call it to point modelscope at a loopback port."""
    for name in ("MODELSCOPE_ENDPOINT", "MODELSCOPE_DOMAIN", "MODELSCOPE_PREFER_AI_SITE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("MODELSCOPE_CACHE", "MODELSCOPE_HOME", "LOCKSTEP_CACHE", "HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    config = pytest.importorskip("modelscope_hub.config", reason="an older modelscope speaks only HTTPS")
    config.set_default_config(None)  # It reads the variables once per process.
    yield lambda port, variable="MODELSCOPE_ENDPOINT": monkeypatch.setenv(
        variable, f"http://127.0.0.1:{port}"
    )
    config.set_default_config(None)


def test_many_callers_download_once_and_then_need_no_network(tmp_path, hub_at):
    file = tmp_path / "campplus_cn_en_common.pt"
    torch.save(untrained_state(), file)
    content, downloads = file.read_bytes(), []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(content) if file.name in self.path else 0))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            if file.name in self.path:
                downloads.append(self.path)
                self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server, ThreadPoolExecutor(3) as pool:
        hub_at(server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            paths = set(pool.map(weights.locate, [weights.DEFAULT_WEIGHTS] * 3))
        finally:
            server.shutdown()
        assert len(downloads) == 1 and "v1.0.0" in downloads[0]
        assert paths == {weights.locate(weights.DEFAULT_WEIGHTS)}
    assert paths.pop().read_bytes() == content


def test_without_a_network_the_error_names_the_way_out(hub_at, monkeypatch):
    monkeypatch.setattr("modelscope_hub._download.DOWNLOAD_RETRY_TIMES", 0)  # They would take half a minute.
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        hub_at(server.getsockname()[1])
        with pytest.raises(DataError, match="(?s)cannot download .*speaker_encoder.weights="):
            SpeakerEncoder.load()
