"""Arrays by what their values and positions stand for, as joining and assigning need them."""
