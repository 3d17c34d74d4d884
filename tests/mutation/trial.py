"""Judge one mutant twice, by brute force and by the checker, and let the fix loop try to restore it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

import parity
from parity.project.mending import mend_port
from parity.recording import file
from tests.mutation.mutants import mutants
from tests.mutation.oracle import Oracle


@dataclass(frozen=True)
class Result:
    model: str
    kind: str
    line: int
    column: int
    old: str
    new: str
    difference: str | None  # what brute force found
    is_rearranged: bool  # it is the same model, but holds the weights in other places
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
        self.name, self._folder, self.source = folder.name, folder, (folder / "port.py").read_text()
        self._data = dict(np.load(folder / "data.npz"))
        self.oracle = Oracle(self.source, self._data)

    @cached_property
    def mutants(self):
        return list(mutants(self.source))

    @cached_property
    def _recording(self):
        return file.read(self._folder / "keras.parity")

    def mended(self, text):
        path = self._folder / "mutant.py"
        path.write_text(text)
        training = {"torch_loss": f"{path}:loss", "torch_optimizer": f"{path}:optimizer"}
        return mend_port(path, self._recording, **(training if "targets" in self._data else {}))

    def judged(self, mutant):
        difference, mended = self.oracle.difference(mutant.text), self.mended(mutant.text)
        report = mended.before[0]
        is_rearranged = bool(difference) and report.ok and self._is_rearranged(mutant.text)
        cited = [finding.line == mutant.line for finding in report.findings]
        spans = [finding.edit.span for finding in report.findings if finding.edit]
        texts = [new.decode() for _, new in mended.files.values()] if mended.after[0].ok else []
        return Result(
            *(self.name, mutant.kind, mutant.line, mutant.column, mutant.old, mutant.new),
            difference=None if is_rearranged else difference,
            is_rearranged=is_rearranged,
            verdict=report.verdict,
            rules=[finding.rule for finding in report.findings],
            is_cited=any(cited),
            is_cited_first=any(cited[:1]),
            is_located=any(cited) or any(span.line <= mutant.line <= span.end_line for span in spans),
            is_restored=bool(texts),
            is_harmed=any(self.oracle.difference(text) and not self._is_rearranged(text) for text in texts),
        )

    def _is_rearranged(self, text):
        """Two layers of one shape may change places. `copy_weights` proposes how, and brute force tests that."""

        def fill(model, size, _):
            if not hasattr(model, "copied"):
                parity.copy_weights(self._folder / "drawn.parity", model.float())
                model.copied = {name: each.clone() for name, each in model.double().state_dict().items()}
            model.load_state_dict({name: each * size for name, each in model.copied.items()})

        return self.oracle.difference(text, fill) is None
