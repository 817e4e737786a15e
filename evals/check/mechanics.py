"""Does the environment work as trainers expect?"""

import json
import re
import time
import warnings
from collections.abc import Iterator

from gymnasium.utils.env_checker import check_env
from jsonschema import Draft202012Validator, SchemaError

from ...envs import Call, Info, Message, QuestionEnv, Schema, ToolEnv
from . import agents
from .trial import NOT_RUN, Finding, Trial, follows_the_reference, some

LEAST_STEPS_A_SECOND = 10


def gymnasium_api(trial: Trial) -> Iterator[Finding]:
    try:
        with trial.suite.make_env() as env, warnings.catch_warnings(action="ignore"):
            check_env(env, skip_render_check=True)
    except AssertionError as error:
        yield Finding(
            f"Gymnasium's checker says: {error}",
            "Where you override reset or step, pass all arguments on to super(), and return what it returns.",
        )
    try:
        json.dumps([episode.steps for episode in trial.references], allow_nan=False)
    except (TypeError, ValueError) as error:
        yield Finding(f"A step's info cannot be stored: {error}", "Put only JSON's types and finite numbers in info.")


def determinism(trial: Trial) -> Iterator[Finding]:
    if trial.unrepeatable:
        yield Finding(
            f"The same actions end otherwise in another process, on {some(trial.unrepeatable, len(trial.task_ids))}.",
            "Draw from random.Random(task.id), keep clocks in self.state, and sort sets before showing them.",
        )


def shared_state(trial: Trial) -> Iterator[Finding | str]:
    def steps(env: ToolEnv, task_id: str) -> Iterator[tuple[list[Message], Info]]:
        yield env.reset(options={"task_id": task_id})
        for action in env.reference_actions():
            messages, _, terminated, truncated, info = env.step(action)
            yield messages, info
            if terminated or truncated:
                return

    yield from _stray_attributes(trial)
    if len(trial.unrepeatable) == len(trial.task_ids):
        yield f"{NOT_RUN} on episodes, since none repeats"
    shared = []
    for task_id in (own for own in trial.task_ids if own not in trial.unrepeatable):
        with trial.suite.make_env() as first, trial.suite.make_env() as second:
            alone, again = (list(steps(first, task_id)) for _ in range(2))
            together = list(zip(steps(first, task_id), steps(second, task_id), strict=False))
        if again != alone or together != [(step, step) for step in alone]:
            shared.append(task_id)
    if shared:
        yield Finding(
            f"An episode depends on the one before or beside it, on {some(shared, len(trial.task_ids))}.",
            "Keep all that tools change in self.state, and not in the class, a global, a file or another attribute. "
            "Have initial_state return a new copy each time.",
        )


def _stray_attributes(trial: Trial) -> Iterator[Finding]:
    def attributes(env: ToolEnv) -> dict[str, str]:
        return {name: repr(value) for name, value in vars(env).items() if name[0] != "_" and name != "state"}

    changed: set[str] = set()
    for episode in trial.references:
        with trial.suite.make_env() as env:
            # A question is judged by its answer, and an own snapshot may save anything.
            if isinstance(env, QuestionEnv) or type(env).snapshot is not ToolEnv.snapshot:
                return
            env.task = env.tasks[episode.task_id]
            env.enter(env.task)  # A reset would replay the reference, and so make the change already.
            before = attributes(env)
            for call in episode.calls:
                env.run_call(Call(call["name"], call["arguments"]))
            changed |= {name for name, _ in attributes(env).items() - before.items()}
    if changed:
        yield Finding(
            f"The tools change self.{', self.'.join(sorted(changed))}, which grading neither sees nor undoes.",
            "Keep it in self.state. If it is only a cache, begin its name with _.",
        )


def schemas(trial: Trial) -> Iterator[Finding]:
    tools = {json.dumps(tool): tool["function"] for own in trial.play(agents.does_nothing) for tool in own.tools}
    yield from dict.fromkeys(finding for tool in tools.values() for finding in _schema_findings(tool))


def _schema_findings(tool: Schema) -> Iterator[Finding]:
    name, parameters = tool["name"], tool["parameters"]
    if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        yield Finding(f"Chat APIs refuse the name {name!r}.", "Use up to 64 of a-z, A-Z, 0-9, _ and -.")
    try:
        Draft202012Validator.check_schema(parameters)
    except SchemaError as error:
        yield Finding(f"{name} has no valid JSON schema: {error.message}", "Correct its parameters' schema.")
        return
    for key, own in parameters["properties"].items():
        if not own.keys() & {"type", "anyOf", "oneOf", "allOf", "enum", "const", "$ref"}:
            yield Finding(f"{key} of {name} has no type.", "Give it a type hint other than Any.", is_fault=False)
        elif "default" in own and not Draft202012Validator(parameters).evolve(schema=own).is_valid(own["default"]):
            yield Finding(
                f"The default of {key} in {name}, {own['default']!r}, does not fit its type.",
                "Change the default, or widen the type, as in `str | None`.",
                is_fault=False,
            )


def speed(trial: Trial) -> Iterator[Finding | str]:
    started = time.perf_counter()
    steps = sum(len(episode.steps) for episode in trial.play(follows_the_reference))
    yield f"{(rate := steps / (time.perf_counter() - started)):,.0f} steps a second, resets included"
    if rate < LEAST_STEPS_A_SECOND:
        yield Finding(
            "The model would mostly be waiting for its tools.",
            "Load what tasks share once, in share(). For a large state, write snapshot and restore yourself.",
            is_fault=False,
        )
