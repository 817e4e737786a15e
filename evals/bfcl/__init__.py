"""BFCL's result files: grading them, and writing an evaluation as some."""
