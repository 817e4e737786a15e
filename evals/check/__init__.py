"""`toolgym check`: the review of a new environment."""
