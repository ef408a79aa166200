"""Things to try on the sample data. Each command is run from inside the mount."""

TOUR = """\
See what is there. None of these files exists on disk:
    ls -lh organoid
Open it in ImageJ, calibrated and in colour (or File > Open, organoid/data.tif):
    imagej organoid.tif
Views are folders that you name: a maximum projection of the nuclei:
    imagej organoid/c_0/project_z_max.tif
The membranes from the side, with cubic voxels, in 8 bits:
    imagej organoid/c_1/bin_y2+x2/y_66-/transpose_y+z+x/window_100to2000.tif
The cells' labels, numbered from 1 in a type that ImageJ has:
    imagej organoid/labels/cells/relabel.tif
Map it in NumPy, which fetches only the chunks that you touch:
    python -c "import numpy; print(numpy.load('organoid/data.npy', 'r')[0, 48].max())"
Save a mask in labels/, from any program, and it becomes a label image of the Zarr:
    python -c "from numpy import *; save('organoid/labels/bright', load('organoid/c_0.npy') > 999)"
Every save is a commit. See it, and take it back:
    fsmount log . && fsmount undo .
Any other file is stored as it is, beside the data:
    fsmount explain organoid > organoid/notes.txt
Save under a new name, and it becomes a new OME-Zarr image:
    cp organoid/bin_4.tif small.tif && ls ../samples/small
A Parquet table has views too, and is CSV to a tool that wants CSV:
    head -5 shapes/where_label_eq_cross/drop_image/data.csv
Its images, as a folder for each label:
    ls shapes/columns/image/by_label/circle | head -5
Or as one stack:
    imagej shapes/columns/image/row_0-500/data.tif
Copy rows into append/, and they become a new part:
    cp shapes/rows_0-10/data.csv shapes/append/ && ls ../samples/shapes
Ask what a path costs, or why it does not exist:
    fsmount explain organoid/z_0-32/bin_2/data.tif
"""
