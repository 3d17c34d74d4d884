import os

os.environ["PARITY_STRICT"] = "1"  # a rule that raises must fail a test, in the command's process too
