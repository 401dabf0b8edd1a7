"""Replaying a grid of configurations, and finding the cheapest that meets an SLA."""
