"""ALFWorld (Shridhar et al., 2021): its game files, two engines, a solver and a generator."""
