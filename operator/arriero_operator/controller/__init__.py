"""The control loop: watches, the work queue, and the reconcile with its stages."""
