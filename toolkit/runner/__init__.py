"""Planning a sweep and running its trials in worker processes."""
