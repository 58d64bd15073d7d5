"""The backend contract, hardware detection, and the backends themselves."""
