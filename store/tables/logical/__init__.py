"""Types whose values mean more than the numbers or bytes that hold them."""
