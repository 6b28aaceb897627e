"""Putting adapters into a model and taking them out, with all that trains beside them."""
