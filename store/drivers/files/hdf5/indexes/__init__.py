"""Where a dataset's chunks lie, by HDF5's file format specification.

libhdf5 reads an index one node after another, which from afar costs a round trip for each. Here
all the nodes of one level that a batch of chunks needs are fetched together.
"""
