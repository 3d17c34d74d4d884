"""Write `loss()`: a stock module where one is equal, and otherwise a function of the output and the target."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from parity.recording.blueprint import Loss
from parity.translation.code import Text
from parity.translation.lines import Var

_ALIASES = {"mse": "meansquarederror", "mae": "meanabsoluteerror", "kld": "kldivergence"}
_MODULES = {
    "F.cross_entropy": "nn.CrossEntropyLoss",
    "F.mse_loss": "nn.MSELoss",
    "F.l1_loss": "nn.L1Loss",
    "F.huber_loss": "nn.HuberLoss",
    "F.binary_cross_entropy": "nn.BCELoss",
    "F.binary_cross_entropy_with_logits": "nn.BCEWithLogitsLoss",
}


@dataclass
class Term:
    """One output's share of the loss. `output`, `target` and `mask` are code."""

    loss: Loss
    like: Var
    output: str
    target: str
    mask: str | None
    lacks: str | None  # the softmax or sigmoid that the port leaves out
    own: str | None  # the name of the function that the user's own loss has become


def loss_function(terms: list[Term], added: str | None, parameters: str) -> str:
    """`added` is code for what the model adds to its loss."""
    parts = [_weighted(term) for term in terms] + ([added] if added else [])
    if len(parts) == 1 and (module := _as_module(parts[0])):
        return f"def loss():\n return {module}"
    if len(parts) > 1:
        names = [f"term{n + 1}" for n in range(len(parts) - bool(added))]
        body = [f"{name} = {part}" for name, part in zip(names, parts, strict=False)]
        body.append(f"return {' + '.join([*names, *parts[len(names) :]])}")
    else:
        body = [f"return {parts[0]}"]
    return "\n".join([f"def loss():\n def compute({parameters}):", *(f"  {line}" for line in body), " return compute"])


def _as_module(code: str) -> str | None:
    call: Any = ast.parse(code, mode="eval").body
    if not (isinstance(call, ast.Call) and list(map(ast.unparse, call.args)) == ["output", "target"]):
        return None
    module = _MODULES.get(ast.unparse(call.func))
    return module and f"{module}({', '.join(map(ast.unparse, call.keywords))})"


def _weighted(term: Term) -> str:
    output, target, like = term.output, term.target, term.like
    dim = like.dim(-1) if like.rank else 0
    if term.mask and like.rank > 2:
        moved = f".movedim({dim}, -1)" * (dim != -1)
        output, target, dim = f"{output}{moved}[{term.mask}]", f"{target}[{term.mask}]", -1
    code = _Formulas(term, output, target, dim).mean()
    if term.loss.config.get("reduction") == "sum":  # Keras averages over the last axis, and sums only what is left
        code = f"({code}) * {output}.select({dim}, 0).numel()"
    return code if term.loss.weight == 1 else f"{float(term.loss.weight)} * ({code})"


