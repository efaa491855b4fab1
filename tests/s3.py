"""A real S3 server on loopback, and runs on it that lose their machine. It needs SeaweedFS's `weed` on PATH.

    python -m tests.s3 [--kills 20] [--outage 60]

That kills a flow model's run on 2 ranks again and again, half of the times in mid-upload, and wipes its disk
each time. Then it stops the server under another run. Both must end with an unbroken run's weights.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch

from lockstep.executor.checkpoint import state_files
from lockstep.storage import Store, files_below, working_folder
from tests.launch import free_port, launch
from tests.soak import FLOW, SETTINGS, Forked
from tests.tools import runs

SECRET = "secret-of-the-test-server"


@contextmanager
def starting(folder):
    """Yields the arguments of `connected` at once. For its first 15 s the server holds writes back."""
    (folder / "data").mkdir(parents=True)
    keys = [{"accessKey": "tester", "secretKey": SECRET}]
    identity = {"name": "tester", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = set()
    while len(ports) < 8:
        ports.add(free_port())
    names = [f"{part}.port{end}" for part in ("master", "volume", "filer", "s3") for end in ("", ".grpc")]
    options = dict(zip(names, ports, strict=True)) | {"ip": "127.0.0.1", "dir": folder / "data"}
    options |= {
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
    }
    options |= {"master.volumeSizeLimitMB": 1024, "volume.max": 30, "master.electionTimeout": "300ms"}
    environment = {
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    environment |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{options['s3.port']}", "NO_PROXY": "127.0.0.1"}
    environment |= {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
    command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process,
    ):
        try:
            yield process, environment, folder / "log"
        finally:
            process.kill()


@contextmanager
def connected(process, environment, log):
    """Yields the server's process, with the bucket `bucket`. Clients find it by the environment."""
    import fsspec

    with patch.dict(os.environ, environment):
        fs, deadline = fsspec.filesystem("s3", skip_instance_cache=True), time.monotonic() + 90
        while True:
            assert time.monotonic() < deadline and process.poll() is None, log.read_text()
            with suppress(Exception):
                fs.makedirs("bucket", exist_ok=True)
                fs.pipe_file("bucket/ready", bytes(1))
                break
            time.sleep(0.2)
        fs.clear_instance_cache()  # Its clients may have been made under another environment.
        yield process


def upload(folder, address):
    for name in files_below(folder):
        Store(address).put(folder / name, name)
    return address


def download(address, folder):
    shutil.rmtree(folder, ignore_errors=True)
    Store(address).pull(folder)
    return folder


def machine(folder):
    """A context in which launches have this disk."""
    return patch.dict(os.environ, LOCKSTEP_CACHE=str(folder))


def assert_same_run(found, expected):
    """The same files of weights, bit for bit, and the same curves."""
    names = sorted(path.name for path in expected.glob("*.pt"))
    assert names and sorted(path.name for path in found.glob("*.pt")) == names
    for name in names:
        torch.testing.assert_close(torch.load(found / name), torch.load(expected / name), rtol=0, atol=0)

    def curves(folder):
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [(row["step"], row.get("TRAIN/loss"), row.get("CV/loss")) for row in rows]

    assert curves(found) == curves(expected)
    assert len(state_files.list_states(found)) == len(state_files.list_states(expected))


def assert_nothing_is_half(folder):
    """A state with a marker has its checksum, and each YAML describes the weights beside it."""
    for state in state_files.list_states(folder):
        state_files.verify(state)
    by_step = {}
    for path in folder.glob("*.pt"):
        info, weights = runs.read_info(path), torch.load(path)
        known = by_step.setdefault((info["step"], info["ema"]), weights)
        torch.testing.assert_close(weights, known, rtol=0, atol=0)


def kill_and_wipe(words, address, scratch, kills, world_size):
    """Then finishes the run. Returns how many kills struck in mid-upload."""
    draw, in_upload = random.Random(0), 0
    with machine(scratch / "disk"):
        outbox = working_folder(address) / ".outbox"
        for number in range(kills):
            with Forked(words, scratch / "unused", world_size, address) as job:
                job.wait_until(lambda job=job: job.log.count("TRAIN epoch") >= 3)
                if number % 2:
                    time.sleep(draw.uniform(0, 0.1))
                else:
                    job.wait_until(lambda: any(name.endswith(".pt") for name in files_below(outbox)))
                    time.sleep(draw.uniform(0, 0.03))
                for pid in job.victims[-1]:
                    os.kill(pid, signal.SIGKILL)
                job.wait()
            in_upload += any(name.endswith(".pt") for name in files_below(outbox))
            shutil.rmtree(scratch / "disk")
            assert_nothing_is_half(download(address, scratch / "seen"))
        assert "Resuming from" in launch(runs.fit, world_size, words, address, deadline=900).log
    return in_upload


def stop_the_server(process, words, address, scratch, seconds, world_size):
    """Returns how many lines training has logged while the server stood still."""
    with machine(scratch / "disk"), Forked(words, scratch / "unused", world_size, address) as job:
        job.wait_until(lambda: "TRAIN epoch" in job.log)
        process.send_signal(signal.SIGSTOP)
        try:
            time.sleep(0.2)
            before = job.log.count("TRAIN epoch")
            time.sleep(seconds)
            lines = job.log.count("TRAIN epoch") - before
            assert job.codes == [None] * world_size, "it has not waited for its uploads"
        finally:
            process.send_signal(signal.SIGCONT)
        job.wait()
        assert job.codes == [0] * world_size, job.log
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--outage", type=float, default=60, metavar="SECONDS")
    args = parser.parse_args()
    words = [*FLOW, "--device=cpu", "--num_workers=0", *(f"train_conf.{each}" for each in SETTINGS)]
    words += [f"train_conf.max_steps={12 * args.kills + 20}"]
    with (
        tempfile.TemporaryDirectory() as name,
        starting((scratch := Path(name)) / "server") as started,
        connected(*started) as process,
    ):
        with machine(scratch / "cache"):
            launch(runs.fit, 2, words, scratch / "unbroken", deadline=900)
        in_upload = kill_and_wipe(words, "s3://bucket/killed", scratch, args.kills, 2)
        assert_same_run(download("s3://bucket/killed", scratch / "killed"), scratch / "unbroken")
        print(
            f"After {args.kills} kills, {in_upload} of them in mid-upload, the run is the unbroken one.",
            flush=True,
        )
        lines = stop_the_server(process, words, "s3://bucket/stopped", scratch, args.outage, 2)
        assert_same_run(download("s3://bucket/stopped", scratch / "stopped"), scratch / "unbroken")
        print(
            f"So is one whose server stood still for {args.outage:g} s. It took {2 * lines} steps meanwhile."
        )


if __name__ == "__main__":
    from tests.s3 import main  # Ranks find what they run by the name of its module.

    main()
