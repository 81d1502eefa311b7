"""lab warmstart: teach a model an environment by imitation."""
