/* The module fsmount.store.codecs.native. */
#include "kernel.h"

#define FUNCTION(name) {#name, (PyCFunction)(void (*)(void))name, METH_VARARGS | METH_KEYWORDS, NULL}

static PyMethodDef functions[] = {
    FUNCTION(bin_means),
    FUNCTION(decode_many),
    FUNCTION(decode_pngs),
    FUNCTION(find_modes),
    FUNCTION(read_files),
    FUNCTION(saturate),
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "fsmount.store.codecs.native",
    .m_doc = "Work on whole batches without the GIL. native.pyi describes each function.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit_native(void)
{
    PyObject *module = PyType_Ready(&FileBytesType) < 0 ? NULL : PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "SHUFFLE", "shuffle+") < 0)
        Py_CLEAR(module);
    return module;
}
