import gc
import os

os.environ["PARITY_STRICT"] = "1"  # a rule that raises must fail a test, in the command's process too
if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores are the other workers'
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTEROP_THREADS"):
        os.environ.setdefault(name, "1")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk both frameworks
    gc.set_threshold(20_000)
