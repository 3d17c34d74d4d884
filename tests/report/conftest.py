import pytest

from parity.report.data import Copy, Count, Curves, Finding, Layer
from parity.report.report import Report

EVIDENCE = "Checked Keras's weights on 8 rows."
COUNTS = {"keras": Count(109_386, 0), "torch": Count(109_386, 0)}


@pytest.fixture
def match():
    copies = (Copy("dense/kernel", "body.0.weight", "transposed"), Copy("dense/bias", "body.0.bias", "as is"))
    layer = Layer("dense", "Dense", "body.0", Count(109_386), Count(109_386), copies, 2.4e-7, 1.21)
    return Report(
        "mlp",
        "match",
        evidence=EVIDENCE,
        parameters=COUNTS,
        layers=(layer,),
        error=2.4e-7,
        multiple=1.21,
        limit=10,
        training=Curves((2.3, 2.1, 1.8), (2.3, 2.1, 1.8)),
    )


@pytest.fixture
def mismatch(tmp_path, monkeypatch):
    """One cause in three layers, two of them on one source line, then another cause."""
    monkeypatch.chdir(tmp_path)
    epsilons = [
        Finding(
            "norm-epsilon",
            f"bn_{n}",
            f"body.{n}",
            "Keras has epsilon=0.001, PyTorch has eps=1e-05",
            "pass eps=0.001",
            verified=True,
            measured=f"worst at [0, {n}]: keras 1.70769, torch 1.71042",
            file=str(tmp_path / "src" / "port.py"),
            line=line,
        )
        for n, line in enumerate([12, 12, 20])
    ]
    return Report(
        "tabular",
        "mismatch",
        evidence=EVIDENCE,
        parameters=COUNTS,
        findings=(*epsilons, Finding("loss-reduction", None, None, "PyTorch sums the loss", 'pass reduction="mean"')),
        notes=(Finding("dead-layer", "relu", None, "it outputs only zeros"),),
        waived=(Finding("dropout-rate", "drop", "", "Keras has 0.1, PyTorch has 0.5"),),
        layers=tuple(Layer(f"bn_{n}", "Norm", f"body.{n}", error=3e-3, multiple=3100.4, ok=False) for n in range(3)),
        error=4e-2,
        multiple=3100.4,
        limit=10,
    )


@pytest.fixture
def error():
    return Report("half", "error", reason="models_torch/half.py is missing")


@pytest.fixture
def named():
    """Makes a report in which every string that comes from the user is the given one."""

    def make(name):
        finding = Finding("unexplained", name, name, name, name, measured=name, file=name, line=1)
        layer = Layer(name, name, name, mapping=(Copy(name, name, name),), error=1.0, multiple=99.0, ok=False)
        return Report(name, "mismatch", evidence=name, findings=(finding,), notes=(finding,), layers=(layer,))

    return make
