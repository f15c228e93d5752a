"""Neural model components and their trainer."""