class _Formulas:
    """Code for the mean of a loss. `dim` is the axis that Keras has last, `o` the output and `t` the target."""

    def __init__(self, term: Term, output: str, target: str, dim: int) -> None:
        self._term, self._dim, self._config = term, dim, term.loss.config
        self._rank = 2 if term.mask and term.like.rank > 2 else term.like.rank
        self._scores, self._raw_target = output, target
        head = {"softmax": f".softmax({dim})", "sigmoid": ".sigmoid()"}.get(term.lacks or "", "")
        self._output = output + head
        self._target = target if term.loss.target_rank in (None, term.like.rank) else f"{target}.view_as({output})"

    def _number(self, name: str, default: float) -> float:
        return float(self._config.get(name, default))

    def mean(self) -> str:
        term, o, t, dim = self._term, self._output, self._target, self._dim
        if term.own:
            o, t = (
                f"{each}.movedim({dim}, -1)" if dim != -1 and self._rank > 2 else each for each in (o, self._raw_target)
            )
            target = t if term.loss.target_rank in (None, term.like.rank) else self._raw_target
            return f"{term.own}({target}.to({self._scores}.dtype), {o}).mean()"
        signs = f"torch.where({t} == 0, -1, {t})"
        name = term.loss.name.lower().replace("_", "")
        forms: dict[str, Callable[[], str]] = {
            "meansquarederror": lambda: f"F.mse_loss({o}, {t})",
            "meanabsoluteerror": lambda: f"F.l1_loss({o}, {t})",
            "huber": lambda: f"F.huber_loss({o}, {t}{_option('delta', self._number('delta', 1), 1)})",
            "meanabsolutepercentageerror": lambda: f"100 * (({t} - {o}).abs() / {t}.abs().clamp(min=1e-7)).mean()",
            "meansquaredlogarithmicerror": lambda: (
                f"F.mse_loss({o}.clamp(min=1e-7).log1p(), {t}.clamp(min=1e-7).log1p())"
            ),
            "logcosh": lambda: f"(torch.logaddexp({o} - {t}, {t} - {o}) - math.log(2)).mean()",
            "hinge": lambda: f"F.relu(1 - {signs} * {o}).mean()",
            "squaredhinge": lambda: f"F.relu(1 - {signs} * {o}).square().mean()",
            "categoricalhinge": lambda: f"F.relu(((1 - {t}) * {o}).amax({dim}) - ({t} * {o}).sum({dim}) + 1).mean()",
            "cosinesimilarity": lambda: (
                f"-F.cosine_similarity({o}, {t}, dim={term.like.dim(int(self._number('axis', -1)))}).mean()"
            ),
            "poisson": lambda: f"F.poisson_nll_loss({o}, {t}, log_input=False, eps=1e-7)",
            "kldivergence": lambda: (
                f"F.kl_div({o}.clamp(1e-7, 1).log(), {t}.clamp(1e-7, 1), reduction='none').sum({dim}).mean()"
            ),
            "dice": lambda: self._overlap(f"2 * {self._sum(f'{t} * {o}')}", f"{self._sum(t)} + {self._sum(o)}"),
            "tversky": self._tversky,
            "binarycrossentropy": self._binary,
            "binaryfocalcrossentropy": self._binary_focal,
            "categoricalcrossentropy": self._categorical,
            "categoricalfocalcrossentropy": self._categorical_focal,
            "sparsecategoricalcrossentropy": self._sparse,
        }
        form = forms.get(_ALIASES.get(name, name))
        return form() if form else f"not_ported({Text(f'the loss {term.loss.name}')}, {o}, {t})"

    def _by_class(self, code: str) -> str:
        """PyTorch takes the classes on axis 1."""
        return code if self._rank == 2 or self._dim == 1 else f"{code}.movedim({self._dim}, 1)"

    @property
    def _logs(self) -> str:
        """Scores whose softmax is the output."""
        is_softmax = self._term.lacks == "softmax" or self._config.get("from_logits")
        return self._by_class(self._scores if is_softmax else f"{self._output}.clamp(min=1e-30).log()")

    def _categorical(self) -> str:
        smoothing = _option("label_smoothing", self._number("label_smoothing", 0), 0)
        return f"F.cross_entropy({self._logs}, {self._by_class(self._target)}{smoothing})"

    def _sparse(self) -> str:
        target = self._raw_target + ".squeeze(-1)" * (self._term.loss.target_rank == self._term.like.rank)
        options = _option("label_smoothing", self._number("label_smoothing", 0), 0)
        options += _option("ignore_index", int(self._number("ignore_class", -100)), -100)
        return f"F.cross_entropy({self._logs}, {target}{options})"

    def _smoothed(self, classes: Any) -> str:
        smoothing = self._number("label_smoothing", 0)
        return f"({self._target} * {1 - smoothing:.12g} + {smoothing} / {classes})" if smoothing else self._target

    def _binary(self) -> str:
        if self._term.lacks == "sigmoid" or self._config.get("from_logits"):
            return f"F.binary_cross_entropy_with_logits({self._scores}, {self._smoothed(2)})"
        return f"F.binary_cross_entropy({self._output}, {self._smoothed(2)})"

    def _binary_focal(self) -> str:
        o, t = self._output + ".sigmoid()" * bool(self._config.get("from_logits")), self._smoothed(2)
        alpha = self._number("alpha", 0.25)
        balance = f" * ({t} * {alpha} + (1 - {t}) * {1 - alpha:.12g})" * bool(self._config.get("apply_class_balancing"))
        entropy = f"F.binary_cross_entropy({o}.clamp(1e-7, 1 - 1e-7), {t}, reduction='none')"
        return f"(({t} + {o} - 2 * {t} * {o}) ** {self._number('gamma', 2)} * {entropy}{balance}).mean()"

    def _categorical_focal(self) -> str:
        shares = self._output + f".softmax({self._dim})" * bool(self._config.get("from_logits"))
        o, t = f"{shares}.clamp(1e-7, 1 - 1e-7)", self._smoothed(int(self._term.like.shape[-1]))
        alpha, gamma = self._number("alpha", 0.25), self._number("gamma", 2)
        return f"-{alpha} * ((1 - {o}) ** {gamma} * {t} * {o}.log()).sum({self._dim}).mean()"

    def _sum(self, code: str) -> str:
        axis = self._config.get("axis")
        return f"({code}).sum({'' if axis is None else self._term.like.dims(axis)})"

    def _overlap(self, shared: str, whole: str) -> str:
        return f"(1 - {shared} / ({whole} + 1e-7)).mean()"

    def _tversky(self) -> str:
        o, t, alpha, beta = self._output, self._target, self._number("alpha", 0.5), self._number("beta", 0.5)
        shared = self._sum(f"{t} * {o}")
        return self._overlap(
            shared, f"{shared} + {alpha} * {self._sum(f'(1 - {t}) * {o}')} + {beta} * {self._sum(f'{t} * (1 - {o})')}"
        )


def _option(name: str, value: float, default: float) -> str:
    return "" if value == default else f", {name}={value}"
