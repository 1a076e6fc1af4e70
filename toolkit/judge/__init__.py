"""The float64 reference, the rounding floor and the verdict."""
