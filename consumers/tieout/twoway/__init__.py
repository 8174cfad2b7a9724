"""Tables that both sides write."""
