"""The names of the measures on speech. Importing this does not import torch."""

#: Each with its `monitor_mode`. The first one that is asked for ranks a fine-tune.
MEASURES = {"wer": "min", "cer": "min", "similarity": "max", "mos": "max", "mcd": "min", "runaway": "min"}
ASR_MODEL = "openai/whisper-small"


def measure_of(figure: str) -> str:
    """`wer` of `wer`, and of `me/wer`, which is that figure on one --cv_data."""
    return figure.rpartition("/")[2]
