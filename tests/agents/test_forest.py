import copy
import logging
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import DEVICES, WIDTH, branching_traces, stock_logprobs, tiny_model
from torch.utils.flop_counter import FlopCounterMode

from toolgym import Sample
from toolgym.agents.distributed.ranks import ALONE, Ranks
from toolgym.agents.forest import flex, scoring
from toolgym.agents.forest.attention import TreePlan
from toolgym.agents.forest.flex import FlexPlan, LayerShape, flex_works
from toolgym.agents.forest.micro_batches import plan_stages
from toolgym.agents.forest.prefix_forest import Forest, pack_forests
from toolgym.agents.forest.scoring import Scoring, masked_attention
from toolgym.agents.model import policy as policy_module
from toolgym.agents.model import probe
from toolgym.agents.model.policy import Policy
from toolgym.agents.types import Trace
from toolgym.envs import InputError
from toolgym.training import update as policy_update
from toolgym.training.config import AlgoConfig, LearnerConfig
from toolgym.training.learner import Learner, make_trainable

ON_FOREST = {"llama": {}, "qwen2": {}, "qwen3": {}, "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5}}
WINDOWED = {
    "mistral": {"sliding_window": 16},
    "qwen2": {"use_sliding_window": True, "sliding_window": 130, "max_window_layers": 1},
    "gemma2": {"sliding_window": 16, "final_logit_softcapping": 2.0, "attn_implementation": "eager"},
}
ON_PADDED = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "bloom": {},
}
CASES = [(*case, True) for case in (*ON_FOREST.items(), *WINDOWED.items())] + [
    (*case, False) for case in ON_PADDED.items()
]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=12), st.integers(6, 20))
def test_a_forest_holds_each_prefix_once_and_packs_within_its_budget(sequences, budget):
    forest = Forest(sequences)
    assert len(forest.tokens) == len({tuple(s[: n + 1]) for s in sequences for n in range(len(s))})
    for sequence, path in zip(sequences, forest.paths, strict=True):
        assert [(forest.positions[slot], forest.tokens[slot]) for slot in path] == list(enumerate(sequence))
    batches = pack_forests(sequences, budget)
    assert sorted(index for batch in batches for index in batch) == list(range(len(sequences)))
    assert all(len(Forest([sequences[index] for index in batch]).tokens) <= budget for batch in batches)


def test_a_batch_ends_where_no_prefix_is_computed_twice():
    sequences = [[task] * 200 + [reply] * 50 for task in (1, 2) for reply in (3, 4, 5)]
    # A fourth sequence would fit in the first batch, but the second would then repeat its task's 200 tokens.
    assert pack_forests(sequences, 600) == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(("threads", "key_heads", "rows"), [(2, 3, 384), (2, 1, 131), (16, 3, 385), (8, 2, 200)])
def test_attention_that_is_split_among_threads_has_the_same_gradients(threads, key_heads, rows, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    rng = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, key_heads, length, 8, generator=rng, requires_grad=True) for length in (rows, 90, 90)]
    bias = torch.where(torch.rand(rows, 90, generator=rng) < 0.5, 0.0, -torch.inf)
    found = masked_attention(*inputs, bias, Scoring(0.3))
    expected = (0.3 * inputs[0] @ inputs[1].mT + bias).softmax(-1) @ inputs[2]
    weights = torch.randn(found.shape, generator=rng)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, weights), torch.autograd.grad(expected, inputs, weights)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("budget", [1, 250, 10_000])
@pytest.mark.parametrize(("kind", "options", "on_forest"), CASES)
def test_loss_and_gradients_equal_those_on_padded_sequences_with_clipping_active(
    kind, options, on_forest, budget, device, monkeypatch
):
    monkeypatch.setattr(policy_module, "LOGITS_PER_CHUNK", 16 * WIDTH)
    config = AlgoConfig(kl=0.1, temperature=0.7)
    stock = tiny_model(kind, **options).eval().to(device)
    traces = branching_traces(random.Random(0), prompt=140 if on_forest else 20)
    examples, losses = [], []
    for index, trace in enumerate(traces):
        logprobs = stock_logprobs(stock, trace, 0.7)
        # Episodes that share tokens get opposite advantages, and ratios on both sides of the clip range.
        old, reference = (logprobs.detach() + 0.5 * torch.randn_like(logprobs) for _ in range(2))
        advantage = (-1.0) ** index
        trace.logprobs = old.tolist()
        examples.append(Sample(trace, [advantage] * len(trace.trained), reference.tolist()))
        ratio, gap = (logprobs - old).exp(), reference - logprobs
        losses.append(-torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + 0.1 * (gap.exp() - gap - 1))
    expected = torch.cat(losses).mean()
    expected.backward()

    policy = Policy(tiny_model(kind, **options).to(device))
    assert (policy.rows_reason is None) == on_forest
    metrics = policy_update.backward(
        Learner(policy, LearnerConfig(budget, train_embeddings=True), 0.0), examples, config
    )
    assert 0.2 < metrics["clipped"] < 0.6
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    for ours, theirs in zip(policy.model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=0)
    assert max(parameter.grad.abs().max() for parameter in stock.parameters()) > 1e-2


