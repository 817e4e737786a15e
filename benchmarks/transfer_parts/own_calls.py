"""Gives the warm-up the model's own arguments, so that it teaches only which tools to call, if any.

The sources copy nearly every value from the request. A model that imitates them stops converting values to the form
that a schema asks for.
"""

from dataclasses import replace

from toolgym.envs import Episode
from toolgym.envs.formats.call_formats import FORMATS

from .examples import Example


def with_own_calls(row: Example, episode: Episode, call_format: str) -> Example:
    """Return the row with the episode's calls as its reference, if they are valid and call the reference's tools."""
    if not episode.calls or any(call["error"] for call in episode.calls):
        return row
    # The episode's own records have the defaults filled in, which the model did not write.
    calls = tuple(FORMATS[call_format].parse(episode.messages[-1]["content"]).calls)
    is_same_choice = sorted(call.name for call in calls) == sorted(call.name for call in row.calls)
    return replace(row, calls=calls) if is_same_choice else row
