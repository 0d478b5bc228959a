"""The asyncio plumbing that the producer, the consumer and the gateway share. It is not for users."""
