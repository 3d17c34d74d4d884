"""What PyTorch lacks. A port gets a copy of each definition here that its code names, without the annotations.

These files are read and never imported. A definition with "2d" in its name also serves for one and three dimensions.
Its docstring is the reason that the port gives for having it.
"""
