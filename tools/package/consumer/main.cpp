// Has a kernel's output judged, once as it is and once spoiled.
#include <iostream>

#include "conformance/vectors/vectors.hpp"

int main() {
  namespace vectors = step5::vectors;
  const vectors::Case problem =
      vectors::make_case(vectors::case_ids({.patterns = {"swiglu"}, .size = "small"}).front());
  std::vector<float> output = vectors::backend_kernel("cpu")(problem).floats();
  const vectors::Result right = vectors::judge(problem, output);
  output.back() += 1000;
  const vectors::Result spoiled = vectors::judge(problem, output);
  std::cout << right << '\n' << spoiled << '\n';
  return right.passes() && !spoiled.passes() ? 0 : 1;
}
