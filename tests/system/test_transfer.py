"""The transfer experiment: its training rows, its statistics, and the whole command."""

import json
import random
import sys
from itertools import groupby
from pathlib import Path
from statistics import fmean

import pytest

import toolgym
from toolgym.envs import Call, Task, Turn, play, play_reference
from toolgym.envs.toolcall import ToolCallEnv

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import transfer
from transfer_parts import figures, listed_values, prepare, sources, training
from transfer_parts.envs import PreparedCalls
from transfer_parts.examples import Example
from transfer_parts.listed_values import listing, with_listed_values
from transfer_parts.lookalikes import Lookalikes
from transfer_parts.own_calls import with_own_calls
from transfer_parts.quality import fault
from transfer_parts.tool_lists import ToolLists


def tool(name, description, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {"name": name, "description": description, "parameters": {"properties": properties, "required": []}}


def example(text, function, **arguments):
    return Example("seal_tools", text, (Call(function["name"], arguments),), (function,))


TIDE = tool("sea.get_tide_height", "Look up the height of the tide in a harbour", harbour="string")
OVEN = tool("preheatOven", "Warm the oven before baking", degrees="integer", tray="string")


@pytest.mark.parametrize(
    ("text", "function", "expected"),
    [
        ("How high is the water at Dover tonight?", OVEN, "request"),
        ("Please, HOW high is the water at Dover tonight", OVEN, "request"),
        ("Renew my fishing licence.", OVEN, "request"),
        ("Warm it up.", tool("fetchTideHeights", "Unrelated words"), "tool"),
        ("Warm it up.", tool("x7Qz", "Looks up tide heights for harbours"), "tool"),
        ("Warm it up.", OVEN, None),
    ],
)
def test_the_filter_knows_a_test_task_by_its_request_or_its_tool(text, function, expected):
    request = "How high is the water at Dover tonight? My brother sails a wooden ketch there. Renew my fishing licence."
    lookalikes = Lookalikes([Task("t", (Turn(request),), {"functions": [TIDE]})])
    assert lookalikes.resemblance(example(text, function)) == expected


@pytest.mark.parametrize(
    ("text", "arguments", "expected"),
    [
        ("Heat the top tray to 180.", {"degrees": 180, "tray": "top"}, None),
        ("Heat it to 180.", {"degrees": "180"}, "breaks_schema"),
        ("Heat it to 1800.", {"degrees": 180}, "unsupported_argument"),
        ("Heat it to 180 and stop.", {"degrees": 180, "tray": "top"}, "unsupported_argument"),
        ("Heat it to 180, then to 200.", {"degrees": 180}, "unused_detail"),
        ("Heat the tray 'top' to 180.", {"degrees": 180}, "unused_detail"),
    ],
)
def test_a_noisy_reference_is_left_out(text, arguments, expected):
    assert fault(example(text, OVEN, **arguments)) == expected


def test_a_request_is_never_declined_beside_a_synonym_of_its_tool():
    pool = [
        example("What does aspirin cost?", tool("get_drug_price", "Tell the price of a drug")),
        example("How much is ibuprofen?", tool("medicinePrice", "What a pharmacy charges")),
        example("Look up the tide at Dover.", TIDE),
    ]
    rows = [row for seed in range(40) for rows in ToolLists(pool, random.Random(seed)) for row in rows]
    declined = {(row.text, name) for row in rows if not row.calls for name in row.tool_names}
    assert ("What does aspirin cost?", TIDE["name"]) in declined
    assert all(("Dover" in text) != (name == TIDE["name"]) for text, name in declined)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("[preheatOven(degrees=356)]", {"degrees": 356}),
        ("[preheatOven(degrees='hot')]", {"degrees": 180}),
        ("[preheatOven(degrees=356), preheatOven(degrees=1)]", {"degrees": 180}),
        ("I cannot.", {"degrees": 180}),
    ],
)
def test_the_warm_up_keeps_the_models_arguments_if_it_chose_the_right_tools(reply, expected):
    oven = OVEN | {"parameters": {"properties": {"degrees": {"type": "integer"}, "tray": {"default": "top"}}}}
    row = example("Heat it to 180.", oven, degrees=180)
    episode = play(ToolCallEnv([row.as_row("t")], call_format="python"), "t", [reply])
    assert with_own_calls(row, episode, "python").calls == (Call("preheatOven", expected),)


