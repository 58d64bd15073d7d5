"""The HTTP listener of the runtime and the gateway: limits on connections, time and memory.

It needs only the standard library, as the gateway's image lacks the runtime's dependencies.
"""
