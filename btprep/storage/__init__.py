"""Saved runs, and the migration of those that earlier releases saved."""
