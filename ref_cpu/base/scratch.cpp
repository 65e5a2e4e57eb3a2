#include "ref_cpu/base/scratch.hpp"

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "ref_cpu/base/error.hpp"

namespace step5 {

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "step5-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) {
    throw EnvironmentError("{}: cannot create the folder: {}", name, std::strerror(errno));
  }
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace step5
