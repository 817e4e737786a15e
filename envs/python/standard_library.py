"""Parts of the standard library that would ask for something that the local sandbox refuses, set up to do without."""

import asyncio
import mimetypes
import selectors


class _SocketlessLoop(asyncio.SelectorEventLoop):
    """The usual loop opens a pair of sockets, through which threads and signals wake it. The sandbox has neither."""

    _csock = None

    def __init__(self) -> None:
        super().__init__(selectors.PollSelector())

    def _make_self_pipe(self) -> None:
        pass

    def _close_self_pipe(self) -> None:
        pass


class _Policy(asyncio.DefaultEventLoopPolicy):
    def new_event_loop(self) -> asyncio.AbstractEventLoop:
        return _SocketlessLoop()


def adapt_to_confinement() -> None:
    asyncio.set_event_loop_policy(_Policy())
    mimetypes.knownfiles.clear()  # The host's tables are unreadable, and the module has one of its own.
