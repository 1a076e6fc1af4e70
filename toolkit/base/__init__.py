"""What every other package shares: errors, settings, limits and names. It never imports torch."""
