"""`sgl-prebuilt serve` on a free loopback port."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def events_of(lines):
    """A stream's events, which must end with [DONE]."""
    *events, last = (line.removeprefix("data: ") for line in lines if line)
    assert last == "[DONE]"
    return list(map(json.loads, events))


class Server:
    def __init__(self, model, *flags, prelude=""):
        """Returns at once, so that several can start together. `prelude` runs in the front end."""
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        main = f"{prelude}\nimport sys, sgl_prebuilt.cli; sys.exit(sgl_prebuilt.cli.main())"
        command = [sys.executable, "-c", main, "serve", "--model", model, "--port", 0, *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    def __enter__(self):
        def address():
            assert self.process.poll() is None, self.log
            return re.search(r"serving on (\S+)", self.log)

        self.url = wait_for(address)[1]
        self.client = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        return self

    def __exit__(self, error, *_):
        self.client.close()
        self.process.terminate()
        self.process.wait(60)
        assert error or "Traceback" not in self.log, self.log

    def post(self, route, body, status=200, **options):
        response = self.client.post(route, json=body, **options)
        assert response.status_code == status, response.text
        if body.get("stream") and status == 200:
            return events_of(response.text.splitlines())
        return response.json()

    def connect(self, route=None, body=None):
        """A bare socket, on which a request has been sent if one is given."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), 60)
        if route:
            text = json.dumps(body)
            head = f"POST {route} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(text)}\r\n\r\n"
            connection.sendall((head + text).encode())
        return connection

    def info(self):
        return self.client.get("/server_info").json()

    def worker(self, rank):
        return self.info()["workers"][rank]

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)
