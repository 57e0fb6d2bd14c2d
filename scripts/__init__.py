"""Development scripts. A package, so that they share modules and tests can import them."""
