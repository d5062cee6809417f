"""Training a policy: the workers that act, the algorithms that learn, and the loop that takes turns between them."""
