"""Signals that are the output of a random network: their model, data and layer."""
