"""The checks at start-up that find which fast paths give a model's exact results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...envs import InputError
from ..forest import attention
from ..forest.attention import Branch, Layer, Plan, TreePlan
from ..forest.flex import LayerShape
from ..forest.micro_batches import Trunk
from ..forest.prefix_forest import Forest
from ..forest.scoring import Scoring
from .passes import Passes
from .recurrent import StateCache

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "mlp", "moe"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
# The sequences branch, which exposes any layer that mixes adjacent tokens of a flattened tree.
_SEQUENCES = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 12, 13, 14, 15], [16, 6, 7, 8, 9, 10, 11]]
_SHARED = 3  # The length of the first two sequences' common prefix.
_WINDOW = 3
_ROUNDING_MARGIN = 10


@dataclass(frozen=True)
class Findings:
    """Which paths are exact for a model.

    Attributes:
        rows_reason: Why the model must be trained on padded sequences, or None if it can use the prefix forest.
        forks_state: Whether it is a hybrid whose recurrent state can be forked and continued.
        shapes: Its kinds of attention layers, if it can use the prefix forest.
    """

    rows_reason: str | None
    forks_state: bool = False
    shapes: frozenset[LayerShape] = frozenset()


@torch.no_grad()
def examine(passes: Passes, logits: Callable[[Tensor], Tensor], *, forest: bool) -> Findings:
    """Probe the model, and switch it to tree attention if `forest` is set and that gives exact results.

    Raises:
        InputError: `logits` does not reproduce the model's logits from its last hidden states.
    """
    model, config = passes.model, passes.model.config.get_text_config()
    sequences = [[token * 11 % config.vocab_size for token in sequence] for sequence in _SEQUENCES]
    if getattr(config, "attn_logit_softcapping", None):  # Some versions of transformers' SDPA silently ignore it.
        model.set_attn_implementation("eager")
    with _full_precision():
        expected = model(input_ids=passes.tensor(sequences), use_cache=False).logits.flatten(0, 1)
        if not _agree(logits(passes.rows(sequences)[0]), expected):
            raise InputError(f"toolgym cannot reproduce {type(model).__name__}'s logits from its hidden states.")
        findings = _find_paths(passes, sequences) if forest else Findings("the prefix forest is switched off")
    if not findings.rows_reason:
        model.set_attn_implementation(attention.NAME)
    return findings


def _find_paths(passes: Passes, sequences: list[list[int]]) -> Findings:
    model, config = passes.model, passes.model.config.get_text_config()
    window, chunk = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    only_kind = "sliding_attention" if window else "chunked_attention" if chunk else "full_attention"
    kinds = set(getattr(config, "layer_types", None) or [only_kind])
    other_kinds = kinds - _ATTENTION_LAYERS
    has_other_kinds = f"it has {', '.join(sorted(other_kinds))} layers"
    # Short sequences would not reveal chunked or sparse attention, so those are ruled out by the config.
    if other_kinds - _RECURRENT_LAYERS:
        return Findings(has_other_kinds)
    if not other_kinds and not model.is_backend_compatible():
        return Findings("its attention cannot be replaced")

    shapes: set[LayerShape] = set()

    def problem() -> str | None:
        expected = passes.rows(sequences)[0]
        try:
            with _tree_attention(model):
                found = _read_forks(passes, sequences) if other_kinds else _read_forest(passes, sequences, shapes)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, AttributeError, ValueError, LookupError) as error:
            return str(error) or "its layers fail on the prefix forest"
        # Some models, such as Pythia, magnify rounding errors several hundred times.
        slack = _ROUNDING_MARGIN * float((_read_with_rounding_errors(passes, sequences) - expected).abs().max())
        is_exact = _agree(found, expected[: len(found)], slack, loosely=bool(other_kinds) and not found.is_cpu)
        return None if is_exact else "its layers give different results on the prefix forest"

    reason = problem()
    if not reason and window and any("sliding" in kind for kind in kinds):
        # A real window has thousands of tokens, so the probe narrows it to less than its sequences.
        unwindowed = passes.rows(sequences)[0]
        with _narrowed_window(model, window):
            is_narrowed = window <= _WINDOW or not _agree(passes.rows(sequences)[0], unwindowed)
            reason = problem() if is_narrowed else "its sliding window cannot be checked"
    if other_kinds:
        return Findings(has_other_kinds, forks_state=reason is None)
    return Findings(reason, shapes=frozenset(shapes))


def _read_with_rounding_errors(passes: Passes, sequences: list[list[int]]) -> Tensor:
    """Return the padded sequences' hidden states, after changing the last four bits of their embeddings."""

    def perturb(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
        signs = torch.arange(embeddings.numel(), device=embeddings.device).cos().sign().view_as(embeddings)
        return embeddings * (1 + 16 * torch.finfo(embeddings.dtype).eps * signs)

    with passes.model.get_input_embeddings().register_forward_hook(perturb):
        return passes.rows(sequences)[0]


def _read_forest(passes: Passes, sequences: list[list[int]], shapes: set[LayerShape]) -> Tensor:
    """Return the sequences' hidden states from their forest, and add to the layers' `shapes`.

    The first branch is read as a trunk, which checks the storing of keys too.
    """
    forest, device = Forest(sequences), passes.model.device
    first, *others = forest.branches
    trunk, hidden = Trunk(first.new, None), []
    for part, branches, store in [
        (slice(first.new), [first], trunk.keep),
        (slice(first.new, None), others, trunk.precede),
    ]:
        plan = _ShapeRecorder(TreePlan(branches, len(forest.tokens), device, store), shapes)
        hidden.append(passes.tree(forest.tokens[part], forest.positions[part], plan))
    return torch.cat(hidden)[passes.tensor(np.concatenate(forest.paths))]


def _read_forks(passes: Passes, sequences: list[list[int]]) -> Tensor:
    """Return the first two sequences' hidden states, from a state that is forked after their common prefix."""
    pair, cache, trunk = sequences[:2], StateCache(passes.model), Trunk(_SHARED, None)
    length, device = len(pair[0]), passes.model.device
    stem = [Branch(np.arange(_SHARED), _SHARED)]
    shared = passes.branches([pair[0][:_SHARED]], stem, TreePlan(stem, _SHARED, device, trunk.keep), cache)
    cache.load(cache.states() * 2)
    forks = [Branch(np.r_[:_SHARED, start : start + length - _SHARED], length - _SHARED) for start in (_SHARED, length)]
    plan = TreePlan(forks, 2 * length, device, trunk.precede)
    rest = passes.branches([sequence[_SHARED:] for sequence in pair], forks, plan, cache)
    return torch.cat([shared.expand(2, -1, -1), rest], dim=1).flatten(0, 1)


@dataclass
class _ShapeRecorder:
    """A `Plan` that adds each layer's shape to `shapes`, and leaves the work to `plan`."""

    plan: Plan
    shapes: set[LayerShape]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        sizes = query.shape[1], key.shape[1], key.shape[2], value.shape[2]
        self.shapes.add(LayerShape(*sizes, bool(scoring.window), scoring.softcap, scoring.sinks is not None))
        return self.plan.attend(layer, query, key, value, scoring)


@contextmanager
def _tree_attention(model: Any) -> Iterator[None]:
    original = model.config._attn_implementation
    model.set_attn_implementation(attention.NAME)
    try:
        yield
    finally:
        model.set_attn_implementation(original)


@contextmanager
def _narrowed_window(model: Any, window: int) -> Iterator[None]:
    """Narrow the window in the config, from which transformers builds its masks, and in the layers that copied it."""
    copies = (module for module in model.modules() if getattr(module, "sliding_window", None) == window)
    holders = [model.config.get_text_config(), *copies]
    try:
        for holder in holders:
            holder.sliding_window = min(window, _WINDOW)
        yield
    finally:
        for holder in holders:
            holder.sliding_window = window


@contextmanager
def _full_precision() -> Iterator[None]:
    """Switch off TF32 and its like, whose rounding would look like a wrong result. NVIDIA's containers switch it on."""
    libraries: Any = torch.backends
    backends = [libraries.cuda.matmul, libraries.cudnn.conv, libraries.mkldnn.matmul, libraries.mkldnn.conv]
    precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    # torch has an older setting too, which it refuses to read while that conflicts with the newer ones.
    matmul_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision


def _agree(found: Tensor, expected: Tensor, slack: float = 0.0, *, loosely: bool = False) -> bool:
    """Compare two results. Compare `loosely` those of recurrent layers' GPU kernels, which always use TF32."""
    return bool((found - expected).abs().max() <= slack + (3e-3 if loosely else 1e-4) * expected.abs().max())
