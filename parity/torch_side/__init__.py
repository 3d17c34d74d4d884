"""The only package that imports PyTorch, apart from `parity.optim`."""
