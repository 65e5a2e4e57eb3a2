#include "golden/converter/companions.hpp"

#include <algorithm>

namespace step5::converter {

namespace fs = std::filesystem;

Companions companions_of(const Source& source, const Path& output) {
  Companions companions;
  if (source.folder().empty()) return companions;
  std::set<std::string> rewritten = source.shards();
  rewritten.insert({config_file_name, index_file_name, quant_config_file_name});

  for (fs::recursive_directory_iterator walk(source.folder()), end; walk != end; ++walk) {
    const Path name = walk->path().lexically_relative(source.folder());
    if (walk->is_directory() && !walk->is_symlink()) {
      const std::string last = name.filename().string();
      const bool is_hidden = last.starts_with('.');
      if (is_hidden) companions.left_out.push_back(name.string());
      if (is_hidden || last == "lost+found" || fs::equivalent(walk->path(), output)) {
        walk.disable_recursion_pending();
      }
    } else if (!walk->is_regular_file()) {
      companions.left_out.push_back(name.string());
    } else if (!rewritten.contains(name.string())) {
      companions.files.insert(name);
      companions.bytes += static_cast<Index>(walk->file_size());
    }
  }
  std::ranges::sort(companions.left_out);
  return companions;
}

}  // namespace step5::converter
