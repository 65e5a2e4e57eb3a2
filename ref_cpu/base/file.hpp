#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "ref_cpu/base/index.hpp"

namespace step5 {

using Path = std::filesystem::path;

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_;
};

/// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }
  /// Takes the pages read so far out of the resident set. They come back when touched.
  void release_pages() const;

 private:
  std::span<const std::byte> bytes_;
};

/// An output that appears whole or not at all: it has no name until commit().
class AtomicFile {
 public:
  explicit AtomicFile(Path path);
  /// Writes into the file `draft`, which may exist, and which stays whatever becomes of the run.
  /// commit() links it to `path` if it can, so remove a draft rather than emptying it.
  AtomicFile(Path path, const Path& draft);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write_at(Index offset, std::span<const std::byte> bytes);
  /// Makes what is in the draft survive a power cut.
  void sync_draft() const;
  void commit();
  /// Makes `text` the whole file.
  void commit(std::string_view text);

 private:
  void adopt_draft();
  void copy_to_stream() const;

  Path path_;
  bool is_stream_ = false;  // a pipe or a device, which must be written to and not replaced
  Path destination_;        // path_ with links resolved
  Path scratch_;
  bool scratch_exists_ = false;
  Descriptor file_;
  Path draft_path_;
  Descriptor draft_;
};

/// An InputError if the two paths name the same file.
void refuse_to_overwrite(const Path& output, const Path& input);

/// Reads a file or a pipe to its end.
std::string read_file(const Path& path);
void write_file(const Path& path, std::string_view text);

}  // namespace step5
