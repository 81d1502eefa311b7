"""Tools around the training scripts: python -m lab --help."""
