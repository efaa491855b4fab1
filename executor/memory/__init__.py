"""Fitting a run into a rank's memory before its first step, by means that do not change the run."""
