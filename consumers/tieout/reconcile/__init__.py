"""Compare source and replica, confirm what differs, and repair it."""