def test_a_layer_that_mixes_adjacent_tokens_is_detected_even_if_the_config_hides_it():
    model = tiny_model()

    def add_previous(module, inputs, output):
        return output + torch.nn.functional.pad(output, (0, 0, 1, -1))

    model.model.layers[0].mlp.register_forward_hook(add_previous)
    assert "different results" in Policy(model).rows_reason


def test_a_model_that_magnifies_rounding_errors_still_shares_prefixes(monkeypatch):
    """Pythia's attention scores have a large common part, so that rounding changes their differences."""
    model = tiny_model("gpt_neox", num_hidden_layers=3)
    for layer in model.base_model.layers:
        layer.attention.query_key_value.bias.data.view(4, 3, 8)[:, :2, -1] = 200
    assert Policy(copy.deepcopy(model)).rows_reason is None
    monkeypatch.setattr(probe, "_ROUNDING_MARGIN", 0)
    assert "different results" in Policy(model).rows_reason


def test_a_model_whose_logits_we_cannot_reproduce_is_refused():
    model = tiny_model()
    model.register_forward_hook(lambda module, inputs, output: type(output)(logits=output.logits * 2))
    with pytest.raises(InputError, match="cannot reproduce"):
        Policy(model)


def test_logits_are_computed_only_for_trained_tokens_so_observations_cannot_leak_in():
    policy, traces = Policy(tiny_model()), branching_traces(random.Random(0))
    expected = policy.logprobs(traces)
    forest = Forest([trace.context for trace in traces])
    wanted = {path[p - 1] for trace, path in zip(traces, forest.paths, strict=True) for p in trace.trained}
    unwanted = torch.tensor([slot not in wanted for slot in range(len(forest.tokens))])
    policy.model.model.norm.register_forward_hook(lambda _, __, out: out.masked_fill(unwanted[:, None], torch.nan))
    torch.testing.assert_close(policy.logprobs(traces), expected, atol=0, rtol=0)


def test_work_and_memory_grow_linearly_with_the_episodes_even_in_one_batch():
    policy = Policy(tiny_model())

    def cost(groups):
        traces, saved = branching_traces(random.Random(0), groups), []
        keep = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t)
        with FlopCounterMode(display=False) as counter, keep:
            policy.logprobs(traces)
        forest = Forest([trace.context for trace in traces])
        pairs = sum(v.numel() for v in TreePlan(forest.branches, len(forest.tokens), policy.device).blocks().visible)
        return torch.tensor([counter.get_total_flops(), sum(saved), pairs]) / len(forest.tokens)

    assert (cost(200) / cost(20)).max() < 1.2


def long_prompts():
    """Two families of traces. All share a long system prompt, and each family then has different long tool schemas."""
    traces = []
    for family in range(2):
        family_traces = branching_traces(random.Random(family), groups=4, prompt=150)
        traces += [
            Trace([7] * 200 + t.ids, [(a + 200, b + 200) for a, b in t.spans], t.logprobs) for t in family_traces
        ]
    return traces


@pytest.mark.parametrize("recompute", [False, True])
def test_prompts_longer_than_the_budget_are_computed_once_and_give_the_same_gradients(recompute):
    def gradients(budget):
        config, pass_lengths = LearnerConfig(budget, train_embeddings=True, gradient_checkpointing=recompute), []
        policy = make_trainable(Policy(tiny_model()), config, ALONE, 0)
        policy.model.model.embed_tokens.register_forward_hook(lambda _, __, out: pass_lengths.append(out.shape[1]))
        Learner(policy, config).backward(long_prompts(), lambda _, logprobs: -logprobs)
        return [parameter.grad for parameter in policy.model.parameters()], pass_lengths

    (expected, [unique]), (found, passes) = gradients(10_000), gradients(160)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert len(passes) > 5 and sum(passes) < 1.1 * unique


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=9), st.integers(0, 8)), max_size=14),
    st.integers(1, 16),
    st.integers(1, 3),
)
def test_each_sequence_is_in_exactly_one_stage_and_starts_with_its_trunk(drawn, budget, count):
    sequences, max_trunk_lengths = [ids for ids, _ in drawn], [min(limit, len(ids) - 1) for ids, limit in drawn]

    def walk(stage):
        for index in (index for batch in stage.batches for index in batch):
            assert sequences[index][: max_trunk_lengths[index]][: len(stage.trunk)] == stage.trunk
            yield index
        for inner in stage.inner:
            assert inner.trunk[: len(stage.trunk)] == stage.trunk != inner.trunk
            yield from walk(inner)

    found = [
        i for rank in range(count) for i in walk(plan_stages(sequences, max_trunk_lengths, budget, Ranks(rank, count)))
    ]
    assert sorted(found) == list(range(len(sequences)))


