"""The stages of one trial, and the row that they make."""
