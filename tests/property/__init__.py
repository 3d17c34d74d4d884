"""Random twins, right and with one planted fault. docs/accuracy.md has the method and the results."""
