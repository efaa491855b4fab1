"""This module names the metrics on speech. Importing it does not import torch."""

#: The `monitor_mode` of each metric. Of those that the user asks for, the first one here ranks a fine-tune.
SPEECH_METRICS = {
    "wer": "min",
    "cer": "min",
    "seed_wer": "min",
    "similarity": "max",
    "mos": "max",
    "mcd": "min",
    "runaway": "min",
}
#: These need the recogniser.
ERROR_RATES = frozenset({"wer", "cer", "seed_wer"})
ASR_MODEL = "openai/whisper-small"


def base_metric(name: str) -> str:
    """Return `wer` for `wer`, and also for `me/wer`, which is that metric on one --cv_data."""
    return name.rpartition("/")[2]
