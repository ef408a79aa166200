/* Checking what Python passes. */
#include "kernel.h"

bool bad_argument(const char *message)
{
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

bool bad_type(const char *message)
{
    PyErr_SetString(PyExc_TypeError, message);
    return false;
}

/* The formats are those of the struct module. */
static bool parse_format(const Py_buffer *view, Number *number)
{
    const char *format = view->format + strspn(view->format, "<=");
    char letter = format[0] && !format[1] ? format[0] : ' ';
    int doublings = view->itemsize ? __builtin_ctzl(view->itemsize) : 0;
    if (strchr("BHILQ", letter))
        *number = U8 + doublings;
    else if (strchr("bhilq", letter))
        *number = I8 + doublings;
    else if (strchr("fdg", letter))
        *number = letter == 'f' ? F32 : letter == 'd' ? F64 : LONG_DOUBLE;
    else
        return false;
    return !view->len || (uintptr_t)view->buf % (1 << doublings) == 0;
}

bool get_numbers(PyObject *array, int flags, Py_buffer *view, Number *number)
{
    if (PyObject_GetBuffer(array, view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0)
        return false;
    return parse_format(view, number) ||
           bad_type("it takes aligned integers or floats in this machine's byte order");
}
