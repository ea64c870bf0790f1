"""A Ray cluster on the loopback, with two make-believe NPUs. Run as a script, it is the head."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from unittest import mock

LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@contextmanager
def ray_cluster(environment):
    """Yields the variables with which to reach it."""
    with tempfile.TemporaryDirectory() as folder:  # the path of a socket must be short
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, __file__, folder]
        head = subprocess.Popen(command, env=environment | LOCAL, start_new_session=True, **pipes)
        try:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield LOCAL | {"RAY_ADDRESS": address, "RAY_TMPDIR": folder}
        finally:
            head.stdin.close()
            try:
                head.wait(60)
            except subprocess.TimeoutExpired:
                os.killpg(head.pid, signal.SIGKILL)


if __name__ == "__main__":
    os.environ["RAY_TMPDIR"] = sys.argv[1]
    import ray
    from ray._private.node import Node

    # With the dashboard and the statistics off, this process would still ask for cloud metadata.
    with mock.patch.object(Node, "start_api_server"):
        context = ray.init(
            "local",
            _node_ip_address="127.0.0.1",
            include_dashboard=False,
            log_to_driver=False,
            num_cpus=1,
            resources={"NPU": 2},
            object_store_memory=100 << 20,
        )
    print(context.address_info["gcs_address"], flush=True)
    sys.stdin.read()
    ray.shutdown()
