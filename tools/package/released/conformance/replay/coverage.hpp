#include "conformance/diagnosis/coverage.hpp"
