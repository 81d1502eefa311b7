"""lab check: try a preset on this machine before a long job."""
