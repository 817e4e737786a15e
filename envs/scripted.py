"""Episodes that are played from a script, with no model."""

from collections.abc import Iterable, Iterator

from .base import ToolEnv
from .types import Action, Call, Episode


def play(env: ToolEnv, task_id: str, actions: Iterable[Action]) -> Episode:
    """Take the actions until the episode ends. If they run out first, say nothing."""
    messages, info = env.reset(options={"task_id": task_id})
    episode = Episode(task_id, info["tools"], messages)
    script = iter(actions)
    while not (episode.steps and "stop_reason" in episode.steps[-1]):
        action = next(script, "")
        messages, _, _, _, info = env.step(action)
        episode.messages += [{"role": "assistant", "content": action} if isinstance(action, str) else action, *messages]
        episode.steps.append(info)
    return episode


def play_reference(env: ToolEnv, task_id: str, *, demonstrate: bool = False) -> Episode:
    """Play a task's reference, one call per step. With `demonstrate`, prefer a turn's demonstration."""

    def actions() -> Iterator[Action]:
        for turn in env.task.turns:
            for call in (turn.demonstration if demonstrate else None) or turn.reference:
                keywords = env.bind(call) if call.positional else call.keywords
                yield env.call_format.render([Call(call.name, keywords)])
            yield f"Which {turn.missing[0]} should I use?" if turn.missing else "Done."

    return play(env, task_id, actions())