@pytest.mark.parametrize("window", [None, 1, 100, 300])
@pytest.mark.parametrize("skipped", [0, 130, 200])
def test_flex_blocks_cover_exactly_the_ancestors_in_the_window_and_skip_the_rest(skipped, window):
    forest = Forest([trace.context for trace in long_prompts()])
    expected = torch.zeros(len(forest.tokens), len(forest.tokens), dtype=torch.bool)
    for path in map(torch.from_numpy, forest.paths):
        expected[path[:, None], path] = torch.ones(len(path), len(path)).tril().triu(1 - (window or len(path))).bool()
    mask = FlexPlan(forest, skipped, torch.device("cpu")).mask(window)
    queries, keys = mask.seq_lengths

    def spread(counts, indices):
        blocks = torch.zeros(indices.shape[-2:], dtype=torch.bool)
        for row, count, key_blocks in zip(blocks, counts[0, 0], indices[0, 0], strict=True):
            row[key_blocks[:count]] = True
        return blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)

    partly, wholly = spread(mask.kv_num_blocks, mask.kv_indices), spread(mask.full_kv_num_blocks, mask.full_kv_indices)
    seen = wholly | (partly & mask.mask_mod(0, 0, torch.arange(queries)[:, None], torch.arange(keys)))
    assert torch.equal(seen[: len(expected) - skipped, : len(expected)], expected[skipped:])
    assert seen.any(1).all() and not (partly | wholly)[-1, 256]
    assert (partly | wholly)[400 - skipped, 0] == (window in (None, 300)) and (window or wholly.any())


def test_a_window_bounds_the_keys_that_a_block_reads():
    forest = Forest([[1] * 2000 + [branch] * 300 for branch in range(4)])
    plan = TreePlan(forest.branches, len(forest.tokens), torch.device("cpu"))
    assert max(visible.shape[1] for visible in plan.blocks(100).visible) < 100 + 128 + 256


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("softcap", "sinks"), [(1.0, None), (None, torch.tensor([-1.0, 0.0, 2.0, 5.0]))])
def test_flex_attention_and_chunked_scores_agree_on_windows_softcaps_and_sinks(softcap, sinks, monkeypatch):
    """Compiled for a CPU, FlexAttention cannot return the softmax's total, which sinks need."""
    monkeypatch.setattr(flex, "_kernel", lambda: flex.flex_attention)
    monkeypatch.setattr(scoring, "SCORES_PER_CHUNK", 10_000)
    forest, cpu = Forest([[0] * 200 + [branch] * 100 for branch in (1, 2)]), torch.device("cpu")
    inputs = [torch.randn(400, *size, generator=torch.manual_seed(sum(size))) for size in [(4, 16), (2, 16), (2, 32)]]
    plans = FlexPlan(forest, 0, cpu), TreePlan(forest.branches, 400, cpu)
    torch.testing.assert_close(*(plan.attend(0, *inputs, scoring.Scoring(0.3, 150, softcap, sinks)) for plan in plans))


@pytest.mark.parametrize("device", DEVICES)
def test_flex_attention_matches_blockwise_attention(device):
    """On a CPU, torch has only FlexAttention's forward kernel, so gradients are compared only on a GPU."""
    traces, found = long_prompts(), []
    options = {"layer_types": ["sliding_attention"] * 2, "attn_logit_softcapping": 0.1}
    for uses_flex in (False, True):
        policy = Policy(tiny_model("gemma2", head_dim=16, sliding_window=150, **options).to(device))
        policy.uses_flex = uses_flex
        found.append([policy.apply(lambda batch, p=policy: [p.logprobs(batch).sum()] * len(batch), traces, 400)])
        if device == "cuda":
            Learner(policy, LearnerConfig(400, True)).backward(traces, lambda _, logprobs: -logprobs)
            found[-1] += [parameter.grad for parameter in policy.model.parameters()]
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_the_flex_attention_check_in_bf16_passes_on_a_gpu_and_warns_on_a_cpu(device, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("toolgym"), "propagate", True)
    assert flex_works(torch.device(device), torch.bfloat16, LayerShape(14, 2, 64, 64)) == (device == "cuda")
    assert ("does not work here" in caplog.text) == (device == "cpu")


@pytest.mark.parametrize("forest", [True, False])
@pytest.mark.parametrize("budget", [1, 250, 10_000])
def test_each_sequence_of_an_episode_is_read_in_its_own_context(budget, forest):
    stock, traces, expected = tiny_model().eval(), [], []
    for trace in branching_traces(random.Random(0), prompt=140):
        # The later context drops the first reply, as a template drops reasoning.
        (start, end), reply = trace.spans[0], [7, 8, 9]
        later = Trace([*trace.ids[:start], 5, *trace.ids[end:], 6])
        traces.append(joined := Trace(list(trace.ids), list(trace.spans)))
        joined.set_context(list(later.ids))
        for each in (later, joined):
            each.add_reply(reply)
        assert joined.restarts == [len(trace.ids)] and joined.last_sequence == later.ids
        expected.append(torch.cat([stock_logprobs(stock, trace, 1), stock_logprobs(stock, later, 1)]).tolist())
    found = Policy(stock, forest=forest).trace_logprobs(traces, budget)
    assert all(row == pytest.approx(wanted, abs=1e-4) for row, wanted in zip(found, expected, strict=True))
