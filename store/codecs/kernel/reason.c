/* Words for damage, which can be written without the GIL. */
#include "kernel.h"

#include <stdarg.h>

bool refuse(Reason *reason, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vsnprintf(reason->text, sizeof reason->text, format, values);
    va_end(values);
    return false;
}
