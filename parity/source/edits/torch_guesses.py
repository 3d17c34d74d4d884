"""Small changes to the call that a finding points to, for when no rule has a fix that can be written there.

Nothing says that one of them is right, so each has to be borne out by another check.
"""

import ast
from collections.abc import Iterator

from parity.source.edits import layout
from parity.source.edits.proposals import Way
from parity.source.edits.text import Patch, Piece

_MOST_GUESSES = 4  # each costs a check


def without_an_option(call: Piece, op: int) -> Iterator[Way]:
    """Leave one keyword argument to its default, the last first."""
    keywords = [each.arg for each in getattr(call.node, "keywords", ()) if each.arg]
    for name in keywords[::-1][:_MOST_GUESSES]:
        yield _unproven(layout.remove_keyword(call, name), call, op)


def with_a_neighbour(call: Piece, op: int) -> Iterator[Way]:
    """Pass one of the call's variables in the place of another, as in `attention(x, y, y)`."""
    given = [call.at(each) for each in getattr(call.node, "args", ()) if isinstance(each, ast.Name)]
    patches = (Patch([old.replaced(new.text)]) for old in given for new in given if new.text != old.text)
    for patch in list(dict.fromkeys(patches))[:_MOST_GUESSES]:
        yield _unproven(patch, call, op)


def _unproven(patch: Patch, call: Piece, op: int) -> Way:
    """It reaches what no finding has asked for, so it stays only if the pair then matches."""
    return Way(patch, call, reaches=frozenset([op]))
