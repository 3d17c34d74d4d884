"""Turn measured disagreements into named causes and fixes."""
