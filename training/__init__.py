"""The training loop, with its estimator, losses, warm-up and checkpoints."""
