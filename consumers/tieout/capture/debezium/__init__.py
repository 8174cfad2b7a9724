"""Reads Debezium's change envelopes, and puts their changes in order."""
