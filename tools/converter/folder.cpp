#include "tools/converter/folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/folder.hpp"
#include "tools/converter/checksum.hpp"

namespace step5::converter {

namespace fs = std::filesystem;

OutputFolder::OutputFolder(Path path, std::string_view work) : path_(std::move(path)) {
  created_ = make_folder(path_);
  descriptor_ = Descriptor(::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!descriptor_.valid()) {
    throw InputError("{}: cannot open the folder: {}", path_.string(), std::strerror(errno));
  }
  // Some network file systems have no locks, which is no reason to refuse.
  if (::flock(descriptor_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw InputError("{}: another {} is running there, expected one at a time", path_.string(),
                     work);
  }
}

OutputFolder::~OutputFolder() {
  if (created_) ::rmdir(path_.c_str());
}

void OutputFolder::sync() const {
  if (::fsync(descriptor_.get()) == 0 || errno == EINVAL) return;
  throw EnvironmentError("{}: cannot sync the folder: {}", path_.string(), std::strerror(errno));
}

void OutputFolder::write(const Path& name, std::string_view text) const {
  write_file(path_ / name, text);
  sync();
}

void OutputFolder::copy(const Path& name, const Path& from_folder) const {
  const MappedFile from(from_folder / name);
  make_folder((path_ / name).parent_path());
  AtomicFile to(path_ / name);
  const Index size = std::ssize(from.bytes());
  for (Index first = 0; first < size; first += piece_bytes) {
    to.write_at(first, from.bytes().subspan(first, std::min(piece_bytes, size - first)));
    from.release_pages();
  }
  to.commit();
}

void OutputFolder::remove(const Path& name) const {
  if (fs::remove(path_ / name)) sync();
}

void OutputFolder::remove_scratch(const std::set<Path>& names) const {
  std::set<Path> folders;
  for (const Path& name : names) folders.insert(name.parent_path());
  for (const Path& folder : folders) {
    std::error_code not_made_yet;
    for (const fs::directory_entry& entry : fs::directory_iterator(path_ / folder, not_made_yet)) {
      const Path& path = entry.path();  // AtomicFile's scratch is NAME.PID.partial
      if (path.extension() == ".partial" && names.contains(folder / path.stem().stem())) {
        fs::remove(path);
      }
    }
  }
}

void OutputFolder::require_empty() const {
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    if (entry.path().filename() == "lost+found") continue;
    throw InputError("{}: holds {}, expected a new or empty folder", path_.string(),
                     entry.path().filename().string());
  }
}

void OutputFolder::require_own(const Path& name) const {
  Path reached = path_;
  for (const Path& part : name) {
    if (!fs::is_symlink(reached /= part)) continue;
    throw InputError("{}: is a link, expected the folder's own file to convert in place; use --out",
                     reached.string());
  }
}

void OutputFolder::require_space(Index bytes) const {
  require_free_space(path_, bytes, "the conversion");
}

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
