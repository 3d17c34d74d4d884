"""The stages of a check in their order, from a recording and a PyTorch model to a report."""
