"""A model behind an OpenAI-compatible API."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import httpx
import openai

from ..envs import Action, Episode, InputError, Message, ToolEnv
from ..envs.errors import BackendError
from ..envs.literals import json_call
from ..envs.protocols import InlineFormat
from .listing import describe_tools, with_listing
from .tool_names import ToolNames
from .trace import Job, OnFinish, Rollout

Item = TypeVar("Item")
Result = TypeVar("Result")
# The status is that of any bad request, so only the server's words tell.
_TOO_LONG = re.compile(r"context[ _](?:length|window|size)|too long|too many tokens|max(?:imum)?[ _]model[ _]len", re.I)


class Rejected(BackendError):
    """The server works, but not on this request: it may be too long, or filtered."""


class TooLong(Rejected):
    """The request outgrows the model's context."""


class Answer(NamedTuple):
    message: Message
    cut_off: bool  # By the token limit.
    usage: tuple[int, int] | None  # The tokens of the prompt and of the reply, if the server tells.


class Endpoint:
    """Lost connections, timeouts and the statuses 408, 409, 429 and 5xx are retried, with growing waits."""

    def __init__(self, model: str, url: str, key_variable: str, concurrency: int, retries: int, timeout: float) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError("endpoint.url must be an address such as http://localhost:8000/v1.")
        if address.userinfo or address.query:
            raise InputError(f"endpoint.url is stored with the run, so put its secret in ${key_variable} instead.")
        self.model, self.url = model, url.rstrip("/")
        self._key = os.environ.get(key_variable, "").strip()
        self._key_variable, self._concurrency = key_variable, concurrency
        # Given no key, the client would send $OPENAI_API_KEY to whichever server this is.
        self._client = openai.OpenAI(base_url=url, api_key=self._key or "none", max_retries=retries, timeout=timeout)

    def complete(self, messages: Sequence[Message], **options: Any) -> Answer:
        request: dict[str, Any] = {"model": self.model, "messages": messages, **options}
        try:
            response = self._client.chat.completions.with_raw_response.create(**request).http_response
            body = response.json()
            choice, usage = body["choices"][0], body.get("usage") or {}
            message = {"role": "assistant", "content": self._redacted(choice["message"].get("content") or "")}
            if calls := choice["message"].get("tool_calls"):
                message["tool_calls"] = calls
            read, written = usage.get("prompt_tokens"), usage.get("completion_tokens")
            counts = (read, written) if isinstance(read, int) and isinstance(written, int) else None
            return Answer(message, choice.get("finish_reason") == "length", counts)
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise InputError(
                f"{self.url} refuses the request (status {error.status_code}). Put its key in ${self._key_variable}."
            ) from None
        except openai.APIStatusError as error:
            problem = f"status {error.status_code}: {self._redacted(error.response.text)[:300]}"
            if error.status_code in (400, 413, 422):
                raise (TooLong if _TOO_LONG.search(problem) else Rejected)(
                    f"The endpoint {self.url} answered with {problem}"
                ) from None
        except openai.OpenAIError as error:
            problem = self._redacted(str(error))[:300]
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = "its answer is not a chat completion"
        raise BackendError(f"The endpoint {self.url} failed: {problem}")

    def each(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[tuple[int, Result]]:
        """Each item's index and result, as they finish. No more than `concurrency` are under way."""
        threads = ThreadPoolExecutor(self._concurrency)
        try:
            futures = {threads.submit(work, item): index for index, item in enumerate(items)}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _redacted(self, text: str) -> str:
        # A short key is a placeholder such as "test", which a reply may well contain.
        return text.replace(self._key, "[key]") if len(self._key) >= 12 else text


@dataclass(frozen=True)
class EndpointAgent:
    """Its rollouts have no tokens. Without `native_calls`, tools and calls are text in the environment's format."""

    endpoint: Endpoint
    max_new_tokens: int
    native_calls: bool

    def run(
        self,
        make_env: Callable[[], ToolEnv],
        jobs: Sequence[Job],
        temperature: float,
        on_finish: OnFinish = lambda index, rollout: None,
    ) -> list[Rollout]:
        def play(rollout: Rollout) -> None:
            try:
                with make_env() as env:
                    self._play(env, rollout, temperature)
            except InputError:
                raise
            except Exception as error:
                rollout.episode.failure = f"{type(error).__name__}: {error}"

        rollouts = [Rollout(Episode(job.task_id)) for job in jobs]
        for index, _ in self.endpoint.each(play, rollouts):
            on_finish(index, rollouts[index])
        return rollouts

    def _complete(self, messages: Sequence[Message], options: dict[str, Any]) -> Answer:
        try:
            return self.endpoint.complete(messages, **options)
        except TooLong:  # A server counts the reply's whole limit against the context, though less may do.
            return self.endpoint.complete(
                messages, **{k: v for k, v in options.items() if k != "max_completion_tokens"}
            )

    def _play(self, env: ToolEnv, rollout: Rollout, temperature: float) -> None:
        episode, names, usages = rollout.episode, ToolNames(), []
        episode.messages, info = env.reset(options={"task_id": episode.task_id})
        episode.tools = info["tools"]
        options: dict[str, Any] = {"temperature": temperature, "max_completion_tokens": self.max_new_tokens}
        sent = [dict(message) for message in episode.messages]
        is_listed = env.tool_listing == "none" or isinstance(env.call_format, InlineFormat)
        if episode.tools and not (self.native_calls or is_listed):
            sent = with_listing(sent, describe_tools(episode.tools, env.tool_listing), env.call_format.instruction)
        while "stop_reason" not in info:
            if self.native_calls and (more := info.get("tools") or info.get("new_tools")):
                options["tools"] = [*options.get("tools", ()), *names.offer(more)]
            try:
                written, cut_off, usage = self._complete(sent, options)
                usages.append(usage)
            except TooLong:
                if not episode.steps:
                    raise
                # The model filled its own context, which fails a local one too.
                written, cut_off = {"role": "assistant", "content": ""}, True
            reply = names.restore(written)
            action: Action = reply
            if "tool_calls" not in reply:
                # What follows the calls, such as a result that the model made up, is dropped.
                end = env.call_format.parse(reply["content"]).overrun
                action = reply["content"] = reply["content"][:end]
                cut_off &= end is None
            messages, _, _, _, info = env.truncate() if cut_off else env.step(action)
            episode.messages += [reply, *messages]
            episode.steps.append(info)
            if "tool_calls" in reply:
                sent += [_readable(written), *map(names.disguise, messages)]
            else:
                sent += [reply, *_as_user(env, messages)]
        if len(counts := list(filter(None, usages))) == len(usages):
            rollout.tokens = {"sampled": sum(own for _, own in counts), "total": sum(counts[-1])}


def _readable(reply: Message) -> Message:
    """Servers refuse a history with arguments that are not JSON, which would leave the model's fault unscored."""

    def mended(entry: Any) -> Any:
        function = entry.get("function") if isinstance(entry, dict) else None
        is_broken = isinstance(function, dict) and json_call(function).syntax_error
        return entry | {"function": entry["function"] | {"arguments": "{}"}} if is_broken else entry

    calls = reply["tool_calls"]
    return reply | {"tool_calls": list(map(mended, calls))} if isinstance(calls, list) else reply


def _as_user(env: ToolEnv, messages: Sequence[Message]) -> list[Message]:
    """Servers refuse a result that answers no structured call."""
    framed = (
        env.call_format.frame(m["content"])
        if isinstance(env.call_format, InlineFormat) and m["role"] == "tool"
        else m["content"]
        for m in messages
    )
    return [{"role": "user", "content": "\n".join(framed)}]
