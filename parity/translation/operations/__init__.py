"""The translators of raw operations. Each gets a `Writer`, the kind, and the arguments in `program/vocabulary.py`."""
