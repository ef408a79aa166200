"""From a source and the names below it to an array, table or group. It knows no file formats."""
