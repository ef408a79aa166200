"""New datasets: their metadata in each format, and copying values into them."""
