"""Losses per token, from log-probabilities and values."""

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0


def clipped_surrogate(logprobs: Tensor, old: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """PPO's pessimistic loss, and where the clip is active."""
    ratio = (logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
    return torch.maximum(plain, clipped), clipped > plain


def importance_weights(learner: Tensor, sampler: Tensor, cap: float) -> Tensor:
    """How much likelier the learner finds each token than the sampler that drew it did, up to `cap`."""
    return (learner - sampler).exp().clamp(max=cap)


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """GRPO's estimate of the divergence from the reference, which is never negative."""
    log_ratio = (reference - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def clipped_value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error. Moving further than `clip` from the old value earns nothing."""
    near = old + (values - old).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (near - returns).square()) / 2
