"""The work of `lockstep finetune`, which runs the other commands."""
