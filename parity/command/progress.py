"""One line that says what is being done, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda text: None
        return
    with ExitStack() as stack:

        @cache
        def spinner() -> Any:  # made on first use, when the worker has already started
            from rich.console import Console

            return stack.enter_context(Console(stderr=True, markup=False, emoji=False).status(""))

        def show(text: str) -> None:
            from rich.text import Text

            spinner().update(Text(text, no_wrap=True, overflow="ellipsis"))

        yield show
