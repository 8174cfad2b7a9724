"""Monitoring configuration. This file lets the package load Jaeger's as a resource."""