@pytest.mark.parametrize(("tray", "degrees", "passes"), [("TOP", 180, True), ("top", 18, False), ("low", 180, False)])
def test_a_training_row_ignores_letter_case_and_nothing_else(tray, degrees, passes, tmp_path):
    (tmp_path / "rows").mkdir()
    file = training.write_rows(tmp_path, "rl", [example("Heat the top tray to 180.", OVEN, degrees=180, tray="Top")])
    env = PreparedCalls(train=file, validation=file, call_format="python")
    assert play(env, "rl-0", [f"[preheatOven(degrees={degrees}, tray={tray!r})]"]).success == passes


def test_a_reference_with_two_spellings_of_a_value_passes(tmp_path):
    (tmp_path / "rows").mkdir()
    row = listing(example("Heat the tray Top.", OVEN, tray="Top"), {"tray": ["Top", "top"]})
    file = training.write_rows(tmp_path, "rl", [row])
    assert play_reference(PreparedCalls(train=file, validation=file, call_format="python"), "rl-0").success


def test_listed_values_each_get_a_call():
    row = example("Heat the tray 'Top' to 180, not 1800.", OVEN, degrees=180, tray="Top")
    one = listing(row, {"degrees": [180, 90, 20]})
    assert one.text == "Heat the tray 'Top' to 180, 90 and 20, not 1800."
    assert [call.keywords for call in one.calls] == [{"degrees": n, "tray": "Top"} for n in (180, 90, 20)]
    two = listing(row, {"tray": ["Top", "Low"], "degrees": [180, 90]})
    assert two.text == "Heat the tray 'Top' and 'Low' to 180 and 90, not 1800, respectively."
    assert [call.keywords for call in two.calls] == [{"degrees": 180, "tray": "Top"}, {"degrees": 90, "tray": "Low"}]


def test_only_a_value_that_is_stated_once_is_listed():
    clear = [example(f"Heat it to {n}.", OVEN, degrees=n) for n in range(100, 140)]
    twice = [example(f"Heat it to {n}, yes {n}.", OVEN, degrees=n) for n in range(200, 240)]
    varied = with_listed_values(clear + twice, random.Random(0))
    assert varied[40:] == twice and {len(row.calls) for row in varied[:40]} == {1, 2, 3, 4}


def test_categories_count_the_same_and_tasks_are_paired():
    before = {"small": {str(n): n < 5 for n in range(10)}, "large": {str(n): n < 500 for n in range(1000)}}
    assert figures.change(before, before) == {"difference": 0, "interval": [0, 0]}
    after = before | {"large": {str(n): n < 700 for n in range(1000)}}
    margin = 1.96 * (0.2 * 0.8 / 1000) ** 0.5 / 2
    change = figures.change(before, after)
    assert change["difference"] == pytest.approx(0.1)
    assert change["interval"] == pytest.approx([0.1 - margin, 0.1 + margin], abs=0.001)


@pytest.fixture(scope="module")
def examples(data):
    return sources.read_examples(data)


@pytest.fixture(scope="module")
def lookalikes(data):
    return Lookalikes(transfer.tested_tasks(data))


@pytest.fixture(scope="module")
def parts(examples, lookalikes):
    return prepare.prepare(examples, lookalikes, 0)[0]


def test_no_row_resembles_a_test_task_and_validation_has_other_tools(parts, lookalikes):
    assert not any(lookalikes.resemblance(row) for rows in parts.values() for row in rows)
    names = {part: {name for row in rows for name in row.tool_names} for part, rows in parts.items()}
    assert not names["validation"] & (names["warmup"] | names["rl"])


def test_neither_the_number_of_tools_nor_the_wording_tells_whether_to_decline(parts):
    rows = parts["warmup"] + parts["rl"]
    for cue in (
        lambda r: len(r.tools),
        lambda r: "?" in r.text,
        lambda r: len(r.text) > 120,
        lambda r: "Also" in r.text,
    ):
        for value in set(map(cue, rows)):
            assert 0.14 < fmean(not row.calls for row in rows if cue(row) == value) < 0.34


