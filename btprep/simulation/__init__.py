"""The cache of a strategy's features, and the loops that trade a strategy or known positions along many bars."""
