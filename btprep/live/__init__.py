"""A trained agent on one bar at a time: as an object, as a backtrader strategy, and as a SavedModel."""
