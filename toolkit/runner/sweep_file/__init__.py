"""Reads sweeps that are written as `.toml` files."""
