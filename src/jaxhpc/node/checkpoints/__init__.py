"""Training that survives eviction."""
