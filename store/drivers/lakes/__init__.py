"""Delta, Iceberg and Hudi: folders of Parquet files, of which a log says which count."""
