"""Replay a pass on the PyTorch graph, and measure how far values, gradients and updates are from Keras's."""
