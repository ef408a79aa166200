"""Maps: a CRS and a transform, as CF, GDAL, rioxarray and GeoZarr state them."""
