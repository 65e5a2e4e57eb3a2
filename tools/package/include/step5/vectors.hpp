// Judges one kernel at a time. Link step5::vectors.
//
//   const step5::vectors::Case test = step5::vectors::make_case("swiglu/small/clamps");
//   std::cout << judge(test, my_swiglu(test.input("gate"), test.input("up")));
#pragma once

#include "conformance/vectors/vectors.hpp"
