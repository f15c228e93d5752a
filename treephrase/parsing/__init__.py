"""The commands that run, score and train parsers, and the interfaces to external parsers and user-supplied trees."""
