#include "conformance/report/pattern.hpp"
