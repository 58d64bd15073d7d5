"""What keeps one HTTP client from costing the others, for the runtime and the gateway alike.

It imports only the standard library, as the gateway's image has none of the runtime's.
"""
