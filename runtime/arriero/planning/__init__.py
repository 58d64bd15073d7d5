"""What each backend can do, and what a model needs on given hardware. Imports no framework."""
