"""Gradients over micro-batches, and guarded optimiser steps."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..agents.policy import Policy, Readable
from ..agents.trace import Trace
from ..envs.errors import RunError
from .config import LearnerConfig

MAX_SKIPPED_IN_A_ROW = 3
logger = logging.getLogger(__name__)

# Takes a micro-batch's indices, and its tokens' log-probabilities. Returns a loss for each token.
TokenLoss = Callable[[list[int], Tensor], Tensor]


class Learner:
    def __init__(self, policy: Policy, config: LearnerConfig, lr: float = 0.0, head: nn.Module | None = None) -> None:
        assert config.micro_batch_tokens
        self.policy = policy
        self.budget = config.micro_batch_tokens
        self._max_grad_norm = config.max_grad_norm
        self._skipped_in_a_row = 0
        for layer in (policy.model.get_input_embeddings(), policy.model.get_output_embeddings()):
            layer.requires_grad_(config.train_embeddings)
        self._parameters = [parameter for parameter in policy.model.parameters() if parameter.requires_grad]
        self._parameters += head.parameters() if head else []
        self.optimizer = torch.optim.AdamW(self._parameters, lr, betas=(0.9, 0.99), weight_decay=0.0, fused=True)

    def set_lr(self, lr: float) -> None:
        self.optimizer.param_groups[0]["lr"] = lr

    def backward(self, traces: Sequence[Trace], token_loss: TokenLoss, temperature: float = 1.0) -> float:
        """Set the gradients to those of the mean loss over all trained tokens, however they are batched."""
        token_count = sum(len(trace.trained) for trace in traces)

        def batch_loss(batch: list[int]) -> Tensor:
            logprobs = self.policy.logprobs([traces[index] for index in batch], temperature)
            return token_loss(batch, logprobs).sum() / token_count

        return self.accumulate(traces, batch_loss)

    def accumulate(self, items: Sequence[Readable], batch_loss: Callable[[list[int]], Tensor]) -> float:
        """Set the gradients to those of the micro-batches' summed losses."""
        self.optimizer.zero_grad()
        total = 0.0
        for batch in self.policy.pack(items, self.budget):
            loss = batch_loss(batch)
            loss.backward()
            total += loss.item()
        return total

    def step(self) -> dict[str, float]:
        """Apply the gradients, unless they are not finite."""
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm).item()
        if math.isfinite(norm):
            self.optimizer.step()
        self.optimizer.zero_grad()
        self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise RunError(f"The gradient was not finite {MAX_SKIPPED_IN_A_ROW} times in a row. Try a lower rate.")
        if self._skipped_in_a_row:
            logger.warning("The gradient is not finite, so this update is skipped.")
            return {"skipped_updates": 1.0}
        return {"skipped_updates": 0.0, "grad_norm": norm}

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "skipped_in_a_row": self._skipped_in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self._skipped_in_a_row = state["skipped_in_a_row"]
