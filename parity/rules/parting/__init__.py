"""Explain a step by its code: find where the two programs part, and try the small changes that this suggests.

keras_code.py     Keras's side of the step, one operation at a time, with the value of each
alignment.py      which operations of the two sides still give the same values, and which have parted
candidates.py     changes to one PyTorch operation: a constant, its function, an operand, or none of it
transcription.py  Keras's parted operations, as PyTorch code that takes the place of a value
fitting.py        a constant that is solved for
search.py         tries them, the likeliest first
naming.py         the rule and the words for a change that works
listing.py        the two pieces of code side by side
"""
