"""The step that joins a strategy to the market's rules, and the loops over it that run along many bars."""
