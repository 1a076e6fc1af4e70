"""How each precision changes a model.

A precision's line in `toolkit.base.precisions` names its recipe, which is a file here with a class
called `Recipe`. `recipes.prepare` applies it, for sweeps, `tk.inference` and `repair` alike.
"""
