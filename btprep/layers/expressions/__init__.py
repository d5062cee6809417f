"""Feature expressions: `syntax` reads them, `nodes` joins them into one graph, and `program` runs it."""
