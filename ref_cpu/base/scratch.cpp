#include "ref_cpu/base/scratch.hpp"

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/folder.hpp"
#include "ref_cpu/base/temporaries.hpp"

namespace step5 {

ScratchFolder::ScratchFolder() {
  std::string name = system_temporary_folder() / "step5-XXXXXX";
  create_temporary([&] {
    if (::mkdtemp(name.data()) != nullptr) return path_ = name;
    throw EnvironmentError("{}: cannot create the folder: {}", name, std::strerror(errno));
  });
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
  forget_temporary(path_);
}

}  // namespace step5
