"""Give a translation the shape of code that a person would keep, write it to a file, and check that file.

    lines ──nest──▶ blocks ──fold repeats──▶ classes ──name and render──▶ file ──▶ the same check as any port's

Start at `porting.py`. `module.py` runs the stages: `blocks.py`, `repeats.py`, `classes.py` and `statements.py`.
"""
