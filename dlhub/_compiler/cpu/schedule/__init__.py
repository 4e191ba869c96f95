"""Schedules for functions that come without one."""
