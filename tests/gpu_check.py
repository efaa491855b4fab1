"""`make gpu-check`: all that needs a GPU, within ten minutes and without a download, as one JSON report."""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import gpu
from benchmarks.suite import beyond_this_machine, describe_machine
from lockstep.executor.files import write_atomically
from tests.launch import Job

FORMAT_VERSION = 1
SECONDS, TEST_SECONDS = 570, 240
H100_GOAL = 0.4
#: The tests that have an entry of their own in the report.
CHECKS = {
    "nccl_at_world_size_1": "test_nccl_at_world_size_1",
    "kill_and_resume": "test_a_kill_and_resume",
    "gan_step": "test_a_gan_step",
}


def small_for(name):
    """What makes a run small enough for a CPU."""
    sizes = [f"model.{part}={{width: 16, layers: 1, heads: 2}}" for part in ("encoder", "decoder")]
    if name == "codec_lm":
        sizes = [f"model.config.{size}" for size in ("hidden_size=18", "intermediate_size=16")]
        sizes += ["model.config.num_hidden_layers=1"]
    return [*sizes, "data.max_frames=400", "train_conf.batches_per_step=2", "train_conf.precision=fp32"]


def outcomes_in(junit):
    """By test: passed, skipped or failed, with the reason."""
    outcomes = {}
    for case in ElementTree.parse(junit).iter("testcase"):
        notes = [note for note in case if note.tag in ("failure", "error", "skipped")]
        kind = "passed" if not notes else "skipped" if notes[0].tag == "skipped" else "failed"
        reason = f": {notes[0].get('message', '')[:2000]}" if notes else ""
        outcomes[f"{case.get('classname')}::{case.get('name')}"] = kind + reason
    return outcomes


def run_tests(selection, scratch):
    junit = scratch / "tests.xml"
    with Job([sys.executable, "-m", "pytest", "-q", *selection, f"--junitxml={junit}"], TEST_SECONDS) as job:
        with suppress(AssertionError):
            job.wait()
        print(job.log, flush=True)
        if not junit.exists():
            return {"pytest": f"failed: it did not finish within {TEST_SECONDS} s\n{job.log[-2000:]}"}
    return outcomes_in(junit)


def problems_in(report):
    """A check that was skipped or never ran is no pass. Missing the goal is a result, not a problem."""
    found = [name for name, outcome in report["tests"].items() if outcome.startswith("failed")]
    found += [name for name in CHECKS if report[name] != "passed"]
    return found + [name for name, result in report["utilisation"].items() if "error" in result]


def check(device, out, scratch):
    started, rehearsal = time.monotonic(), device == "cpu"
    report = {"format_version": FORMAT_VERSION, "machine": describe_machine(), "device": device}
    report |= {"passed": False, "utilisation": {}}

    def write():
        report["seconds"] = time.monotonic() - started
        write_atomically({out: json.dumps(report, indent=1) + "\n"})

    write()
    report["tests"] = run_tests(["tests/test_one_gpu.py", "-k=cpu"] if rehearsal else ["-m=gpu"], scratch)
    for name, test in CHECKS.items():
        report[name] = report["tests"].get(f"tests.test_one_gpu::{test}[{device}]", "not run")
    corpus = gpu.write_corpus(scratch / "corpus", *((0.004, 2.0) if rehearsal else ()))
    report["cosyvoice_left_out"] = "it is a rehearsal" if rehearsal else beyond_this_machine().get("step")
    for name, words in gpu.runs(corpus, not report["cosyvoice_left_out"]).items():
        write()
        arguments = device, scratch / name, words + small_for(name) * rehearsal
        try:
            result = gpu.measure_apart(*arguments, deadline=max(started + SECONDS - time.monotonic(), 0))
        except (RuntimeError, TimeoutError) as error:
            result = {"error": str(error)}
        report["utilisation"][name] = result
        print(f"{name}: {json.dumps(result)}", flush=True)
    large = [run for name, run in report["utilisation"].items() if "flow_large" in name and "mfu" in run]
    if large and "H100" in large[0]["device"]:
        best = max(run["mfu"]["median"] for run in large)
        report["goal"] = {"flow_large_mfu": H100_GOAL, "measured": best, "met": best >= H100_GOAL}
    report["problems"] = problems_in(report)
    report["passed"] = not report["problems"]
    write()
    return report


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("exp/gpu-check.json"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses in small")
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To rehearse without one: python -m tests.gpu_check --device cpu")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=args.out.parent) as scratch:
        report = check(args.device, args.out, Path(scratch).resolve())
    print(f"Wrote {args.out} after {report['seconds']:.0f} s.")
    if report["problems"]:
        sys.exit(f"Not passed: {', '.join(report['problems'])}")


if __name__ == "__main__":
    main()
