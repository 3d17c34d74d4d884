"""Say in PyTorch what each Keras layer and raw operation computes. Start at `lowering.py`.

The result is a flat list of lines of code, each of which assigns fresh variables. `source/port/` gives it a shape.
This package only writes text, and imports neither framework.

A translator gets the `Writer` as `w`, and writes its code as f-strings. There, `"text" * flag` is the text if the flag
is true, and nothing otherwise.
"""
