"""`on_loopback.py SCRIPT...` runs a job of Ray's so that it cannot leave the machine.

Each of Ray 2.61's ways out is switched off; read a newer Ray's source for others. The job also
gets a network of its own with nothing but loopback, since Ray calls the usual port of its dashboard
even when it has started none. `--cluster COMMAND...` runs `ray start` there, and then the command.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']


def variables(home):
    # Even with usage statistics off, Ray asks three clouds' metadata services where it runs,
    # unless this file says so.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        # Its address is then 127.0.0.1, and not that of a socket pointed at a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # `ray start` reports that statistics are off. This is no address, so nothing is opened.
        "RAY_USAGE_STATS_REPORT_URL": "off",
        # A TPU is described by a metadata service.
        "TPU_VISIBLE_CHIPS": "",
        "RAY_ADDRESS": "local",
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    }


@contextlib.contextmanager
def cluster(home):
    options = (
        "--head --block --num-cpus=2 --include-dashboard=false --object-store-memory=104857600"
    )
    ray = Path(sys.executable).with_name("ray")
    subprocess.run([ray, "get-auth-token", "--generate"], check=True, stdout=subprocess.DEVNULL)
    with subprocess.Popen([ray, "start", *options.split()], cwd=home) as head:
        try:
            address = Path(home, "ray", "ray_current_cluster")
            while not (address.exists() and address.read_text()):
                assert head.poll() is None, "ray start has failed"
                time.sleep(0.1)
            os.environ["RAY_ADDRESS"] = address.read_text()
            yield
        finally:
            head.terminate()


def main(first, *rest):
    if first != "--inside":
        os.execvp(
            "unshare", [*OWN_NETWORK, "sh", sys.executable, __file__, "--inside", first, *rest]
        )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ.update(variables(home))
        if rest[0] != "--cluster":
            return subprocess.call([sys.executable, Path(__file__).with_name(rest[0]), *rest[1:]])
        with cluster(home):
            return subprocess.call(rest[1:])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
