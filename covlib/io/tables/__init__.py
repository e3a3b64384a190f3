"""Tables: CSV, TSV and Parquet files, and data frames.

`reader` yields parsed cells, `selection` decides which columns are features, `encoding` turns those
into a matrix, and `domains` combines them for `fit`. Only `options` and `encoding` load without pandas.
"""
