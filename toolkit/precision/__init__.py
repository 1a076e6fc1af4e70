"""How each precision changes a model."""
