"""A contributor's path: a short file, the commands on it, and packages that plug in."""

import io
import os
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

import flawed
import pytest
from helpers import Steps, steps_task, write_lines
from runs import lines, refused, summary, toolgym

from toolgym.envs import InputError, ToolEnv, play, plugins, tool
from toolgym.envs.errors import install_command
from toolgym.envs.tasks.task_sets import content_of
from toolgym.rewards import PRESETS
from toolgym.rewards.trm import label_by_rules

EXAMPLES = Path(__file__).parents[2] / "examples"
LAMPS = '''\
from toolgym.envs import ToolEnv, tool

class Lamps(ToolEnv):
    task_file = "lamps.jsonl"

    @tool
    def on(self) -> None:
        """Switch one more lamp on."""
        self.state += 1

    @tool
    def off(self) -> None:
        """Switch one off."""
        self.state -= 1

    def goal_met(self, goal):
        return self.state == goal

    def step_reward(self, calls):
        return -0.25 * len(calls)
'''
pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def lamps(tmp_path):
    """Goals as data, and demonstrations of two lengths, so that a warmed model's episodes differ."""
    (tmp_path / "own").mkdir()
    (tmp_path / "own/lamps.py").write_text(LAMPS)
    routes = (["on()"], ["on()", "on()", "off()"])
    turns = ({"user": "Light one.", "goal": n + 1, "demonstration": routes[n % 2]} for n in range(-1, 19))
    write_lines(tmp_path / "own/lamps.jsonl", *({"state": turn["goal"] - 1, "turns": [turn]} for turn in turns))
    return "own/lamps.py"


@pytest.mark.parametrize(("listing", "shown"), [("brief", "\nring():"), ("full", '\n{"name": "ring"}')])
def test_a_transcript_lists_its_tools_as_the_environment_does(lamps, model_folder, capsys, listing, shown):
    Path(lamps).write_text(f"{LAMPS}\n    tool_listing = {listing!r}\n")
    messages = [{"role": "user", "content": "Ring."}, {"role": "assistant", "content": "[ring()]"}]
    write_lines(Path("chats.jsonl"), {"messages": messages, "tools": [{"name": "ring"}]})
    toolgym("train", f"env={lamps}", f"model={model_folder}", "warmup.transcripts=chats.jsonl", "dry_run=true")
    assert shown in capsys.readouterr().out


def test_twenty_lines_train_evaluate_label_and_report_and_the_step_reward_reaches_the_advantages(
    lamps, options, tmp_path, monkeypatch
):
    assert len(LAMPS.splitlines()) <= 20
    own = [option for option in options if not option.startswith(("env.tasks", "env.max", "steps"))]
    own.append("algo.estimator=grpo")  # It gives all of an episode's steps the advantage of its total.
    toolgym("train", f"env={lamps}", *own, "env.max_steps=6", "steps=1", "algo.standardise=false", "out=run")
    records = lines(tmp_path / "run/episodes/train-000001.jsonl")
    groups = [records[start : start + 4] for start in range(0, len(records), 4)]
    for record in records:
        costs = [-0.25 * len(step["calls"]) for step in record["steps"]]
        assert record["score"]["by_step"]["step"] == costs
    # Between two successes nothing but the function's reward differs.
    pairs = [(a, b) for group in groups for a in group for b in group if a["success"] and b["success"]]
    gaps = [(a["advantages"][0] - b["advantages"][0], len(b["steps"]) - len(a["steps"])) for a, b in pairs]
    assert any(fewer for _, fewer in gaps)
    assert [gap for gap, _ in gaps] == pytest.approx([0.25 * fewer for _, fewer in gaps])

    monkeypatch.chdir(tmp_path / "run")
    toolgym("train", "resume=.", "steps=2")
    toolgym("trm", "label", "data=.")
    assert {bit for row in lines(Path("labels/rules.jsonl")) for bit in row["necessity"]} == {True, False}
    toolgym("view", ".")
    assert Path("report.html").stat().st_size > 10_000
    toolgym("eval", f"env=../{lamps}:Lamps", "agent=reference", "out=../eval")
    trained_on = {record["task_id"] for record in records}
    tested = {record["task_id"] for record in lines(tmp_path / "eval/episodes/eval.jsonl")}
    assert summary("../eval")["success"] == 1 and len(tested) == 4 and not tested & trained_on


def test_a_step_reward_must_be_a_number_and_a_tool_cannot_replace_our_own_methods(lamps):
    env = plugins.load(f"{lamps}:Lamps", "envs")()
    env.step_reward = lambda calls: None
    with pytest.raises(InputError, match="finite number, not None"):
        play(env, "0", [])
    with pytest.raises(TypeError, match="close of its own"):
        type("Tickets", (ToolEnv,), {"close": tool(lambda self: None)})


