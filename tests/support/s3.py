"""A SeaweedFS server with an S3 API, on loopback."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key"
BUCKET_NAME = "lab"
PUBLIC_BUCKET_NAME = "public"
"""If a test creates this bucket, it can be read without credentials."""
_PORT_OPTIONS = [
    f"{service}.port{suffix}" for service in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")
]
_STARTUP_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class S3Server:
    port: int
    process: subprocess.Popen
    log_path: Path

    def wait_until_listening(self):
        deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.05)
        raise RuntimeError(f"SeaweedFS did not listen on port {self.port}:\n{self.log_path.read_text()[-2000:]}")


def find_free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextmanager
def run_s3_server(executable, directory):
    """Run a server that stores its files in `directory`, and yield its `S3Server` without waiting for it."""
    credentials = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
    identity = {"name": "tests", "credentials": [credentials], "actions": ["Admin", "Read", "Write", "List"]}
    anonymous_identity = {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET_NAME}"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity, anonymous_identity]}))
    ports = dict(zip(_PORT_OPTIONS, find_free_ports(len(_PORT_OPTIONS)), strict=True))
    options = {
        **ports,
        "dir": directory,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",  # This skips the leader election.
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [executable, "server", *(f"-{name}={value}" for name, value in options.items())]
    environment = {"PATH": os.environ["PATH"], "HOME": str(directory)}
    log_path = directory / "server.log"
    with (
        log_path.open("wb") as log,
        subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            yield S3Server(ports["s3.port"], process, log_path)
        finally:
            process.kill()
            for name, port in ports.items():  # The server always creates these sockets in /tmp.
                service = name.partition(".")[0]
                Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)
