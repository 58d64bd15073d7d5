"""Several hosts that serve one model. Tensors move by the framework; all else moves here."""
