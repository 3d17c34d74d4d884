"""Turn findings into edits of the user's own text, and keep those that a second check bears out.

`offers.py` is where a check's result comes in, and `loop.py` is where the edits are tried.
"""
