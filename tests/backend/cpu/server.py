"""The real `vllm serve`, started as a user starts it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

START_SECONDS = 900

# Small pages and steps, so that short prompts span several of each.
DEFAULTS = [
    *("--shutdown-timeout", "5"),
    *("--max-model-len", "128"),
    *("--max-num-seqs", "4"),
    *("--max-num-batched-tokens", "32"),
    *("--block-size", "16"),
    *("--kv-cache-memory-bytes", str(4 << 20)),
]


def graphs(mode, sizes):
    return "-cc", json.dumps({"cudagraph_mode": mode, "cudagraph_capture_sizes": sizes})


def speculation(method, **config):
    return "-sc", json.dumps({"method": method, "num_speculative_tokens": 3, **config})


class StartupFailed(Exception):
    """Holds the server's log."""


class Server:
    def __init__(self, port, log_path):
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=900, trust_env=False)
        self.log_path = log_path

    @property
    def log(self):
        return self.log_path.read_text()

    def send(self, route, **request):
        response = self.http.post(route, **request)
        assert response.is_success, f"{response.text}\n{self.log}"
        return response.json()

    def post(self, route, **body):
        return self.send(route, json=body)

    def complete(self, prompts, max_tokens, **body):
        """Greedy completions of concurrent prompts, each with its log-probabilities."""
        return self.post(
            "/v1/completions",
            prompt=prompts,
            max_tokens=max_tokens,
            temperature=0,
            ignore_eos=True,
            logprobs=5,
            return_token_ids=True,
            return_tokens_as_token_ids=True,
            **body,
        )["choices"]

    def counter(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


@contextmanager
def serve(model, *options, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = Server(port, Path(model, f"server-{port}.log"))
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *DEFAULTS, *options]
    with server.log_path.open("w") as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=environment(variables),
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        _wait_until_ready(server, process)
        yield server
    finally:
        process.terminate()  # gracefully at first, so that each process saves its coverage
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout=10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        server.http.close()


def environment(variables):
    # The plugin must set Triton's mode and choose vLLM's plugins by itself.
    ours = ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES", "VLLM_PLUGINS")
    return {
        **{name: value for name, value in os.environ.items() if name not in ours},
        "ASCEND_ATTN_BACKEND": "triton",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # imports vLLM once, not once a process
        **variables,
    }


def _wait_until_ready(server, process):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            return server.http.get("/health").raise_for_status()
        time.sleep(0.25)
    raise StartupFailed(server.log)
