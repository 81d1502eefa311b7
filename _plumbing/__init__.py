"""What the backbone and a run need, and a reader of a method need not open."""
