#include "conformance/oracle/graph.hpp"