def test_a_goals_turns_follow_each_other_and_its_look_ups_are_necessary():
    class Gift(plugins.load(f"{EXAMPLES}/gift/gift.py:Gift", "envs")):
        def goal_met(self, goal):
            return self.state["items"]["mug"] == goal

    route = ["look_up_address('Ada')", "ship('mug', '1 Elm Road')"]
    turns = [{"user": "Wrap the mug.", "goal": "wrapped", "demonstration": ["wrap('mug')"]}]
    turns += [{"user": "Send it to Ada.", "goal": "shipped to 1 Elm Road", "demonstration": route}]
    state = {"addresses": {"Ada": "1 Elm Road"}, "items": {"mug": "in stock"}}
    for own in (turns, [{"user": turn["user"], "goal": turn["goal"]} for turn in turns]):
        env = Gift([{"state": state, "turns": own}], call_format="python")
        episode = play(env, "0", ["wrap('mug')", "Done.", *route, "Done."])
        assert episode.success and label_by_rules(env, episode).necessity == [True] * 3
    with pytest.raises(InputError, match=r"turn 2: .* wrap fails with"):
        Gift([{"state": state, "turns": [turns[0], turns[1] | {"demonstration": ["wrap('mug')"]}]}])


def test_a_look_up_of_a_number_is_necessary_for_a_goal():
    class Room(ToolEnv):
        @tool
        def find(self, item: str) -> int:
            """Tell an item's shelf."""
            return self.state[item]

        @tool
        def move(self, item: str, shelf: int) -> None:
            """Move an item."""
            self.state[item] = shelf

        def goal_met(self, goal):
            return self.state["lamp"] == goal

    route = ["find('rope')", "move('lamp', 13)"]
    turn = {"user": "Put the lamp by the rope.", "goal": 13, "demonstration": route}
    env = Room([{"state": {"lamp": 28, "rope": 13}, "turns": [turn]}], call_format="python")
    assert label_by_rules(env, play(env, "0", ["find('lamp')", *route, "Done."])).necessity == [False, True, True]


def test_a_state_that_cannot_be_compared_and_a_grade_that_is_no_verdict_are_refused():
    with pytest.raises(InputError, match="two copies of the state"):
        Steps([steps_task(["look()"]) | {"state": {"thing": object()}}])
    env = flawed.ShowsTheAnswer()
    env.grade = lambda answer: re.match("a", answer)
    assert play(env, "0", ["abc"]).steps[-1]["state_ok"] is True
    env.grade = lambda answer: 0.1
    with pytest.raises(InputError, match="right or wrong"):
        play(env, "0", ["abc"])


def test_tasks_that_differ_only_in_the_order_of_their_keys_are_twins():
    first, second = Steps([steps_task(["do('c')"], own) | {"state": dict.fromkeys(own)} for own in ("ab", "ba")]).tasks
    assert content_of(first) == content_of(second)


def test_a_dry_run_without_references_shows_the_prompt(model_folder, capsys):
    toolgym("train", "env=flawed:HasNoRoute", f"model={model_folder}", "dry_run=true")
    assert "Open train0." in capsys.readouterr().out


def test_the_gift_may_be_wrapped_first_but_not_shipped_first():
    env = plugins.load(f"{EXAMPLES}/gift/gift.py:Gift", "envs")(call_format="python")
    env.reset(options={"task_id": (task_id := env.tasks.ids[0])})
    look, wrap, ship, _ = env.reference_actions()
    wrapped, shipped = (
        PRESETS["procedural"](play(env, task_id, [*calls, "Done."]).steps).terms
        for calls in ([wrap, look, ship], [look, ship, wrap])
    )
    assert wrapped["order"] == wrapped["state"] == wrapped["correctness"] == 1
    assert [shipped[term] for term in ("correctness", "order", "state")] == pytest.approx([2 / 3, 0.895, 0], abs=1e-4)


@pytest.mark.parametrize(
    "sql",
    [
        "DROP TABLE stock",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'other.db'",
        "UPDATE OR FAIL stock SET count = count - 20",
        "UPDATE stock SET price = random()",
        "INSERT INTO stock VALUES (NULL, 1, 1)",
        "DELETE FROM stock; DELETE FROM stock",
        "INSERT INTO stock SELECT count(*), 1, 1 FROM " + ", ".join(f"stock s{n}" for n in range(30)),
    ],
)
def test_sql_that_fails_leaves_the_database_as_it_was(sql, tmp_path):
    with plugins.load(f"{EXAMPLES}/sqlite/shop.py:Shop", "envs")(call_format="python") as env:
        env.reset(options={"task_id": "sell-pen"})
        before = list(env.state.iterdump())
        assert env.step(f"change({sql!r})")[-1]["calls"][0]["error"] == "execution"
        assert isinstance(env.state, sqlite3.Connection) and list(env.state.iterdump()) == before
    assert not list(tmp_path.iterdir())


