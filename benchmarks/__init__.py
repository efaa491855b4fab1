"""The parts of `python -m benchmarks`. Most compare Lockstep with a peer, in turns, within one run."""

#: The ratios of each part. The last three parts have no peer, and give figures.
PARTS: dict[str, tuple[str, ...]] = {
    "loop": ("loop_vs_bare_ddp", "loop_vs_accelerate", "loop_vs_lightning"),
    "feed": ("feed_vs_cosyvoice",),
    "job": ("job_vs_cosyvoice",),
    "epochs": ("epochs_vs_cosyvoice_style",),
    "flow_base": ("flow_base_epochs_vs_cosyvoice_style",),
    "campplus": ("campplus_vs_onnxruntime", "campplus_batched_vs_onnxruntime"),
    "cv": ("cv_two_ranks_vs_one",),
    "save": ("save_vs_async_dcp", "save_vs_blocking"),
    "loader": (),
    "traffic": (),
    "gpu": (),
}
NAMES = [*PARTS, *(ratio for ratios in PARTS.values() for ratio in ratios)]
