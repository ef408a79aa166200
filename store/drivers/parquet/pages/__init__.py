"""Cutting large pages into small ones on their way to pyarrow, which holds a page whole.

By default DuckDB writes pages of 100 MiB, and a column of lists as one page. pyarrow puts 1,024
images in one page, however large they are.
"""
