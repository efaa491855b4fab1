"""This benchmark times `lockstep serve` on one core, with callers one after the other and all at once.

python -m benchmarks.serving REQUESTS [--callers 16] [--rounds 3] -- --checkpoint exp/voice --speaker ann

REQUESTS is a JSONL file. A row gives its `text`, and perhaps a `speaker`; any other gets the default voice.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import openai
import psutil

from lockstep.tools.serving.options import KEY_VARIABLE

RATE = 24000


class Heard(NamedTuple):
    samples: np.ndarray
    first_sound: float  # seconds after the call


class Round(NamedTuple):
    heard: list[Heard]
    #: These are seconds of speech for each second on the clock, and for each second of the server's CPU time.
    by_clock: float
    by_cpu: float


@contextmanager
def server(flags: Sequence[str]) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    command = [sys.executable, "-m", "lockstep", "serve", *flags, "--host=127.0.0.1", "--port=0"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", KEY_VARIABLE: ""}
    pin = partial(os.sched_setaffinity, 0, {max(os.sched_getaffinity(0))})
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, preexec_fn=pin) as job:
        try:
            assert job.stderr is not None
            for line in job.stderr:
                sys.stderr.write(line)
                if found := re.search(r"Listening on (\S+)", line):
                    break
            else:
                sys.exit("The server has ended before it listened.")
            threading.Thread(target=sys.stderr.writelines, args=(job.stderr,), daemon=True).start()
            direct = openai.DefaultHttpxClient(trust_env=False)  # No proxy may stand in between.
            client = openai.OpenAI(base_url=found[1], api_key="none", max_retries=0, http_client=direct)
            yield client, psutil.Process(job.pid)
        finally:
            job.terminate()
            job.wait()


def call(client: openai.OpenAI, row: dict[str, str]) -> Heard:
    started, voice = time.perf_counter(), row.get("speaker", "default")
    create = client.audio.speech.with_streaming_response.create
    with create(model="tts-1", voice=voice, input=row["text"], response_format="pcm") as answer:
        chunks = answer.iter_bytes()
        first, waited = next(chunks), time.perf_counter() - started
        return Heard(np.frombuffer(first + b"".join(chunks), "<i2") / 32768, waited)


def timed(client: openai.OpenAI, job: psutil.Process, rows: list[dict[str, str]], callers: int) -> Round:
    started, used = time.perf_counter(), sum(job.cpu_times()[:2])
    with ThreadPoolExecutor(callers) as pool:
        heard = list(pool.map(partial(call, client), rows))
    speech = sum(len(each.samples) for each in heard) / RATE
    return Round(heard, speech / (time.perf_counter() - started), speech / (sum(job.cpu_times()[:2]) - used))


def report(alone: Sequence[Round], crowd: Sequence[Round]) -> None:
    for name, rounds in (("One after the other", alone), ("All at once", crowd)):
        waits = [heard.first_sound for each in rounds for heard in each.heard]
        print(
            f"{name}: {median(each.by_clock for each in rounds):.2f} s of speech per second, and "
            f"{median(each.by_cpu for each in rounds):.2f} per CPU second. "
            f"First sound after {median(waits):.2f} s in the median, and {max(waits):.2f} s at most."
        )
    rounds_of_both = list(zip(alone, crowd, strict=True))
    by_clock = median(many.by_clock / one.by_clock for one, many in rounds_of_both)
    by_cpu = median(many.by_cpu / one.by_cpu for one, many in rounds_of_both)
    print(f"Ratio: {by_clock:.2f} by the clock, and {by_cpu:.2f} by CPU time.")
    pairs = [pair for one, many in rounds_of_both for pair in zip(one.heard, many.heard, strict=True)]
    gaps = [np.abs(a.samples - b.samples).max() for a, b in pairs if len(a.samples) == len(b.samples)]
    print(
        f"{len(gaps)} of {len(pairs)} answers are as long in the crowd as alone. "
        f"Their samples differ by at most {max(gaps, default=np.nan):.5f} of full scale."
    )


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("requests", type=Path)
    parser.add_argument("--callers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("flags", nargs="+", help="those of `lockstep serve`, after --")
    args = parser.parse_args(argv)
    lines = filter(str.strip, args.requests.read_text("utf-8").splitlines())
    if len(rows := list(map(json.loads, lines))[: args.callers]) < args.callers:
        parser.error(f"{args.requests} has fewer than {args.callers} requests")
    alone, crowd = [], []
    with server(args.flags) as (client, job):
        call(client, rows[0])  # The client is slow on its first call.
        for _ in range(args.rounds):
            alone.append(timed(client, job, rows, 1))
            crowd.append(timed(client, job, rows, args.callers))
    report(alone, crowd)


if __name__ == "__main__":
    main(sys.argv[1:])
