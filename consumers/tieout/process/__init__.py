"""Commands, their replies, and the mediator."""
