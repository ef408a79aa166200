"""The HDF5 file that a mount serves. h5py is not used, as `ls -l` must not wait for its lock."""
