"""Tables over tables."""
