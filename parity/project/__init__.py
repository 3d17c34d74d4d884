"""Find pairs of models in files and check them, with Keras in a worker process."""
