"""What a library may do with a damaged file."""

import ctypes


def crash(file):
    ctypes.string_at(0)


def spin(file):
    while True:
        file.seek(0)
        file.read(1 << 20)


def swell(file):
    return len(bytearray(3 << 30))


def first_bytes(file):
    return file.read(4)
