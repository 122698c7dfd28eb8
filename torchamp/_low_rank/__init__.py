"""Spiked matrices and tensors: their models, their data, and their layer."""
