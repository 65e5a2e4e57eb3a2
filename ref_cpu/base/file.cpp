#include "ref_cpu/base/file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/folder.hpp"
#include "ref_cpu/base/temporaries.hpp"
#include "ref_cpu/base/whole_input.hpp"

namespace step5 {
namespace {

namespace fs = std::filesystem;

using Buffer = std::array<char, 1 << 16>;

[[noreturn]] void fail(const Path& path, std::string_view action, int code = errno) {
  fail_on_path(path, action, code);
}

/// As in `--json /dev/stdout >> log`, where to replace the file would lose the log.
bool is_appended_to(const Path& path) {
  return std::ranges::any_of(std::array{STDOUT_FILENO, STDERR_FILENO}, [&](int stream) {
    std::error_code is_closed;
    return fs::equivalent(path, fmt::format("/proc/self/fd/{}", stream), is_closed) &&
           (::fcntl(stream, F_GETFL) & O_APPEND) != 0;
  });
}

Descriptor open_or_fail(const Path& path, int flags) {
  Descriptor file(::open(path.c_str(), flags | O_CLOEXEC));
  if (!file.valid()) fail(path, "open");
  return file;
}

Index read_some(const Descriptor& file, Buffer& buffer, const Path& path) {
  const Index count = ::read(file.get(), buffer.data(), buffer.size());
  if (count < 0) fail(path, "read");
  return count;
}

void write_all(const Descriptor& file, std::span<const std::byte> bytes, const Path& path) {
  while (!bytes.empty()) {
    const Index count = ::write(file.get(), bytes.data(), bytes.size());
    if (count < 0) fail(path, "write");
    bytes = bytes.subspan(count);
  }
}

void copy_whole(const Descriptor& from, const Descriptor& to, const Path& path) {
  if (::lseek(from.get(), 0, SEEK_SET) < 0) fail(path, "write");
  Buffer buffer;
  while (const Index count = read_some(from, buffer, path)) {
    write_all(to, std::as_bytes(std::span(buffer).first(count)), path);
  }
}

}  // namespace

Descriptor::Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(fd_, other.fd_);
  return *this;
}

Descriptor::~Descriptor() {
  if (valid()) ::close(fd_);
}

MappedFile::MappedFile(const Path& path) {
  const Descriptor file = open_or_fail(path, O_RDONLY | O_NONBLOCK);
  struct stat status {};
  if (::fstat(file.get(), &status) != 0) fail(path, "inspect");
  if (!S_ISREG(status.st_mode)) throw InputError("{}: expected a regular file", path.string());
  if (status.st_size == 0) return;
  void* start = ::mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) fail(path, "map");  // NOLINT(performance-no-int-to-ptr)
  bytes_ = {static_cast<const std::byte*>(start), static_cast<std::size_t>(status.st_size)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) ::munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

void MappedFile::release_pages() const {
  ::madvise(const_cast<std::byte*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

AtomicFile::AtomicFile(Path path) : path_(std::move(path)) {
  std::error_code error;
  const fs::file_status status = fs::status(path_, error);
  if (fs::is_directory(status) || !path_.has_filename()) fail(path_, "write", EISDIR);
  is_stream_ = fs::is_other(status) || is_appended_to(path_);
  destination_ = is_stream_ ? system_temporary_folder() / path_.filename()
                            : fs::weakly_canonical(fs::absolute(path_), error);
  if (!is_stream_ && error) fail(path_, "write", error.value());
  scratch_ = fmt::format("{}.{}.partial", destination_.string(), ::getpid());

  // A nameless file leaves nothing behind even after SIGKILL, but not every file system has them,
  // and giving one its name takes /proc.
  if (fs::exists("/proc/self/fd", error)) {
    file_ =
        Descriptor(::open(scratch_.parent_path().c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666));
  }
  if (file_.valid()) return;
  create_temporary([&] {
    file_ = Descriptor(::open(scratch_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666));
    if (!file_.valid()) fail(path_, "write");
    return scratch_;
  });
  scratch_exists_ = true;
}

AtomicFile::AtomicFile(Path path, const Path& draft) : AtomicFile(std::move(path)) {
  if (draft.empty()) return;
  draft_path_ = draft;
  draft_ = Descriptor(::open(draft.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0666));
  if (!draft_.valid()) fail(draft, "write");
}

AtomicFile::~AtomicFile() {
  if (!scratch_exists_) return;
  ::unlink(scratch_.c_str());
  forget_temporary(scratch_);
}

void AtomicFile::write_at(Index offset, std::span<const std::byte> bytes) {
  const Descriptor& file = draft_.valid() ? draft_ : file_;
  const Path& path = draft_.valid() ? draft_path_ : path_;
  if (::lseek(file.get(), offset, SEEK_SET) < 0) fail(path, "write");
  write_all(file, bytes, path);
}

void AtomicFile::sync_draft() const {
  if (draft_.valid() && ::fsync(draft_.get()) != 0) fail(draft_path_, "write");
}

void AtomicFile::adopt_draft() {
  std::error_code not_there;
  // Renaming a link onto another of the same file would leave both.
  if (fs::equivalent(draft_path_, destination_, not_there)) ::unlink(destination_.c_str());
  bool is_linked = false;
  if (!is_stream_ && !scratch_exists_) {
    create_temporary([&] {
      if (::link(draft_path_.c_str(), scratch_.c_str()) == 0) is_linked = scratch_exists_ = true;
      return is_linked ? scratch_ : Path();
    });
  }
  if (is_stream_ || is_linked) {
    file_ = std::move(draft_);
  } else {
    copy_whole(draft_, file_, path_);
  }
}

void AtomicFile::commit() {
  if (draft_.valid()) adopt_draft();
  if (is_stream_) return copy_to_stream();
  if (::fsync(file_.get()) != 0) fail(path_, "write");
  if (!scratch_exists_) {
    const std::string nameless = fmt::format("/proc/self/fd/{}", file_.get());
    create_temporary([&] {
      if (::linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD, scratch_.c_str(), AT_SYMLINK_FOLLOW) !=
          0) {
        fail(path_, "write");
      }
      return scratch_;
    });
    scratch_exists_ = true;
  }
  if (::rename(scratch_.c_str(), destination_.c_str()) != 0) fail(path_, "write");
  scratch_exists_ = false;
  forget_temporary(scratch_);
}

void AtomicFile::commit(std::string_view text) {
  write_at(0, std::as_bytes(std::span(text)));
  commit();
}

void AtomicFile::copy_to_stream() const {
  copy_whole(file_, open_or_fail(path_, O_WRONLY | O_APPEND), path_);
}

void refuse_to_overwrite(const Path& output, const Path& input) {
  std::error_code either_is_missing;
  if (!fs::equivalent(output, input, either_is_missing)) return;
  throw InputError("{}: is also an input, expected another file for the output", output.string());
}

std::string read_file(const Path& path) { return read_whole(path, Content::plain); }

void write_file(const Path& path, std::string_view text) { AtomicFile(path).commit(text); }

}  // namespace step5
