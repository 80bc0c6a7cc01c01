// The hash of csrc/ at build time, by which monofast/_native.py refuses a stale module.
#pragma once

namespace monofast::binding {

const char* source_hash();

}  // namespace monofast::binding
