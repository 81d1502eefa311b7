"""lab report: one page with runs' curves and each method's credit."""
