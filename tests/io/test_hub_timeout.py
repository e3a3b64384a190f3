"""A very long HF_HUB_ETAG_TIMEOUT must not prevent a download."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

from covlib import CovlibError
from covlib.io import pretrained


def test_request_reaches_hub_with_very_long_timeout(monkeypatch, tmp_path):
    requested_paths = []

    class NotFoundHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), NotFoundHandler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
        with pytest.raises(CovlibError, match="Could not load"):
            pretrained.load_from_hub(pretrained.DEFAULT_BACKBONE, "main")
        server.shutdown()
    assert requested_paths == [f"/{pretrained.DEFAULT_BACKBONE}/main/config.json"]
