"""The translators of stock layers, one file for each family. Each gets a `Writer` and a `Layer`."""
