"""The context model, which scores phrase pairs and translations given the source sentence."""
