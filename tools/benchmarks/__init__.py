"""The parts of tools/benchmark.py. Each compares Lockstep with a peer, in turns, within one run."""

PARTS = ("loop", "epochs", "flow_base", "campplus", "cv", "save", "gpu")
