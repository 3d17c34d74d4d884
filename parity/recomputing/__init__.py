"""Keep a file small: leave out the values that PyTorch can compute again, and compute them when it is read.

Start at `files.py`. PyTorch is imported only once a pass is large enough to need it.
"""
