"""The API server's client, the informer cache, and the writes of child objects."""
