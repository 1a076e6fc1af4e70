"""How a model and its inputs are walked, copied, hashed and flattened."""
