"""Judge one mutant twice, by brute force and by the checker, and let the fix loop try to restore it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

import parity
from parity.project.mending import mend_port
from parity.recomputing.files import Recomputed
from parity.recording import file
from tests.mutation.mutants import mutants, without_initialize
from tests.mutation.oracle import Oracle, built


@dataclass(frozen=True)
class Result:
    model: str
    kind: str
    lines: list[int]
    column: int
    old: str
    new: str
    difference: str | None  # what brute force found
    is_rearranged: bool  # it is the same model, but holds the weights in other places
    has_spare_bias: bool  # the same function with one bias more, which the report has a note on
    verdict: str
    rules: list[str]
    is_cited: bool  # a finding has the mutated line
    is_cited_first: bool
    is_located: bool  # a finding has that line, or its edit changes it
    is_restored: bool  # to a match
    is_harmed: bool  # to a match, and brute force still finds a difference


class Port:
    """A folder that `porting.prepare` has filled."""

    def __init__(self, folder):
        self.name, self._folder, self.source = folder.name, folder, without_initialize((folder / "port.py").read_text())
        self._data = dict(np.load(folder / "data.npz"))
        self.oracle = Oracle(self.source, self._data)

    @cached_property
    def mutants(self):
        return list(mutants(self.source))

    @cached_property
    def _recording(self):
        return Recomputed(file.read(self._folder / "keras.parity"))

    def mended(self, text):
        path = self._folder / "mutant.py"
        path.write_text(text)
        training = {"torch_loss": f"{path}:loss", "torch_optimizer": f"{path}:optimizer"}
        return mend_port(path, self._recording, **(training if "targets" in self._data else {}))

    def judged(self, mutant):
        difference, mended = self.oracle.difference(mutant.text), self.mended(mutant.text)
        report = mended.before[0]
        is_rearranged = bool(difference) and report.ok and self._is_rearranged(mutant.text)
        has_spare_bias = difference == "parameters" and report.ok and self._has_spare_bias(mutant.text, report)
        cited = [finding.line in mutant.lines for finding in report.findings]
        spans = [finding.edit.span for finding in report.findings if finding.edit]
        texts = [new.decode() for _, new in mended.files.values()] if mended.after[0].ok else []
        return Result(
            *(self.name, mutant.kind, mutant.lines, mutant.column, mutant.old, mutant.new),
            difference=None if is_rearranged or has_spare_bias else difference,
            is_rearranged=is_rearranged,
            has_spare_bias=has_spare_bias,
            verdict=report.verdict,
            rules=[finding.rule for finding in report.findings],
            is_cited=any(cited),
            is_cited_first=any(cited[:1]),
            is_located=any(cited) or any(span.line <= line <= span.end_line for span in spans for line in mutant.lines),
            is_restored=bool(texts),
            is_harmed=any(self.oracle.difference(text) and not self._is_rearranged(text) for text in texts),
        )

    def _is_rearranged(self, text):
        """Two layers of one shape may change places. `copy_weights` proposes how, and brute force tests that."""
        return self.oracle.difference(text, self._fill) is None

    def _has_spare_bias(self, text, report):
        """A bias before a batch norm, or an LSTM's second one. It must add parameters, and change no result."""
        port, mutant = (
            sum(each.numel() for each in built(source)[1].parameters() if each.requires_grad)
            for source in (self.source, text)
        )
        is_noted = any(note.rule in ("folded-bias", "second-bias") for note in report.notes)
        return is_noted and mutant > port and not {"outputs", "training"} & {*self.oracle.differences(text, self._fill)}

    def _fill(self, model, size, _):
        if not hasattr(model, "copied"):
            parity.copy_weights(self._folder / "drawn.parity", model.float())
            model.copied = {name: each.clone() for name, each in model.double().state_dict().items()}
        model.load_state_dict({name: each * size for name, each in model.copied.items()})
