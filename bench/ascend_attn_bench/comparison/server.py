"""A `vllm serve` of our own: on the loopback, behind a key, and stopped whatever happens."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

HOST = "127.0.0.1"
_STOP_SECONDS = 30  # for the workers to free their devices, before they are killed
_DEFAULTS = {"VLLM_HOST_IP": HOST, "VLLM_NO_USAGE_STATS": "1"}
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class CannotStart(RuntimeError):
    pass


class Server(NamedTuple):
    url: str
    key: str

    def ask(self, route: str, **body: Any) -> Any:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        data = json.dumps(body).encode() if body else None
        try:
            with _direct.open(urllib.request.Request(self.url + route, data, headers)) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            cause = error.read().decode(errors="replace")
            raise RuntimeError(f"the server refused {route}: {cause}") from None


@contextmanager
def serving(words: Sequence[str], environment: Mapping[str, str], key: str) -> Iterator[Server]:
    """`words` are the model and its flags."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *words]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [*command, "--host", HOST, "--port", str(port)],
            env={**_DEFAULTS, **environment, "VLLM_API_KEY": key},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its workers can be stopped with it
        )
        try:
            server = Server(f"http://{HOST}:{port}", key)
            _wait_until_ready(server, process, log)
            yield server
        finally:
            _stop(process)


def _wait_until_ready(server: Server, process: subprocess.Popen[bytes], log: IO[str]) -> None:
    while process.poll() is None:
        with suppress(OSError):
            server.ask("/v1/models")
            return
        time.sleep(0.25)
    log.seek(0)
    lines = log.read().strip().splitlines() or [f"exit status {process.returncode}"]
    # A worker's own error comes before the engine's and the server's, which only point to it.
    errors = [found[0] for line in lines if (found := re.search(r"\w*(Error|error): .*", line))]
    causes = [error for error in errors if "root cause" not in error and "stack trace" not in error]
    raise CannotStart((causes or errors or lines)[-1])


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:  # also after a second Ctrl-C
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
