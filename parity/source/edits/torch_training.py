"""Edit the loss and the optimizer of a PyTorch port."""

import ast
from collections.abc import Iterator
from typing import Any

from parity.source.edits import flow, layout, names, settings, templates
from parity.source.edits.proposals import Way
from parity.source.edits.settings import Setting
from parity.source.edits.text import FUNCTIONS, Files, NoEdit, Patch, Piece
from parity.source.edits.torch_constructors import definition
from parity.torch_side import origins, signatures
from parity.torch_side.building import is_model
from parity.torch_side.optimizer_fixes import UseOptimizer

_TORCH_NAMES = {"epsilon": "eps", "rho": "alpha"}


def written(given: Any, passed: Piece | None, files: Files) -> Piece | None:
    """The function that is the user's loss or optimizer, or the call that built it.

    `passed` is the expression that the user's call of `parity.check` has for it.
    """
    built = files.find(origins.made(given).calls) if is_model(given) else definition(given, files)
    found = built or (passed and flow.origin(passed))
    return found if found and isinstance(found.node, (ast.Call, *FUNCTIONS)) else None


def use_loss(loss: Piece, code: str) -> tuple[Way, bool]:
    """The edit that computes the loss by this code, and whether it leaves out no other term."""
    if loss.is_call:
        return Way(templates.rewritten(loss, f"lambda output, target: {code}"), loss), True
    returned = [loss.node.body] if isinstance(loss.node, ast.Lambda) else _returned(loss)
    parameters = [each.arg for each in loss.node.args.args]
    if len(returned) != 1 or len(parameters) != 2:
        raise NoEdit
    value = loss.at(returned[0])
    patch = templates.rewritten(value, code, dict(zip(("output", "target"), parameters, strict=True)))
    return Way(patch, value), value.is_call


def set_loss_arguments(loss: Piece, module: Any, arguments: dict[str, Any]) -> Way:
    """Change the constructor of a stock loss."""
    parameters = signatures.parameters(module.__class__)
    if not (loss.is_call and arguments.keys() <= set(parameters)):
        raise NoEdit
    return Way(_with_arguments(loss, parameters, arguments), loss)


def optimizer_calls(factory: Piece) -> list[Piece]:
    return [call for call in _stock_calls(factory) if "lr_scheduler" not in _callee(call)]


def _only_optimizer(factory: Piece) -> Piece:
    if len(calls := optimizer_calls(factory)) != 1:
        raise NoEdit
    return calls[0]


def same_optimizer(factory: Piece, fix: UseOptimizer) -> Iterator[Way]:
    """Keep the user's class, and give it Keras's numbers. That is enough wherever the two formulas are the same."""
    call = _only_optimizer(factory)
    if not isinstance(fix.arguments["lr"], float):
        return
    if _callee(call).startswith("parity.optim."):  # its groups of parameters stay as they are
        if isinstance(call.node.func, ast.Attribute) and call.node.func.attr != fix.name:
            yield Way(Patch([layout.rename_attribute(call.callee, fix.name)]), call)
        for wanted in ({"lr": fix.arguments["lr"]}, dict(fix.arguments)):
            yield Way(_with_arguments(call, ("params", "lr"), wanted), call)
        return
    cls = signatures.optimizer(names.last_name(call.node.func))
    if cls is not None and cls.__name__.lower() == fix.name.lower():
        parameters = signatures.parameters(cls)
        renamed = {key if key in parameters else _TORCH_NAMES.get(key): value for key, value in fix.arguments.items()}
        arguments = {str(key): value for key, value in renamed.items() if key in parameters}
        for wanted in ({"lr": arguments["lr"]}, arguments):
            yield Way(_with_arguments(call, parameters, wanted), call)


def use_optimizer(factory: Piece, fix: UseOptimizer) -> tuple[Way, bool]:
    """The edit that makes the optimizer of `parity.optim`, and whether the factory does nothing besides."""
    call = _only_optimizer(factory)
    if fix.groups or not fix.is_complete or (first := layout.argument(call, "params", ("params",))) is None:
        raise NoEdit
    arguments = "".join(f", {key}={value!r}" for key, value in fix.arguments.items())
    patch = templates.rewritten(call, f"parity.optim.{fix.name}(parameters{arguments})", {"parameters": first})
    schedulers = [each for each in _stock_calls(factory) if each != call]
    for scheduler in schedulers:  # the new optimizer has Keras's schedule
        if (inner := layout.argument(scheduler, "optimizer", ("optimizer",))) is None:
            raise NoEdit
        patch |= templates.rewritten(scheduler, "x", {"x": inner})
    calls = sum(isinstance(node, ast.Call) for node in ast.walk(factory.node))
    return Way(patch, call), isinstance(first.node, ast.Name) and calls == 1 + len(schedulers)


def _returned(function: Piece) -> list[Any]:
    return [node.value for node in names.own_nodes(function.node) if isinstance(node, ast.Return) and node.value]


def _callee(call: Piece) -> str:
    return names.qualified(call.callee) or ""


def _stock_calls(factory: Piece) -> list[Piece]:
    calls = (factory.at(node) for node in ast.walk(factory.node) if isinstance(node, ast.Call))
    return [call for call in calls if _callee(call).startswith(("torch.optim.", "parity.optim."))]


def _with_arguments(call: Piece, parameters: tuple[str, ...], arguments: dict[str, Any]) -> Patch:
    patch = Patch()
    for name, value in arguments.items():
        if (given := layout.argument(call, name, parameters)) is None:
            patch |= {layout.add_keyword(call, name, templates.literal(value))}
        elif ast.unparse(flow.origin(given).node) != repr(value):
            patch |= settings.assigned(given, Setting(name, value))
    return patch
