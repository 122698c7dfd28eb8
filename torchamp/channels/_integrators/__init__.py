"""Numerical methods for ln Z_out and its derivatives, where a channel has no closed form."""
