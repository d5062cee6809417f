"""What decides the positions: the `Strategy` protocol, and the policies that keep it."""
