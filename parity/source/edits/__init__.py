"""Turn findings into edits of the user's own text, and keep those that a second check bears out.

`offers.py` is where a check's result comes in, and `loop.py` is where the edits are tried. In between:

fix      what a rule has found, such as another argument for one operation of the graph
change   one thing that a fix does to the graph (`changes.py`)
way      one way to write a change into the source, as a patch of replacements (`text.py`)
offer    one way for each change of a fix, which together make an edit (`proposals.py`)

The files `torch_*.py` and `keras_*.py` know how each framework's code is written. The others know only Python.
"""
