#include "ref_cpu/base/locked_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/folder.hpp"
#include "ref_cpu/base/whole_input.hpp"

namespace step5 {

namespace fs = std::filesystem;

LockedFolder::LockedFolder(Path path, std::string_view work) : path_(std::move(path)) {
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

LockedFolder::~LockedFolder() {
  if (created_) ::rmdir(path_.c_str());
}

void LockedFolder::sync() const {
  if (::fsync(descriptor_.get()) == 0 || errno == EINVAL) return;
  throw EnvironmentError("{}: cannot sync the folder: {}", path_.string(), std::strerror(errno));
}

void LockedFolder::write(const Path& name, std::string_view text) const {
  write_file(path_ / name, text);
  sync();
}

void LockedFolder::copy(const Path& name, const Path& from_folder) const {
  constexpr Index piece_bytes = Index{32} << 20;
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

void LockedFolder::remove(const Path& name) const {
  if (fs::remove(path_ / name)) sync();
}

void LockedFolder::remove_scratch(const std::set<Path>& names) const {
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

void LockedFolder::require_empty() const {
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    if (entry.path().filename() == "lost+found") continue;
    throw InputError("{}: holds {}, expected a new or empty folder", path_.string(),
                     entry.path().filename().string());
  }
}

void LockedFolder::require_own(const Path& name) const {
  Path reached = path_;
  for (const Path& part : name) {
    if (!fs::is_symlink(reached /= part)) continue;
    throw InputError("{}: is a link, expected the folder's own file to convert in place; use --out",
                     reached.string());
  }
}

std::optional<Json> JournalFormat::read(const Path& file) const {
  if (!fs::exists(file)) return std::nullopt;
  Json journal = parse_json_object(read_document(file), file.string());
  JsonField(journal, file.string()).require_format(name, version);
  return journal;
}

}  // namespace step5
