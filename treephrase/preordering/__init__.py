"""Source-side pre-ordering and source annotations."""
