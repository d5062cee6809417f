"""Trading one bar at a time: with a `Trader`, in a backtrader Cerebro, or as an exported model."""
