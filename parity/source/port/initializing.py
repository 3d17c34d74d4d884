"""Write the function that draws a port's first weights as Keras does.

Each kind of module gets the rule that most of its instances have. The others are named one by one.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from parity.recording.data import TRUNCATED, Initial
from parity.torch_side.written import Place
from parity.translation.code import rounded_to
from parity.translation.lines import Stored

_short = partial(rounded_to, 4)
_NEUTRAL = {"weight": "nn.init.ones_({})", "bias": "nn.init.zeros_({})"}  # how a norm starts
_UNSET = {"weight_ih": "nn.init.xavier_uniform_({})", "weight_hh": "nn.init.orthogonal_({})"}  # helpers draw none


def initialize(
    places: Mapping[str, Place], stored: Mapping[str, Stored], initial: Sequence[Initial | None]
) -> str | None:
    """`places` are the parameters of stock modules and helpers, by key. None if PyTorch's own draws are Keras's."""
    rules = {key: _rule(place, initial[stored[key].weights[0]]) for key, place in places.items() if key in stored}
    usual: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for key, rule in rules.items():
        usual[places[key].kind, places[key].name].update([] if rule is None else [rule])
    chosen = {slot: counts.most_common(1)[0][0] if counts else _fallback(*slot) for slot, counts in usual.items()}
    lines, branch = [], "if"
    for body, kinds in _by_kind(chosen, places).items():
        lines += [f"  {branch} isinstance(module, ({', '.join(kinds)})):", body]
        branch = "elif"
    lines = [" for module in model.modules():", *lines] if lines else []
    others = defaultdict(list)
    for key, rule in rules.items():
        if rule is not None and rule != chosen[places[key].kind, places[key].name]:
            others[rule or _NEUTRAL[places[key].name]].append(key)
    for rule, keys in others.items():
        if len(keys) == 1:
            lines.append(" " + rule.format(f"model.get_parameter({keys[0]!r})"))
        else:
            lines += [f" for name in {keys}:", "  " + rule.format("model.get_parameter(name)")]
    head = ["def initialize(model):", ' """Draw the first weights as Keras does."""']
    return "\n".join([*head, *lines, " return model"]) if lines else None


def _by_kind(chosen: dict[tuple[str, str], str], places: Mapping[str, Place]) -> dict[str, list[str]]:
    """The kinds of module that need the same statements, with subclasses before their bases."""
    having = Counter((place.kind, place.name) for place in places.values())
    modules = Counter(kind for kind, _ in {(place.kind, key.rpartition(".")[0]) for key, place in places.items()})
    depths = {place.kind: place.depth for place in places.values()}
    rules: dict[tuple[tuple[str, str], ...], list[str]] = defaultdict(list)
    for kind in sorted(depths, key=lambda kind: -depths[kind]):
        if own := tuple((name, rule) for (other, name), rule in chosen.items() if other == kind and rule):
            rules[own].append(kind)
    bodies = {}
    for own, kinds in rules.items():
        lines = []
        for name, rule in own:
            is_optional = any(having[kind, name] < modules[kind] for kind in kinds)
            test = f"module.{name}" if name == "bias" else f"getattr(module, {name!r}, None)"
            lines.append("   " + f"if {test} is not None: " * is_optional + rule.format(f"module.{name}"))
        bodies["\n".join(lines)] = kinds
    return bodies


def _fallback(kind: str, name: str) -> str:
    """The rule where Keras's is not known. Only the helpers that leave their weights empty need one."""
    if kind == "EinsumLinear":
        return "nn.init.zeros_({})" if name == "bias" else "nn.init.xavier_uniform_({})"
    return "" if kind.startswith("nn.") else _UNSET.get(name, "")


def _rule(place: Place, initial: Initial | None) -> str | None:
    """The statement that draws a weight, with braces for it. Empty where the module does so, and None if unknown."""
    if initial is None:
        return None
    mean, deviation = initial.mean, initial.deviation
    if initial.kind == "forget gate":
        return "open_forget_gate_({})"
    if initial.kind == "constant":
        is_neutral = mean == (place.name == "weight") and "Norm" in place.kind
        simple = {0.0: "nn.init.zeros_({})", 1.0: "nn.init.ones_({})"}
        return "" if is_neutral else simple.get(mean, f"nn.init.constant_({{}}, {_short(mean)})")
    if initial.kind == "orthogonal":
        return "nn.init.orthogonal_({})" if initial.gain == 1 else f"nn.init.orthogonal_({{}}, {_short(initial.gain)})"
    if not mean and len(place.shape) > 1 and (formula := _by_fans(initial, place.shape)):
        return formula
    if initial.kind == "uniform":
        return f"nn.init.uniform_({{}}, {_short(mean - deviation * 3**0.5)}, {_short(mean + deviation * 3**0.5)})"
    if initial.kind == "normal":
        return f"nn.init.normal_({{}}, {f'{_short(mean)}, ' if mean else ''}std={_short(deviation)})"
    std = deviation / TRUNCATED
    settings = map(_short, (mean, std, mean - 2 * std, mean + 2 * std))
    return f"nn.init.trunc_normal_({{}}, {', '.join(map(str, settings))})"


def _by_fans(initial: Initial, shape: Sequence[int]) -> str | None:
    """A rule that holds for a layer of any size."""
    fans: dict[str, float] = {"in": math.prod(shape[1:]), "out": shape[0] * math.prod(shape[2:])}
    for fan, count in {"average": sum(fans.values()) / 2, **fans}.items():
        scale = initial.deviation**2 * count
        if round(scale, 6) not in (1, 2) or (fan == "average" and round(scale) == 2):
            continue
        if initial.kind == "truncated":
            return f"truncated_normal_({{}}, scale={round(scale)}{f', fan={fan!r}' * (fan != 'in')})"
        if fan == "average":
            return f"nn.init.xavier_{initial.kind}_({{}})"
        options = ", mode='fan_out'" * (fan == "out") + ", nonlinearity='linear'" * (round(scale) == 1)
        return f"nn.init.kaiming_{initial.kind}_({{}}{options})"
    return None
