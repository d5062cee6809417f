"""Learning by the gradient of net return, taken straight through the market's rules."""