def test_a_new_package_passes_its_test_and_is_found_with_its_reward_and_configs(tmp_path):
    toolgym("new", "stock-room")
    package = tmp_path / "stock-room/src/stock_room"
    assert len((package / "__init__.py").read_text().splitlines()) <= 20
    (package / "brief.py").write_text(
        "from toolgym.rewards import Reward\n"
        "REWARD = Reward({'outcome': 2, 'steps': 0.5}, {'steps': lambda steps: [-1] * len(steps)})\n"
    )
    (package / "conf/env").mkdir(parents=True)
    (package / "conf/env/short.yaml").write_text("id: stock-room\nmax_steps: 1\n")
    project = tmp_path / "stock-room/pyproject.toml"
    points = '[project.entry-points."toolgym.{}"]\n{}\n'
    project.write_text(
        project.read_text().replace('"*.jsonl"', '"*.jsonl", "conf/*/*.yaml"')
        + points.format("rewards", 'brief = "stock_room.brief:REWARD"')
        + points.format("configs", 'own = "stock_room.conf"')
    )

    def python(*arguments, **options):
        done = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr

    python("pytest", cwd="stock-room")
    python("pip", "install", "--no-build-isolation", "--no-index", "--target=site", "./stock-room")
    installed = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    python("toolgym", "check", "stock-room", "limit=8", **installed)
    python("toolgym", "eval", "-m", "agent=reference", "reward=brief", "env=stock-room,short", "out=runs", **installed)
    assert [summary(f"runs/{job}")["reward"] for job in "01"] == [2 - 0.5 * 3, -0.5]


def test_a_folder_of_configs_a_module_and_a_reward_in_a_file_need_no_package(lamps, tmp_path):
    (tmp_path / "conf/env").mkdir(parents=True)
    (tmp_path / "conf/env/lit.yaml").write_text("id: own.lamps\n")
    (tmp_path / "mine.py").write_text("from toolgym.rewards import Reward\nDOUBLE = Reward({'outcome': 2})\n")
    toolgym("eval", "env=lit", "--config-dir", "conf", "reward=mine.py:DOUBLE", "agent=reference", "out=run")
    assert summary("run")["reward"] == 2


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("env=filesytem", "Did you mean 'filesystem'"),
        ("env=own/lamp.py", "No such file"),
        ("env=own/lamps.py:Lamp", "Unknown name"),
        ("env=own", "is a folder"),
        ("reward=outcom", "Did you mean 'outcome'"),
        ("env=json", "Name one ToolEnv"),
        ("env=no.such:Env", "No module named 'no'"),
        ("reward=json:loads", "not a Reward"),
    ],
)
def test_a_wrong_name_says_what_is_wrong(lamps, option, message, capsys):
    assert message in refused(capsys, "eval", "agent=reference", option)


@pytest.mark.parametrize("name", ["json", "search", "2fast", "class", "a b", "used"])
def test_new_refuses_a_name_that_would_not_work_or_a_folder_in_use(name, tmp_path, capsys):
    (tmp_path / "used").mkdir()
    (tmp_path / "used/notes").touch()
    assert name in refused(capsys, "new", name)
    assert [path.name for path in tmp_path.rglob("*")] == ["used", "notes"]


def test_a_person_plays_and_sees_each_term(capsys, monkeypatch):
    typed = [":tools", "", "ls()", "mv('notes.txt', \\", "'docs')", "Done. \x1b[2J"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(typed)))
    toolgym("play", "filesystem", f"env.tasks={EXAMPLES / 'tasks.jsonl'}", "task=tidy")
    printed = capsys.readouterr().out
    terms = dict(re.findall(r"^ (\w+) .* (-?\d\.\d{3}) *$", printed, re.MULTILINE))
    assert terms.keys() == {"format", "correctness", "order", "state", "progress", "error", "outcome", "total"}
    assert terms["total"] == "2.650" and "current_directory_content" in printed and "Success" in printed


def test_leaving_a_game_early_is_no_error(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(":reference\n"))
    toolgym("play", f"{EXAMPLES}/gift/gift.py", "seed=0")
    assert "[wrap(item=" in capsys.readouterr().out


def test_help_loads_nothing_heavy_and_a_missing_extra_names_its_command():
    probe = "import sys, toolgym.cli; print(sorted({'torch', 'scipy', 'hydra', 'pydantic'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "[]\n"
    assert install_command("vllm") == 'pip install "vllm>=0.36"'


@pytest.mark.parametrize("command", [["eval", "agent=reference"], ["trm", "collect", "agent=reference"]])
def test_an_environment_that_makes_no_tasks_is_refused(command, capsys):
    Path("bare.py").write_text(
        LAMPS.replace('task_file = "lamps.jsonl"', "def default_tasks(self, split, level): return TaskList([])")
        + "\nfrom toolgym.envs.tasks.task_sets import TaskList\n"
    )
    assert "has no tasks" in refused(capsys, *command, "env=bare.py")
