"""One module for each kind of finding. `base` is the interface, and `catalogue` lists them."""