def test_a_declined_request_is_not_offered_its_tool(examples, lookalikes, monkeypatch):
    monkeypatch.setattr(listed_values, "SHARE", 0)  # A varied request could not be traced to its example.
    parts = prepare.prepare(examples, lookalikes, 0)[0]
    for row in (row for rows in parts.values() for row in rows if not row.calls):
        needed = [each.tool_names for each in examples if each.text in row.text and not fault(each)]
        assert needed and not row.tool_names & set().union(*needed)


def test_rows_that_share_their_tools_share_a_batch_and_their_references_pass(parts):
    rows, size = parts["warmup"], prepare.BATCH_SIZE
    lists = sum(len(list(groupby(row.tools for row in rows[n : n + size]))) for n in range(0, len(rows), size))
    assert lists < len(rows) / 2
    env = ToolCallEnv([row.as_row(str(n)) for n, row in enumerate(rows[:200])], call_format="hermes")
    assert all(play_reference(env, task_id).success for task_id in env.tasks.ids)


def test_the_seed_decides_the_rows(examples, lookalikes, monkeypatch):
    monkeypatch.setattr(prepare, "BATCHES", {"warmup": 3, "rl": 1, "validation": 1})

    def rows(seed):
        return [row.as_row("") for row in prepare.prepare(examples[::3], lookalikes, seed)[0]["warmup"]]

    assert rows(1) == rows(1) != rows(2)


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["transfer.py", "--json", *map(str, arguments)])
    transfer.main()


def test_a_missing_file_is_named_before_anything_runs(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(monkeypatch, "--data", tmp_path, "--out", tmp_path / "out")
    printed = capsys.readouterr()
    assert "seal_tools/tool.jsonl" in printed.err and not printed.out and not (tmp_path / "out").exists()


@pytest.fixture
def terse_model(tmp_path):
    """A tiny random model that soon ends its reply, since a benchmark allows thousands of tokens."""
    from tiny import tiny_model, tiny_tokenizer

    model = tiny_model(max_position_embeddings=32768, num_hidden_layers=1)
    embeddings = model.get_input_embeddings().weight.data
    embeddings[:, 0] += 5
    embeddings[model.config.eos_token_id, 0] += 1.3
    model.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_the_command_resumes_and_prints_one_object(data, examples, terse_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sources, "read_examples", lambda _: examples)
    monkeypatch.setattr(prepare, "BATCHES", {"warmup": 1, "rl": 1, "validation": 1})
    arguments = ["--data", data, "--model", terse_model, "--out", tmp_path / "out", "--seed", 3, "--limit"]
    train, started = toolgym.train, []

    def interrupt(_metrics):
        raise KeyboardInterrupt

    def train_until_interrupted(**options):
        started.append("resume" if "resume" in options else Path(options["out"]).name)
        return train(**options, callbacks=[] if "resume" in options else [interrupt])

    monkeypatch.setattr(toolgym, "train", train_until_interrupted)
    with pytest.raises(SystemExit, match="130"):
        run(monkeypatch, *arguments, 2)
    run(monkeypatch, *arguments, 2)
    results = json.loads(capsys.readouterr().out)
    assert started == ["warmup", "rl", "resume"]
    # A model that never calls passes only the tasks that no tool fits.
    assert results["categories_before"] == dict.fromkeys(transfer.CATEGORIES, 0) | {"irrelevance": 1}
    assert results["before"] == results["after_warmup"] == results["after"] == 0.2 and results["interval"] == [0, 0]
    assert results["api_bank_after"]["tasks"] == results["multi_turn_filesystem_before"]["tasks"] == 2
    assert results["training_seconds"] > 0 and (tmp_path / "out/before/bfcl/summary.json").exists()

    run(monkeypatch, *arguments, 2)
    assert json.loads(capsys.readouterr().out) == results and len(started) == 3
    with pytest.raises(SystemExit, match="2"):
        run(monkeypatch, *arguments, 3)
    assert "choose another --out" in capsys.readouterr().err
