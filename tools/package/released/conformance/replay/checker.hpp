#include "conformance/diagnosis/checker.hpp"
#include "conformance/profile/leeway.hpp"
#include "conformance/replay/causes.hpp"
