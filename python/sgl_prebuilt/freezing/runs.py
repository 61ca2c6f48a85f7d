"""Runs the user's command under `record` or `run`. A server gets its traffic, and is stopped."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sgl_prebuilt._shared.messages import counted
from sgl_prebuilt.freezing.client import Client, Sent, ServerFailed
from sgl_prebuilt.freezing.job import Job
from sgl_prebuilt.freezing.progress import Progress
from sgl_prebuilt.freezing.traffic import Request
from sgl_prebuilt.recording.journal import Journal

SGL_PREBUILT = sys.executable, "-m", "sgl_prebuilt"
_POLL = 0.25


class Ran(NamedTuple):
    #: Empty if all went well.
    failure: str
    #: Of a server: where it listened, and what it was sent.
    address: tuple[str, int] | None = None
    sent: Sent | None = None


@dataclass(frozen=True)
class Runner:
    command: Sequence[str]
    requests: Sequence[Request]
    generates_requests: bool
    port: int | None
    recording: Path
    progress: Progress

    def run(self, subcommand: Sequence[str], seed: int, env: Mapping[str, str]) -> Ran:
        command = [*SGL_PREBUILT, *subcommand, "--", *self.command]
        job = Job(command, {**os.environ, **env}, self.progress.log)
        try:
            return self._drive(job, seed)
        except ServerFailed as error:
            job.wait(5)  # for its last words
            return Ran(str(error))
        finally:
            job.stop()

    def _drive(self, job: Job, seed: int) -> Ran:
        names_a_port = self.port or any("--port" in word for word in self.command)
        hint = "" if names_a_port else " (A server on an unusual port needs --port.)"
        while (status := job.wait(_POLL)) is None:
            self.progress.now_and_then(partial(self._still_running, hint))
            if not (address := job.address(self.port)):
                continue
            client = Client(address, job.api_key(), self._waiting)
            if not client.is_ready():
                continue
            if self.requests or client.models:
                self._send(client, address[1], seed)
                return Ran("", address, client.sent)
            hint = " (It lists no model under /v1/models. To send it requests, use --requests.)"
        if status:
            return Ran(f"the run ended with status {status}")
        if self.requests or self.port:
            hint = "" if self.port else ". If its port is not the usual one, pass --port"
            return Ran(f"the command ended before it had answered a request{hint}")
        return Ran("")

    def _send(self, client: Client, port: int, seed: int) -> None:
        self.progress.say(f"the server is up on port {port}; sending it requests")
        if self.generates_requests and client.models:
            client.send_generated(seed)
        client.send_own(self.requests)
        self.progress.say(f"sent {counted(client.sent.count, 'request')}; stopping the server")

    def _waiting(self, sent: Sent) -> None:
        self.progress.now_and_then(
            lambda: f"the server has answered {counted(sent.count, 'request')}{self._compiled()}"
        )

    def _still_running(self, hint: str) -> str:
        return f"the command is running{self._compiled()}.{hint}"

    def _compiled(self) -> str:
        count = len(Journal(self.recording).files())
        return f", and has compiled {counted(count, 'thing')}" if count else ""
