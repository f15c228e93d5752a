"""Device selection, numba compilation and safetensors files."""
