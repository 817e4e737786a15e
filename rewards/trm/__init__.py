"""The tool-call reward model and its labellers. Only `model` needs torch."""

from .labels import Label, label_by_rules
from .scores import CallScorer, annotate, mean_score, step_scores, term

__all__ = ["CallScorer", "Label", "annotate", "label_by_rules", "mean_score", "step_scores", "term"]
