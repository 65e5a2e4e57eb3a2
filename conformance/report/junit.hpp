#pragma once

#include <optional>
#include <string>
#include <vector>

namespace step5 {

struct JunitCase {
  std::string class_name;
  std::string name;
  std::string outcome;  ///< "failure", "error" or "skipped"; empty for a pass
  std::string type;
  std::string message;
  std::string details;
  std::string output;
  std::optional<double> seconds;
};

struct JunitSuite {
  std::string name;
  std::vector<JunitCase> cases;
  std::string output;
  std::string errors;
};

std::string junit_xml(const std::string& name, const std::vector<JunitSuite>& suites);

}  // namespace step5
