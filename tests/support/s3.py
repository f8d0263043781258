"""A real S3 server, SeaweedFS, on loopback. For heavy tests."""

import contextlib
import json
import os
import socket
import subprocess

from tests.support.environments import environment
from tests.support.supervised import eventually

BUCKET = "runs"
KEY, SECRET = "tester", "tester-secret"
_SERVICES = ("master", "volume", "filer", "s3")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for one in sockets:
            one.bind(("127.0.0.1", 0))
        return [one.getsockname()[1] for one in sockets]


def client_variables(endpoint):
    """What a client needs, and what keeps it from looking anywhere else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class S3Server:
    """Use it in a `with`. After `stop`, `start` brings it back at its address, with its data."""

    def __init__(self, folder):
        self._folder, self._process = folder, None
        folder.mkdir(parents=True, exist_ok=True)
        names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        user = {
            "name": KEY,
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))

    def url(self, path):
        return f"s3://{BUCKET}/{path}"

    @property
    def variables(self):
        return client_variables(self.endpoint)

    def client(self):
        """An fsspec file system."""
        import s3fs

        return s3fs.S3FileSystem(
            key=KEY,
            secret=SECRET,
            endpoint_url=self.endpoint,
            client_kwargs={"region_name": "us-east-1"},
            config_kwargs={"retries": {"total_max_attempts": 1}, "proxies": {}},
            use_listings_cache=False,
            skip_instance_cache=True,
        )

    def start(self):
        command = [
            *(environment("seaweedfs").program("weed"), f"-logdir={self._folder}", "server"),
            *("-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-s3", "-s3.config=users.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
            *("-filer.localSocket=filer.sock", "-master.electionTimeout=1s"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=64", "-volume.preStopSeconds=0"),
            "-volume.minFreeSpace=0",
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]
        with (self._folder / "output.txt").open("a") as output:
            self._process = subprocess.Popen(
                command, cwd=self._folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        eventually(self._takes_writes)

    def _takes_writes(self):
        assert self._process.poll() is None, (self._folder / "output.txt").read_text()[-2000:]
        try:
            socket.create_connection(("127.0.0.1", self._ports["s3.port"])).close()
            client = self.client()
            if not client.exists(BUCKET):
                client.mkdir(BUCKET)
            client.pipe_file(f"{BUCKET}/ready", b"yes")
        except OSError:
            return False
        return True

    def stop(self):
        """At once, as in a crash."""
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        if self._process is not None:
            self.stop()
