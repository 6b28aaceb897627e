"""A model's layers: finding them, reading their weights, and computing with an adapter."""
