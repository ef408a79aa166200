"""New Parquet parts, and the rows that go into them."""
