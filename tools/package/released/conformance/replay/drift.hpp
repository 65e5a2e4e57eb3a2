#include "conformance/diagnosis/drift.hpp"
