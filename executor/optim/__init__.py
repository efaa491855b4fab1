"""Optimizers and schedules: building them, the update, the loss scale and averaged weights."""
