#include "binding/source_hash.h"

const char* monofast::binding::source_hash() { return MONOFAST_SOURCE_HASH; }
