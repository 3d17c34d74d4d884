"""What a finding calls for in a Keras port: the line to cite, the fix in Keras's terms, and its edit."""

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import PurePath

from parity.layers.step import Step
from parity.measure.plan import Plan
from parity.program.nodes import Node, leaves
from parity.program.origins import Made
from parity.report.data import Side
from parity.rules.draft import Draft
from parity.source.edits import flow, layout, names, reading, sequences, settings, templates
from parity.source.edits.keras_advice import advice
from parity.source.edits.keras_fixes import KerasFix, keras_fix
from parity.source.edits.proposals import Proposal, Remedy, Way, ways_from
from parity.source.edits.settings import Readers, Setting
from parity.source.edits.templates import Verbatim
from parity.source.edits.text import Files, NoEdit, Patch, Piece, Source

_WRAPPERS = ("TimeDistributed", "Bidirectional")


class KerasPort:
    """`made` has each layer by its path. `given` is the code that gives the model, for those that nobody saw built."""

    side: Side = "keras"

    def __init__(self, made: Mapping[str, Made], files: Files, given: Piece | None) -> None:
        self._made, self._files, self._given = dict(made), files, given
        self._readers = Readers(self._every_argument)

    def remedy(self, draft: Draft, plan: Plan) -> Remedy:
        if (fix := keras_fix(draft, plan)) is None:
            cited = self._cited(plan.steps[draft.step]) if draft.step is not None else self._compiled(draft)
            return Remedy(cited, self._in_training(draft, cited), advice(draft))
        changes = [ways_from(ways.__iter__) for ways in self._changes(fix)]
        is_plain = fix == KerasFix(fix.step, fix.settings) and Verbatim not in map(type, fix.settings.values())
        proposals = [Proposal(changes, is_sure=True)] if all(changes) else []
        return Remedy(self._cited(fix.step), proposals, str(fix), {fix.step.layer: fix.settings} if is_plain else {})

    # Where things are written.

    @cached_property
    def _constructors(self) -> dict[str, Piece]:
        made = self._made | self._read()
        found = {path: self._files.find(each.calls, each.kind) for path, each in made.items()}
        turn = reading.turns(made)
        calls = ((path, call) for path, call in found.items() if call and call.is_call)
        return {path: replace(call, turn=turn[path]) for path, call in calls}

    def _read(self) -> dict[str, Made]:
        """Find the layers that nobody saw built: by their `name=`, and otherwise by their order within a class."""
        unseen, found = defaultdict[str, list[str]](list), {}
        for path, made in sorted(self._made.items(), key=lambda item: item[1].order):
            if not made.calls:
                unseen[made.kind].append(path)
        for kind, paths in unseen.items():
            calls = reading.constructors([self._given] if self._given else [], kind, into_classes=True)
            calls.sort(key=lambda call: [(span.line, span.column) for span in reversed(call.calls)])
            named = {path: call for path in paths for call in calls if _name_in(call) == path.rpartition("/")[2]}
            rest, others = [path for path in paths if path not in named], [call for call in calls if not _name_in(call)]
            for path, call in (named | dict(zip(rest, reading.paired(others, len(rest)), strict=False))).items():
                found[path] = replace(self._made[path], calls=call.calls)
        return found

    @cached_property
    def _sources(self) -> list[Source]:
        spans = (span for call in self._constructors.values() for span in call.calls)
        sources = [self._given.source if self._given else None, *(self._files.get(span.file) for span in spans)]
        return list(dict.fromkeys(filter(None, sources)))

    def _code(self, node: Node) -> Piece | None:
        """Where a node is written. A recording has only the end of each file's path."""
        span = node.span
        source = span and next((each for each in self._sources if PurePath(each.file).match(span.file)), None)
        return source.find(span) if source and span else None

    def _cited(self, step: Step) -> Piece | None:
        in_code = (self._code(node) for node in step.nodes if type(node) is Node)
        return next(filter(None, in_code), None) or self._constructors.get(step.layer)

    def _compiled(self, draft: Draft) -> Piece | None:
        """The one call that makes the optimizer or the loss, or else that of `compile`."""
        if draft.layer:
            return self._constructors.get(draft.layer)
        calls = [s.piece(node) for s in self._sources for node in s.parents if isinstance(node, ast.Call)]
        home = "keras.losses." if draft.rule.startswith(("loss-", "output-")) else "keras.optimizers."
        called = ((call, names.qualified(call.callee) or "") for call in calls)
        stock = [call for call, name in called if name.startswith(home) and ".schedules." not in name]
        found = stock or [call for call in calls if getattr(call.node.func, "attr", "") == "compile"]
        return found[0] if len(found) == 1 and draft.measured else None

    def _every_argument(self) -> Iterator[tuple[Hashable, Piece]]:
        for path, call in self._constructors.items():
            is_stock = self._made[path].parameters
            yield from ((path, call.at(item)) for item in layout.items(call.node) if is_stock)

    # Edits.

    def _in_training(self, draft: Draft, call: Piece | None) -> list[Proposal]:
        if draft.rule != "learning-rate" or call is None or names.last_name(call.node.func) == "compile":
            return []
        setting = Setting("learning_rate", float(str(draft.torch)))
        ways = ways_from(lambda: settings.in_call(call, [setting.name], setting, self._readers, Way(Patch(), call)))
        return [Proposal([ways], is_sure=True)] if ways else []

    def _changes(self, fix: KerasFix) -> Iterator[Iterator[Way]]:
        path = fix.step.layer
        for name, new in fix.settings.items():
            old = fix.step.settings.get(name, settings.UNKNOWN)
            yield self._set(path, Setting(name, new, tuple(old) if isinstance(old, list) else old))
        if fix.kind:
            yield self._renamed(path, fix.kind)
        if fix.instead is not None:
            yield self._replaced(fix.step, fix.instead)
        if fix.before or fix.after:
            yield self._added(fix.step, fix.before or fix.after, after=bool(fix.after))
        if fix.numbers:
            yield self._renumbered(fix.step, *fix.numbers)
        if fix.functions:
            yield self._other_function(fix.step, *fix.functions)

    def _at_constructor(self, path: str) -> Way:
        """An edit of a constructor changes every layer that it builds."""
        if (call := self._constructors.get(path)) is None:
            raise NoEdit
        alike = (other for other, each in self._constructors.items() if each == call)
        return Way(Patch(), call, frozenset([path]), frozenset(alike))

    def _set(self, path: str, setting: Setting) -> Iterator[Way]:
        base, made = self._at_constructor(path), self._made[path]
        call = base.cited
        if made.kind in _WRAPPERS and (inner := layout.argument(call, "layer", ["layer"])):
            call = flow.origin(inner)
        if not call.is_call or setting.name not in made.parameters:
            raise NoEdit
        yield from settings.in_call(call, made.parameters, setting, self._readers, base)

    def _renamed(self, path: str, kind: str) -> Iterator[Way]:
        base = self._at_constructor(path)
        yield replace(base, patch=templates.rewritten(base.cited.callee, f"layers.{kind}"))

    def _replaced(self, step: Step, code: str) -> Iterator[Way]:
        base = self._at_constructor(step.layer)
        call = base.cited
        if step.kind != self._made[step.layer].kind:
            raise NoEdit  # the step is only a part of that layer
        if code:
            given = layout.argument(call, "name", ())
            code = f"{code[:-1]}{', ' * (code[-2] != '(')}name=given)" if given else code
            yield replace(base, patch=templates.rewritten(call, code, {"given": given} if given else {}))
        elif patch := sequences.taken_out(call):
            yield replace(base, patch=patch)
        elif (applied := self._applied(step, call)) and (given := layout.positional(applied, 0)):
            yield replace(base, patch=templates.rewritten(applied, "x", {"x": given}))

    def _added(self, step: Step, code: str, *, after: bool) -> Iterator[Way]:
        base = self._at_constructor(step.layer)
        call = base.cited
        if beside := sequences.put_beside(call, code, after=after):
            patch = beside
        elif getattr(call.parent, "func", None) is call.node:
            applied = call.at(call.parent)
            value = applied if after else layout.positional(applied, 0)
            patch = templates.rewritten(value, f"{code}(x)", {"x": value}) if value else Patch()
        else:
            patch = sequences.in_new_sequence(call, code, "keras.Sequential([{}])", after=after)
        yield replace(base, patch=patch)

    def _applied(self, step: Step, constructor: Piece) -> Piece | None:
        """The call of a layer on its input."""
        if getattr(constructor.parent, "func", None) is constructor.node:
            return constructor.at(constructor.parent)
        call = self._code(step.nodes[0]) if step.nodes else None
        return call if call and call.is_call else None

    def _renumbered(self, step: Step, old: float, new: float) -> Iterator[Way]:
        """Change a constant in raw code. It may come from the constructor of the layer that the code is in."""
        owner = self._constructors.get(step.layer)
        nodes = (node for node in step.all_nodes() if old in leaves((node.args, node.kwargs), (int, float)))
        for piece in filter(None, map(self._code, nodes)):
            piece = replace(piece, calls=(piece.span, *self._made[step.layer].calls)) if owner else piece
            for child in ast.iter_child_nodes(piece.node):
                if settings.holds(given := piece.at(child.value if isinstance(child, ast.keyword) else child), old):
                    base = Way(Patch(), piece, frozenset([step.layer]))
                    yield from settings.at_argument(given, Setting("", new, old), self._readers, base)

    def _other_function(self, step: Step, old: str, new: str) -> Iterator[Way]:
        for call in filter(None, (self._code(node) for node in step.all_nodes() if node.kind == old)):
            if call.is_call and isinstance(call.node.func, ast.Attribute):
                yield Way(Patch([layout.rename_attribute(call.callee, new)]), call)


def _name_in(call: Piece) -> str | None:
    given = layout.argument(call, "name", ())
    name = flow.origin(given).node if given else None
    return str(name.value) if isinstance(name, ast.Constant) else None
