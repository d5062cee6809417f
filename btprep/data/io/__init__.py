"""Reading price files as vendors and spreadsheets write them."""
