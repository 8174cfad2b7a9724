"""The user's handlers: what they declare, and what runs them."""
