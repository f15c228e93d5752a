"""JIT compilation, ragged and string arrays, hashing, executors, caching and file input."""
