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
from parity.source.edits import flow, layout, names, reading, settings, templates
from parity.source.edits.keras_fixes import KerasFix, advice, keras_fix
from parity.source.edits.proposals import Lead, Proposal
from parity.source.edits.settings import Option, Setting, Users, options, turns
from parity.source.edits.templates import Verbatim
from parity.source.edits.text import Files, NoEdit, Patch, Piece, Replacement, Source

_WRAPPERS = ("TimeDistributed", "Bidirectional")


class KerasPort:
    """`made` has each layer by its path. `given` is the code that gives the model, for those that nobody saw built."""

    side: Side = "keras"

    def __init__(self, made: Mapping[str, Made], files: Files, given: Piece | None) -> None:
        self._made, self._files, self._given = dict(made), files, given
        self._users = Users(self._every_argument)

    def lead(self, draft: Draft, plan: Plan) -> Lead:
        if (fix := keras_fix(draft, plan)) is None:
            cited = self._cited(plan.steps[draft.step]) if draft.step is not None else self._compiled(draft)
            return Lead(cited, self._in_training(draft, cited), advice(draft))
        changes = [options(ways.__iter__) for ways in self._changes(fix)]
        is_plain = fix == KerasFix(fix.step, fix.settings) and Verbatim not in map(type, fix.settings.values())
        proposals = [Proposal(changes, is_sure=True)] if all(changes) else []
        return Lead(self._cited(fix.step), proposals, str(fix), {fix.step.layer: fix.settings} if is_plain else {})

    # Where things are written.

    @cached_property
    def _constructors(self) -> dict[str, Piece]:
        made = self._made | self._read()
        found = {path: self._files.find(each.calls, each.kind) for path, each in made.items()}
        turn = turns(made)
        calls = ((path, call) for path, call in found.items() if call and isinstance(call.node, ast.Call))
        return {path: replace(call, turn=turn[path]) for path, call in calls}

    def _read(self) -> dict[str, Made]:
        """A layer is known by its `name=`, and otherwise by its place among those of its class."""
        unseen, found = defaultdict[str, list[str]](list), {}
        for path, made in sorted(self._made.items(), key=lambda item: item[1].order):
            unseen[made.kind] += [] if made.calls else [path]
        for kind, paths in unseen.items() if self._given else ():
            calls = reading.constructors([self._given] if self._given and paths else [], kind, into_classes=True)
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
        """A recording has only the end of each file's path."""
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
        called = ((call, names.qualified(call.at(call.node.func)) or "") for call in calls)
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
        ways = options(lambda: settings.in_call(call, [setting.name], setting, self._users, Option(Patch(), call)))
        return [Proposal([ways], is_sure=True)] if ways else []

    def _changes(self, fix: KerasFix) -> Iterator[Iterator[Option]]:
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

    def _option(self, path: str) -> Option:
        """An edit of a constructor changes every layer that it builds."""
        if (call := self._constructors.get(path)) is None:
            raise NoEdit
        alike = (other for other, each in self._constructors.items() if each == call)
        return Option(Patch(), call, frozenset([path]), frozenset(alike))

    def _set(self, path: str, setting: Setting) -> Iterator[Option]:
        like, made = self._option(path), self._made[path]
        call = like.cited
        if made.kind in _WRAPPERS and (inner := layout.argument(call, "layer", ["layer"])):
            call = flow.trail(inner)[-1]
        if not isinstance(call.node, ast.Call) or setting.name not in made.parameters:
            raise NoEdit
        yield from settings.in_call(call, made.parameters, setting, self._users, like)

    def _renamed(self, path: str, kind: str) -> Iterator[Option]:
        like = self._option(path)
        yield replace(like, patch=templates.rewritten(like.cited.at(like.cited.node.func), f"layers.{kind}"))

    def _replaced(self, step: Step, code: str) -> Iterator[Option]:
        like = self._option(step.layer)
        call, outer = like.cited, like.cited.at(like.cited.parent)
        if step.kind != self._made[step.layer].kind:
            raise NoEdit  # the step is only a part of that layer
        if code:
            given = layout.argument(call, "name", ())
            code = f"{code[:-1]}{', ' * (code[-2] != '(')}name=given)" if given else code
            yield replace(like, patch=templates.rewritten(call, code, {"given": given} if given else {}))
        elif isinstance(outer.node, ast.List):
            yield replace(like, patch=Patch([layout.remove_item(call)]))
        elif layout.is_appended(call):
            yield replace(like, patch=Patch([layout.remove_statement(call.statement)]))
        elif (applied := self._applied(step, call)) and (given := layout.positional(applied, 0)):
            yield replace(like, patch=templates.rewritten(applied, "x", {"x": given}))

    def _added(self, step: Step, code: str, *, after: bool) -> Iterator[Option]:
        like = self._option(step.layer)
        call = like.cited
        text, imports = templates.filled(call, code)
        if isinstance(call.parent, ast.List):
            patch = imports | {layout.add_item(call, text, after=after)}
        elif layout.is_appended(call):
            statement = f"{ast.unparse(call.parent.func)}({text})"
            patch = imports | {layout.add_statement(call.statement, statement, after=after)}
        elif getattr(call.parent, "func", None) is call.node:
            applied = call.at(call.parent)
            value = applied if after else layout.positional(applied, 0)
            patch = templates.rewritten(value, f"{code}(x)", {"x": value}) if value else Patch()
        else:
            patch = templates.rewritten(
                call, f"keras.Sequential([{f'm, {code}' if after else f'{code}, m'}])", {"m": call}
            )
        yield replace(like, patch=patch)

    def _applied(self, step: Step, constructor: Piece) -> Piece | None:
        """The call of a layer on its input."""
        if getattr(constructor.parent, "func", None) is constructor.node:
            return constructor.at(constructor.parent)
        call = self._code(step.nodes[0]) if step.nodes else None
        return call if call and isinstance(call.node, ast.Call) else None

    def _renumbered(self, step: Step, old: float, new: float) -> Iterator[Option]:
        """Change a constant in raw code. It may come from the constructor of the layer that the code is in."""
        owner = self._constructors.get(step.layer)
        nodes = (node for node in step.all_nodes() if old in leaves((node.args, node.kwargs), (int, float)))
        for piece in filter(None, map(self._code, nodes)):
            piece = replace(piece, calls=(piece.span, *self._made[step.layer].calls)) if owner else piece
            for child in ast.iter_child_nodes(piece.node):
                if settings.holds(given := piece.at(child.value if isinstance(child, ast.keyword) else child), old):
                    like = Option(Patch(), piece, frozenset([step.layer]))
                    yield from settings.at_argument(given, Setting("", new, old), self._users, like)

    def _other_function(self, step: Step, old: str, new: str) -> Iterator[Option]:
        for call in filter(None, (self._code(node) for node in step.all_nodes() if node.kind == old)):
            if isinstance(call.node, ast.Call) and isinstance(call.node.func, ast.Attribute):
                end = call.at(call.node.func).end
                yield Option(Patch([Replacement(call.source, end - len(call.node.func.attr), end, new)]), call)


def _name_in(call: Piece) -> str | None:
    given = layout.argument(call, "name", ())
    name = flow.trail(given)[-1].node if given else None
    return str(name.value) if isinstance(name, ast.Constant) else None
