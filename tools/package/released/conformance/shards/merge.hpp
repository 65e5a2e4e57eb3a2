#include "conformance/report/merge.hpp"
