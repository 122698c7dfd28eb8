"""Spatially coupled generalised linear models: their design, their sampler and their layer."""
