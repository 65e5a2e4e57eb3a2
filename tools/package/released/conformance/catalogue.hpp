#include "conformance/faults/catalogue.hpp"
