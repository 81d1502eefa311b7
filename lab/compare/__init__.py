"""lab compare: train scripts over several seeds, and tell differences from noise."""
