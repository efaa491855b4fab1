"""The parts of tools/benchmark.py. Each compares Lockstep with a peer, in turns, within one run."""
