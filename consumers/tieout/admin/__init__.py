"""Set-up, status and recovery: what an operator asks for."""
