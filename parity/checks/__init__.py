"""Replay a recording on the PyTorch model and measure the distances."""
