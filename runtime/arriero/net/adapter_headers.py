"""How the gateway names an adapter to a replica. docs/gateway.md describes the protocol."""

REQUEST_HEADER = "Arriero-Adapter"
"""An adapter's name, or NO_ADAPTER. It takes the place of the body's `model`."""
NO_ADAPTER = "-"
"""The model under the served name. No adapter's name starts like this."""

PHASE_HEADER = "Arriero-Adapter-Phase"
"""On the response to a request for an adapter. Without READY, the adapter has not answered."""
READY, LOADING, FAILED, MISSING = "Ready", "Loading", "Failed", "Missing"
