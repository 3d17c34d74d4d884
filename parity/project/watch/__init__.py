"""`parity check --watch`: check again at each save, with the verdict that a cold run gives. Start at `loop.py`."""
