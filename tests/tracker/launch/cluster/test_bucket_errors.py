"""A bucket that fails now and then, played by a small server on loopback."""

import shlex
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

import pytest

from tests.support.s3 import client_variables
from tracker.launch.cluster.assignment import assign_node
from tracker.launch.cluster.launchers import Launcher
from tracker.launch.options import Options

AGENT = "torchrun --nnodes 2 --node-rank {} --master-addr 127.0.0.1 --master-port 29500 train.py"


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        bucket, url = self.server, urlparse(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key, status, body = unquote(url.path).removeprefix("/runs/"), 200, ""
        bucket.requests += 1
        if bucket.requests == bucket.failing:
            status, body = 503, "<Error><Code>ServiceUnavailable</Code></Error>"
        elif self.command == "PUT":
            bucket.files[key] = datetime.now(UTC).isoformat()
        elif self.command == "DELETE":
            del bucket.files[key]
        else:
            (prefix,) = parse_qs(url.query)["prefix"]
            entry = (
                "<Contents><Key>{}</Key><LastModified>{}</LastModified><Size>0</Size></Contents>"
            )
            found = (one for one in bucket.files.items() if one[0].startswith(prefix))
            body = f"<ListBucketResult>{''.join(entry.format(*one) for one in found)}"
            body += "</ListBucketResult>"
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.requests, server.failing = {}, 0, None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name, value in client_variables(f"http://127.0.0.1:{server.server_port}").items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("FSSPEC_S3_ENDPOINT_URL")  # fsspec would keep it for the rest of the tests
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("nth", [1, 2, 4])
def test_a_node_that_meets_a_503_at_its_start_still_joins_the_others(bucket, data, own_spools, nth):
    def start(position):
        launch = Launcher.of(shlex.split(AGENT.format(position)), {}, is_task=False)
        return assign_node(launch, "train", Options(storage="s3://runs/team"), data, pytest.fail)

    first = start(0)
    bucket.failing = bucket.requests + nth
    assert start(1).run_id == first.run_id
    assert bucket.requests > bucket.failing
