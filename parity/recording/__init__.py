"""What the Keras side did, as plain NumPy arrays and JSON."""
