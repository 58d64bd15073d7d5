"""Text that a replica and the gateway must write, or recognize, alike."""

KEY_ADVICE = (
    "The API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
)

# Claude Code starts its system prompt with this line. It differs in each request, so it would
# keep the whole conversation out of the prefix cache, and move it from replica to replica.
BILLING_PREFIX = "x-anthropic-billing-header:"
