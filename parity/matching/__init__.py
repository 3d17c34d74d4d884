"""Pair a Keras pass with a PyTorch graph: which tensor holds which weight, and which value stands for which."""
