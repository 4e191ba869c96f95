"""Schedules and machine code for a CPU."""
