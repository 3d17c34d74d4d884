"""Which PyTorch tensor holds which Keras weight, and which value stands for which."""
