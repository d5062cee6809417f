"""The `Strategy` protocol, and the policies, rules, forecasters and ensembles that keep it."""
