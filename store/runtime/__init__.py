"""What all datasets share: the memory budget, the caches, spill space, threads and deadlines."""
