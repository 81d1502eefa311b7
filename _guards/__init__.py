"""What stops a run, or warns its user, before work is lost."""
