"""Evaluation, and what training shares with it: options, metrics and the run folder."""
