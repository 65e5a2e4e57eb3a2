#include "conformance/catalogue.hpp"
#include "conformance/faults/edits.hpp"

namespace step5::fault_edits {

inline Taps every_tap() { return computed_taps(); }

}  // namespace step5::fault_edits
