"""Thirty real architectures, at sizes small enough to check thousands of times."""

from tests.mutation.models import images, sequences, tables

MODELS = {build.__name__: build for module in (images, sequences, tables) for build in module.MODELS}
