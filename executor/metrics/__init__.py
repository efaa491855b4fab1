"""What a run reports: means over ranks, loggers, the progress bar, its status and traces."""
