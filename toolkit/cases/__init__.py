"""What to run: `Case`, the built-in families and suites, and case files."""
