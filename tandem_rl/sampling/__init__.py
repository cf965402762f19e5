"""The sampler: continuous batching, the decode loop and the cache."""
